"""The passes that decide what runs: reading Relax, fusing and planning."""
