"""From traced regions to the candidate that applies them to a model, and from that to a bundle."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from kexp.compiler.capture.regions import SIZES, Regions
from kexp.compiler.capture.tracing import Trace
from kexp.compiler.codegen.forward import Forward, write_forward
from kexp.compiler.codegen.regions_file import RegionsFile
from kexp.compiler.ir import Graph, Step
from kexp.compiler.kernels import Kernels
from kexp.compiler.passes import cuda_graphs, fusion, in_place
from kexp.compiler.passes.channels_last import carry_channels_last
from kexp.compiler.passes.layers import place_layers
from kexp.compiler.passes.patterns import drop_no_ops, find_attention, find_rope, share_heads
from kexp.compiler.passes.placement import chosen_spec, is_wanted, place_kernels
from kexp.compiler.passes.precision import EXACT, Mix, gemms, lower_precision
from kexp.compiler.passes.switches import check_switches
from kexp.compiler.passes.tensor_calls import Callee, call_with_tensors
from kexp.errors import KexpError
from kexp.kernels.cpp.sources import HERE
from kexp.kernels.spec import Attention, Gemm, RowOp
from kexp.records import Candidate
from kexp.runtime import precision, sequence, shortcuts
from kexp.runtime.guards import spans
from kexp.runtime.regions_file import REGIONS
from kexp.search.bundling import write_kernel, write_manifest

REWRITES = (
    *("drop_no_ops", "merge_products", "fold_epilogues", "fuse_rows", "keep_layouts", "reuse_buffers"),
    *("append_in_place", "call_from_c", "cuda_graphs"),
)
PATTERNS = {"find_rope": find_rope, "find_attention": find_attention, "share_heads": share_heads}  # in this order
MIN_PLAIN_STEPS = 24  # a region with no kernel saves only module-call overhead, which must outweigh its guards
HOST = HERE / "include/host.h"
RUNTIME_FILES = (spans.FILE, shortcuts.FILE, sequence.FILE)  # the C++ that the runtime calls besides the kernels

ENTRY = '''"""Applies this folder's flat forwards to a model. regions.json says which runs for which module."""

from pathlib import Path

from kexp.runtime import abi


def kernel(model, pack=True):
    return abi.install(model, Path(__file__).parent, pack)
