"""Rules that bring operators into the forms that TVM computes correctly."""
