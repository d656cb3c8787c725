"""`python -m kexp.extract`: turn a profiled model's targets into ops that `optimize` takes."""

from kexp.cli.launch import launch
from kexp.cli.models.extract import main
from kexp.workflows.config.schema import ExtractConfig

if __name__ == "__main__":
    launch("extract", ExtractConfig, main)
