"""The workflows' arguments: their types, their defaults, and the devices and workloads that they name."""
