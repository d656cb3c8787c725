"""`python -m kexp.calibrate`: measure how often the gate promotes noise, and how often it finds a real gain."""

from kexp.cli.calibrate import main
from kexp.cli.launch import launch
from kexp.workflows.config.schema import CalibrateConfig

if __name__ == "__main__":
    launch("calibrate", CalibrateConfig, main)
