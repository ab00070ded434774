"""Sizes that are known only at run time, as expressions that can be proved equal."""
