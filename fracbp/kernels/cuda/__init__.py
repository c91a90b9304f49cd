"""Triton kernels for NVIDIA GPUs. Every module here imports Triton."""
