"""`python -m kexp.optimize`: search for a faster kernel, validate it, time it and decide."""

from kexp.cli.launch import launch
from kexp.cli.optimize import main
from kexp.workflows.config.schema import OptimizeConfig

if __name__ == "__main__":
    launch("optimize", OptimizeConfig, main)
