"""Rules that spell out the standard's quantised operators."""
