"""Kernels for dense networks in float32.

`networks` is the Python interface, `records` defines the kernels' arguments, and Numba compiles the rest.
"""
