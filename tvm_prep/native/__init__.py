"""The runtime in C that every bundle carries, and the compilers that build and link it."""
