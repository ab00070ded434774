"""A bundle as a library for C, which needs neither Python nor TVM."""
