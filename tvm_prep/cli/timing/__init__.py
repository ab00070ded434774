"""Measuring a bundle: beside other engines, and kernel by kernel."""
