"""Trains a list of trials, in groups that step together."""
