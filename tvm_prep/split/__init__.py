"""Pinning values from the samples, and cutting a prepared model into stages."""
