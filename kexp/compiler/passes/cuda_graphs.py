"""Which traces a CUDA graph can hold. `kexp.runtime.cuda_graph` captures and replays their forwards."""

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
WAITING = {"tensor", "as_tensor", "new_tensor", "one_hot", "repeat_interleave"}  # these may wait for the device


def is_captured(region: Region, trace: Trace) -> bool:
    """Only a whole model or stack repays the copies of its inputs and outputs, and the memory that it keeps."""
    is_large = region.size == "model" or (region.size == "layer" and not region.path)
    on_one_gpu = [device.type for device in trace.devices] == [DEVICE]
    if not is_large or not on_one_gpu or trace.graph.returns_given:  # a replay returns copies
        return False
    return not any(map(_needs_the_host, trace.graph.steps))


def hides_a_graph(region: Region, regions: Sequence[Region]) -> bool:
    """Whether its forwards would keep a graph inside it from running, as where a model looks at its mask first."""
    prefix = f"{region.path}." if region.path else ""
    inside = [inner for inner in regions if inner is not region and inner.path.startswith(prefix)]
    return any(is_captured(inner, trace) for inner in inside for trace in inner.traces)


def _needs_the_host(step: Step) -> bool:
    if step.kind == "check":  # the class of an argument, such as a cache, whose contents the graph's key leaves out
        return step.detail is OF_OBJECT or any(x.kind in ("bound", "weight") for x in step.inputs)
    if step.kind == "bound":  # a part of the module, which a result must hold itself and not a copy of
        return step.detail[0] == "value"
    if step.kind != "call":
        return step.kind == "write"
    function, *args = step.args if step.function is edited else (step.function, *step.args)
    name = short_name(function)
    if name in ("getitem", "setitem"):  # a mask is counted on the host, and a list is copied from it
        parts = args[1] if isinstance(args[1], tuple) else args[1:2]
        return any(isinstance(part, list) or getattr(part, "dtype", None) is torch.bool for part in parts)
    return step.detail is ON_HOST or name in WAITING or (name == "where" and len(args) + len(step.kwargs) == 1)
