"""Writing the code that was planned, compiling it and linking it."""
