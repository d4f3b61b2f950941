"""Comparing the keys of two deployments."""
