"""Hydra takes plugins only from classes defined under `hydra_plugins`."""
