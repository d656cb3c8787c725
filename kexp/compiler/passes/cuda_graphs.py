"""Decides which traces a CUDA graph can capture. `kexp.runtime.cuda_graph` captures and replays their forwards."""

from collections.abc import Sequence

import torch

from kexp.compiler.capture.recording import OF_OBJECT
from kexp.compiler.capture.regions import Region
from kexp.compiler.capture.tracer import ON_HOST
from kexp.compiler.capture.tracing import Trace
from kexp.compiler.ir import Step
from kexp.compiler.printer import short_name
from kexp.runtime.flat import edited

DEVICE = "cuda"
WAITING = {"tensor", "as_tensor", "new_tensor", "one_hot", "repeat_interleave"}  # these may sync with the device


def is_captured(region: Region, trace: Trace) -> bool:
    """Only a whole model or stack is worth the input and output copies, and the memory that a graph holds."""
    is_large = region.size == "model" or (region.size == "layer" and not region.path)
    on_one_gpu = [device.type for device in trace.devices] == [DEVICE]
    if not is_large or not on_one_gpu or trace.graph.returns_given:  # a replay returns copies
        return False
    return not any(map(_needs_the_host, trace.graph.steps))


def hides_a_graph(region: Region, regions: Sequence[Region]) -> bool:
    """Whether its forwards would bypass an inner region's CUDA graph, as when a model first inspects its mask."""
    prefix = f"{region.path}." if region.path else ""
    inside = [inner for inner in regions if inner is not region and inner.path.startswith(prefix)]
    return any(is_captured(inner, trace) for inner in inside for trace in inner.traces)


def _needs_the_host(step: Step) -> bool:
    if step.kind == "check":  # the class of an argument, such as a cache, whose contents are not in the graph's key
        return step.detail is OF_OBJECT or any(x.kind in ("bound", "weight") for x in step.inputs)
    if step.kind == "bound":  # a part of the module, which must be returned itself, not as a copy
        return step.detail[0] == "value"
    if step.kind != "call":
        return step.kind == "write"
    function, *args = step.args if step.function is edited else (step.function, *step.args)
    name = short_name(function)
    if name in ("getitem", "setitem"):  # a mask index syncs with the host, and a list index is copied from it
        parts = args[1] if isinstance(args[1], tuple) else args[1:2]
        return any(isinstance(part, list) or getattr(part, "dtype", None) is torch.bool for part in parts)
    return step.detail is ON_HOST or name in WAITING or (name == "where" and len(args) + len(step.kwargs) == 1)
