"""The model compiler: captures modules as graphs, lowers them to kexp's kernels, and writes them as flat forwards."""

from kexp.compiler.capture.regions import Call, Region, Regions, find_regions
from kexp.compiler.extraction import Target, targets
from kexp.compiler.pipeline import REWRITES, generate, write_bundle

__all__ = ["REWRITES", "Call", "Region", "Regions", "Target", "find_regions", "generate", "targets", "write_bundle"]
