"""`python -m kexp.reintegrate`: put promoted kernels back into the model, verify it, time it and decide."""

from kexp.cli.launch import launch
from kexp.cli.models.reintegrate import main
from kexp.workflows.config.schema import ReintegrateConfig

if __name__ == "__main__":
    launch("reintegrate", ReintegrateConfig, main)
