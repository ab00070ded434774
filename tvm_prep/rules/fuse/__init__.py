"""Rules that merge nodes, for speed or for precision."""
