"""Searches for the hidden width and hyperparameters. They operate on plain numbers, without torch."""

from fracbp.search.width import trisection, width_bounds

__all__ = ["trisection", "width_bounds"]
