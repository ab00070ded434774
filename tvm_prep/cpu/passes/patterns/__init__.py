"""Rewrites of the graph that let one kernel do the work of several nodes."""
