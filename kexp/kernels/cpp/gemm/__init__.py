"""C++ candidates for GEMM-based ops."""
