"""Graph passes: they match patterns, and place and fuse kernels."""
