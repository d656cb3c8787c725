"""`python -m kexp.check`: validate your own kernel, with no search and no timing."""

from kexp.cli.check import main
from kexp.cli.launch import launch
from kexp.workflows.config.schema import CheckConfig

if __name__ == "__main__":
    launch("check", CheckConfig, main)
