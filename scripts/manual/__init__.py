"""Keeps the generated parts of the manual current: the API reference, and the output of its commands."""
