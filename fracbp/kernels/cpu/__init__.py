"""CPU kernels. Numba compiles them once, and later runs load the machine code without importing Numba."""
