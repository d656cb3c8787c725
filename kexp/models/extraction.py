"""Saves each of a model's kernels as an op, with the model's own weights, activations and scalars."""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from kexp import compiler, ops
from kexp.bench.jobs import WorkerContext
from kexp.kernels.conv_spec import Conv
from kexp.kernels.formula import recognise
from kexp.kernels.spec import Attention, Gemm, RowKernel
from kexp.models import profile, variants
from kexp.models.scenario import Scenario
from kexp.ops.saved import narrow_bytes
from kexp.records import Shape, Workload, shape_text


@dataclass(frozen=True)
class Extracted:
    label: str
    sites: Sequence[str]
    shares: dict[str, float]  # of the model's eager wall time, by scenario
    reason: str = ""  # why it has no op
    op: str | None = None  # which of kexp's ops its file fits: for a GEMM with an epilogue, `linear` without it
    shape: str | None = None  # the one that was saved, of the shapes that the scenarios give it
    call_ns: float | None = None  # eager's, at that shape
    inputs: str | None = None  # the saved tensors
    fused: bool = False  # `op=fused` is the kernel that the model calls
    default_speedup: float | None = None  # of its default kernel over eager, in one replicate
    headroom: float | None = None  # what a kernel at the roofline would save of the compiled model's time

    @property
    def share(self) -> float:
        return fmean(self.shares.values())


def extract(
    context: WorkerContext, scenarios: tuple[Scenario, ...], folder: Path, max_call_ns: float, max_waiting_share: float
) -> tuple[list[tuple[Extracted, Workload | None]], dict[str, str]]:
    """The targets by falling share, each with the workload to search, and why modules could not be traced."""
    found = variants.traced(scenarios, context.device.torch_device)
    examples = [each for each in found.examples if each.call < len(scenarios)]
    latest = {(each.call, each.path): each for each in examples}  # a decode's first examples are of its prefill
    examples = [x for x in examples if scenarios[x.call].phase != "decode" or x is latest[x.call, x.path]]
    profiles = [profile.profile(context, scenario, max_waiting_share) for scenario in scenarios]
    targets = compiler.targets(examples, {call: times_ns for call, (_, times_ns) in enumerate(profiles)})
    walls_ns = [median(profiled.wall.samples_ns) for profiled, _ in profiles]
    model_bytes = max(sum(_weight_bytes(target, call) for target in targets) for call in range(len(scenarios)))

    folder.mkdir(exist_ok=True)
    shares = {target: [target.eager_ns[call] / wall_ns for call, wall_ns in enumerate(walls_ns)] for target in targets}
    extracted: list[tuple[Extracted, Workload | None]] = []
    for number, target in enumerate(sorted(targets, key=lambda target: -sum(shares[target])), 1):
        named = {scenario.name: share for scenario, share in zip(scenarios, shares[target], strict=True)}
        entry = Extracted(target.label, list(target.sites), named)
        if target.spec is None:
            reason = "they only move data" if target.label == "views and copies" else "kexp has no kernel for it"
            extracted.append((dataclasses.replace(entry, reason=reason), None))
            continue
        shape, call_ns = _leading_shape(target, shares[target], max_call_ns)
        path = folder / f"{number}-{re.sub(r'[^a-z0-9]+', '-', target.label.lower())[:60].strip('-')}.pt"
        op, workload = _save(target, shape, model_bytes, path)
        saved: dict[str, Any] = {"op": op, "shape": shape_text(shape), "call_ns": call_ns, "inputs": str(path)}
        extracted.append((dataclasses.replace(entry, **saved, fused=workload.op.name == "fused"), workload))
    return extracted, variants.graph_breaks(context, scenarios)


def _weight_bytes(target: compiler.Target, call: int) -> int:
    if not isinstance(spec := target.spec, Gemm | Conv) or call not in target.shapes:
        return 0
    size = spec.n * spec.k if isinstance(spec, Gemm) else math.prod(spec.geometry.weight_shape)
    return size * ops.DTYPES[spec.dtype].itemsize * min(target.shapes[call].total(), len(target.sites))


def _leading_shape(target: compiler.Target, shares: Sequence[float], max_call_ns: float) -> tuple[Shape, float]:
    """That of the scenario where the target matters most, among those whose calls are short enough to search."""
    choices = []
    for call, shapes in target.shapes.items():
        call_ns = target.eager_ns[call] / shapes.total()
        shape = max(shapes, key=lambda shape: shapes[shape] * math.prod(shape))
        choices.append(((max(call_ns, max_call_ns), -shares[call]), shape, call_ns))
    return min(choices)[1:]


def _save(target: compiler.Target, shape: Shape, model_bytes: int, path: Path) -> tuple[str, Workload]:
    """Return the plainest op that the file fits, and the workload of the target's own kernel."""
    spec = target.spec
    assert spec is not None
    own = spec.workload(1).op
    arguments = [x.detach().cpu().contiguous().clone() if torch.is_tensor(x) else x for x in target.arguments[shape]]
    options = own.options
    if isinstance(spec, Attention):
        options |= {"scale": arguments[5], "keys": arguments[1].shape[2] if spec.cached else None}
    values = options | {name: x for name, x in zip(ops.load(own).parameters, arguments, strict=True) if x is not None}
    plainest = "linear" if isinstance(spec, Gemm) else own.name
    if isinstance(spec, RowKernel) and (match := recognise(spec.formula)):
        tensors = zip(ops.load(match.op).parameters, (arguments[place] for place in match.order), strict=False)
        plainest, values = match.op.name, values | match.op.options | dict(tensors)
    torch.save(values | {"model_bytes": model_bytes}, path)
    op = dataclasses.replace(own, options=options, inputs=str(path))
    narrow = narrow_bytes(ops.load(own), tuple(arguments))
    return plainest, Workload(op, shape, spec.dtype, model_bytes=model_bytes, narrow_bytes=narrow)
