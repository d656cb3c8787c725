"""Triton kernels for row programs."""
