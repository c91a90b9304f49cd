"""Frozen, validated specifications of work, and the builder that creates them from settings."""
