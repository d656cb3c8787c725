"""The user's own code: kernel files, and problems in KernelBench's format."""
