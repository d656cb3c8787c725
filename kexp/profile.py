"""`python -m kexp.profile`: rank where a model's time goes, and the most that could be won there."""

from kexp.cli.launch import launch
from kexp.cli.models.profile import main
from kexp.workflows.config.schema import ProfileConfig

if __name__ == "__main__":
    launch("profile", ProfileConfig, main)
