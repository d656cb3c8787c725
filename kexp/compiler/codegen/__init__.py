"""Writes a lowered graph as a flat forward, its kernels' sources and regions.json."""
