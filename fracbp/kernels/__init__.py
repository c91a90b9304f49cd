"""The tracer that converts a rule into a program, and the compiled kernels for each device."""
