"""`python -m kexp.tune`: profile, extract, optimize and reintegrate a model, in a row."""

from kexp.cli.launch import launch
from kexp.cli.models.tune import main
from kexp.workflows.config.schema import TuneConfig

if __name__ == "__main__":
    launch("tune", TuneConfig, main)
