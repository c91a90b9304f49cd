"""Data sets: loading, splitting, scaling and feature encoding."""
