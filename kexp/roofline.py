"""`python -m kexp.roofline`: measure the device's ceilings, or show where a run's kernels stand under them."""

from kexp.cli.launch import launch
from kexp.cli.roofline import main
from kexp.workflows.config.schema import RooflineConfig

if __name__ == "__main__":
    launch("roofline", RooflineConfig, main)
