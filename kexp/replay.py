"""`python -m kexp.replay`: check a recorded run, then validate and time its stored sources again."""

from kexp.cli.launch import launch
from kexp.cli.replay import main
from kexp.workflows.config.schema import ReplayConfig

if __name__ == "__main__":
    launch("replay", ReplayConfig, main)
