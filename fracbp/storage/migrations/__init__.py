"""Reads what earlier releases stored."""
