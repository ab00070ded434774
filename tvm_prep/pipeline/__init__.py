"""The order of everything. Each entry point is one file that reads from top to bottom."""
