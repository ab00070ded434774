"""Rules that compute now what follows from shapes and constants."""
