"""Matplotlib plots: a shared style, and a function for each kind of figure."""