'''


def generate(
    found: Regions,
    kernels: Kernels | None = None,
    rewrites: Collection[str] = REWRITES,
    largest: str = "model",
    patterns: Collection[str] = PATTERNS,
    min_plain_steps: int = MIN_PLAIN_STEPS,
    mix: Mix = EXACT,
) -> Candidate:
    """Build the candidate. Its entry, `kernel(model, pack=True)`, changes the model in place and returns the handle.

    Afterwards, `kernels.used` holds the kernels that it calls. Each is among its sources, whole and unchanged.
    """
    if unknown := sorted(set(rewrites) - set(REWRITES)):
        raise KexpError(f"There is no rewrite named {unknown[0]!r}; there are {', '.join(REWRITES)}.")
    if largest not in SIZES:
        raise KexpError(f"The largest region is one of {', '.join(SIZES)}, not {largest!r}.")
    kernels, plan, files = kernels or Kernels(), RegionsFile(), set[str]()
    regions = [region for region in found.regions if SIZES.index(region.size) <= SIZES.index(largest)]
    lowered: dict[int, tuple[Trace, Graph]] = {}  # by the id of the trace, which it keeps in use
    forwards: dict[tuple[int, str | None], tuple[Forward, Counter[str]]] = {}
    for region in regions:
        has_graph = "cuda_graphs" in rewrites and any(cuda_graphs.is_captured(region, one) for one in region.traces)
        for trace in region.traces if has_graph else check_switches(region.traces):  # a replay would skip the checks
            graphed = "cuda_graphs" in rewrites and cuda_graphs.is_captured(region, trace)
            if "cuda_graphs" in rewrites and not graphed and cuda_graphs.hides_a_graph(region, regions):
                continue
            if id(trace) not in lowered:  # identical modules share their traces
                lowered[id(trace)] = trace, lower(trace.graph.copy(), kernels, rewrites, patterns)
            graph = lowered[id(trace)][1]
            kernels.linears |= dict.fromkeys(names for _, names in gemms(graph, region.path))
            if (key := (id(trace), region.path if mix.precisions else None)) not in forwards:
                graph = lower_precision(graph.copy(), region.path, mix)
                calls = _count_calls(graph, kernels)
                graph = in_place.edit_in_place(_call_entries(graph, kernels))
                graph = in_place.append_in_place(graph) if "append_in_place" in rewrites else graph
                forwards[key] = write_forward(graph, trace.known, kernels, rewrites), calls
            forward, calls = forwards[key]
            is_long = region.size != "leaf" and len(trace.graph.steps) >= min_plain_steps
            if calls or is_long or graphed:
                plan.add(region.path, region.parameters, trace, forward, calls, graphed)
                files |= forward.kernel_files
    sources = {file: text for text, file in plan.files.items()} | kernels.sources()
    if any(file.endswith(".cpp") for file in files):
        files |= {spans.FILE, shortcuts.FILE}
        sources["kernels/host.h"] = HOST.read_text()
    sources |= {file: (HERE / "templates" / Path(file).name).read_text() for file in RUNTIME_FILES if file in files}
    sources |= {"kernel.py": ENTRY, REGIONS: plan.text(found.structure, sorted(files))}
    name = "-".join([largest, *(f"no_{rewrite}" for rewrite in REWRITES if rewrite not in rewrites)])
    params = {
        "largest": largest,
        "rewrites": [rewrite for rewrite in REWRITES if rewrite in rewrites],
        "patterns": [pattern for pattern in PATTERNS if pattern in patterns],
    }
    if mix.precisions:
        sources[precision.FILE] = mix.text()
    return Candidate("cpp", name, sources, params=params)


def write_bundle(root: Path, candidate: Candidate, evidence: Mapping[str, Any]) -> None:
    """Write the folder that `kexp.runtime.apply` reads, with binaries for each instruction-set level."""
    write_manifest(root, {"kind": "model", "entry": write_kernel(root, candidate)}, evidence)


def recognise_steps(graph: Graph, no_ops: bool = True, patterns: Collection[str] = PATTERNS) -> Graph:
    """Collapse each hand-written pattern, such as attention, into one step. Mutates the graph."""
    graph = drop_no_ops(graph) if no_ops else graph
    for name, find in PATTERNS.items():
        if name in patterns:
            graph = find(graph)
    return graph


def lower(
    graph: Graph,
    kernels: Kernels,
    rewrites: Collection[str],
    patterns: Collection[str] = PATTERNS,
    keep_libraries: bool = True,
) -> Graph:
    """Apply the rewrites and place the kernels. Mutates the graph.

    With `keep_libraries`, cuBLAS and SDPA keep the steps for which no kernel was promoted.
    """
    keep_libraries &= graph.device.type == "cuda"
    if keep_libraries and not any(isinstance(spec, Attention) and kernel for spec, kernel in kernels.chosen.items()):
        patterns = set(patterns) - {"share_heads"}  # with a mask or in float32, SDPA has no fused kernel for them
    graph = fusion.keep_ties_exact(recognise_steps(graph, "drop_no_ops" in rewrites, patterns))
    if any(isinstance(spec, RowOp) for spec in kernels.chosen):  # before epilogues can take their steps
        graph = fusion.fuse_rows(
            graph, lambda call: isinstance(chosen_spec(call, kernels), RowOp) and is_wanted(call, graph, kernels)
        )
    graph = fusion.copy_for_norms(graph)
    if "keep_layouts" in rewrites:
        graph = carry_channels_last(graph, kernels)
    graph = place_layers(graph, kernels)
    if "fold_epilogues" in rewrites:
        graph = fusion.fold_epilogues(graph, kernels)
    if "merge_products" in rewrites and graph.device.type in ("cpu", "cuda"):
        graph = fusion.merge_gemms(graph, kernels)
    graph = place_kernels(graph, kernels, keep_libraries)
    return fusion.fuse_rows(graph, lambda call: is_wanted(call, graph, kernels), neighbours="fuse_rows" in rewrites)


def _count_calls(graph: Graph, kernels: Kernels) -> Counter[str]:
    """For `Handle.kernel_calls`, where a GEMM counts once for each linear layer, under that layer's plain label."""
    calls = Counter[str]()
    for step in (step for step in graph.steps if step.kind == "kernel"):
        specs = [step.detail]
        if isinstance(step.detail, Gemm):
            sizes = [weight.shape[int(step.kwargs["transposed"])] for weight in step.args[1]]
            specs = [dataclasses.replace(step.detail, n=n, epilogue=None) for n in sizes]
        calls.update(spec.label for spec in specs)
        if promoted := kernels.chosen.get(chosen_spec(step, kernels)):
            kernels.tuned |= {spec.label: promoted.sha256 for spec in specs}
    return calls


def _call_entries(graph: Graph, kernels: Kernels) -> Graph:
    def callee(call: Step) -> Callee | None:
        if kernels.takes_addresses(spec := chosen_spec(call, kernels)):
            return None
        kernel, folder = kernels.use(spec)
        return spec, Step("bound", detail=("entry", f"{folder}/{kernel.entry}"))

    return call_with_tensors(graph, callee)
