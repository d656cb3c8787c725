"""Calibration: decisions whose right answer is known, run through the same worker, timer and gate as a search."""
