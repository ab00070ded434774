"""The release, in a place from which every package may import it."""

VERSION = "0.1.0"
