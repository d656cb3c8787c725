"""C++ kernels for row programs."""
