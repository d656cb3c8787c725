"""From traced regions to the candidate that applies them to a model, and from that to a bundle."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from kexp.compiler.capture.regions import SIZES, Regions
from kexp.compiler.codegen.forward import write_forward
from kexp.compiler.codegen.kernels import Kernels
from kexp.compiler.codegen.regions_file import RegionsFile
from kexp.compiler.ir import Graph
from kexp.compiler.passes import cuda_graphs, fusion
from kexp.compiler.passes.patterns import drop_no_ops, find_attention, find_rope, share_heads
from kexp.compiler.passes.promoted import call_promoted
from kexp.errors import KexpError
from kexp.records import Candidate
from kexp.runtime.regions_file import REGIONS
from kexp.search.bundling import write_kernel, write_manifest

REWRITES = (
    *("drop_no_ops", "merge_products", "fold_epilogues", "fuse_rows", "keep_layouts", "reuse_buffers"),
    "cuda_graphs",
)
PATTERNS = {"find_rope": find_rope, "find_attention": find_attention, "share_heads": share_heads}  # in this order
MIN_PLAIN_STEPS = 24  # a region with no kernel saves only module-call overhead, which must outweigh its guards

ENTRY = '''"""Applies this folder's flat forwards to a model. regions.json says which serves which module."""

from pathlib import Path

from kexp.runtime.model import install


def kernel(model, pack=True):
    return install(model, Path(__file__).parent, pack)
'''


def generate(
    found: Regions,
    kernels: Mapping[str, Candidate | None] | None = None,
    rewrites: Collection[str] = REWRITES,
    largest: str = "model",
    patterns: Collection[str] = PATTERNS,
    min_plain_steps: int = MIN_PLAIN_STEPS,
) -> Candidate:
    """Build the candidate. Its entry, `kernel(model, pack=True)`, changes the model in place and returns the handle.

    `kernels` maps a target's label to its winning candidate, or to None if torch's own op won. Other targets get kexp's
    kernel with its default parameters. The candidate's `params` list the labels of the kernels that it calls.
    """
    if unknown := sorted(set(rewrites) - set(REWRITES)):
        raise KexpError(f"There is no rewrite named {unknown[0]!r}; there are {', '.join(REWRITES)}.")
    if largest not in SIZES:
        raise KexpError(f"The largest region is one of {', '.join(SIZES)}, not {largest!r}.")
    library, plan, labels = Kernels(kernels or {}), RegionsFile(), set[str]()
    regions = [region for region in found.regions if SIZES.index(region.size) <= SIZES.index(largest)]
    for region in regions:
        for trace in region.traces:
            graphed = "cuda_graphs" in rewrites and cuda_graphs.is_captured(region, trace)
            if "cuda_graphs" in rewrites and not graphed and cuda_graphs.hides_a_graph(region, regions):
                continue
            graph = lower(trace.graph, library, rewrites, patterns)
            forward = write_forward(
                graph, trace.known, library, "keep_layouts" in rewrites, "reuse_buffers" in rewrites
            )
            is_long = region.size != "leaf" and len(trace.graph.steps) >= min_plain_steps
            if forward.kernel_calls or is_long or graphed:
                plan.add(region.path, region.parameters, trace, forward, graphed)
                labels.update(forward.kernel_calls)
    files = sorted({*library.entries.values(), *(name for name in library.sources if name.endswith(".cpp"))})
    sources = {"kernel.py": ENTRY, REGIONS: plan.text(found.structure, files)}
    sources |= {file: text for text, file in plan.files.items()} | (library.sources if files else {})
    name = "-".join([largest, *(f"no_{rewrite}" for rewrite in REWRITES if rewrite not in rewrites)])
    params = {
        "largest": largest,
        "rewrites": [rewrite for rewrite in REWRITES if rewrite in rewrites],
        "patterns": [pattern for pattern in PATTERNS if pattern in patterns],
        "kernels": sorted(labels),
    }
    return Candidate("cpp", name, sources, params=params)


def write_bundle(root: Path, candidate: Candidate, evidence: Mapping[str, Any]) -> None:
    """Write the folder that `kexp.runtime.apply` reads, with binaries for this CPU."""
    write_manifest(root, {"kind": "model", "entry": write_kernel(root, candidate)}, evidence)


def recognise_steps(graph: Graph, no_ops: bool = True, patterns: Collection[str] = PATTERNS) -> Graph:
    """Collapse each hand-written pattern, such as attention, into one step. Mutates the graph."""
    graph = drop_no_ops(graph) if no_ops else graph
    for name, find in PATTERNS.items():
        if name in patterns:
            graph = find(graph)
    return graph


def lower(graph: Graph, kernels: Kernels, rewrites: Collection[str], patterns: Collection[str] = PATTERNS) -> Graph:
    """Return a copy of the graph with the rewrites applied and the kernels placed."""
    graph = recognise_steps(graph.copy(), "drop_no_ops" in rewrites, patterns)
    if kernels.entries:
        graph = call_promoted(graph, kernels.entries.get)
    if graph.device.type != "cpu":  # where the C++ cannot run, torch does all the rest
        return graph
    graph = fusion.place_kernels(fusion.copy_for_norms(graph), kernels.wanted)
    if "fold_epilogues" in rewrites:
        graph = fusion.fold_epilogues(graph)
    if "merge_products" in rewrites:
        graph = fusion.merge_products(graph)
    return fusion.fuse_rows(graph, lambda rows: kernels.wanted(rows.detail.label), neighbours="fuse_rows" in rewrites)
