"""Where a model comes from: Hugging Face, a file, or the built-in tiny one."""
