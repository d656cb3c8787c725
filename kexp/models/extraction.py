"""Turns a model's targets into ops, each with a file of the model's own weights, activations and scalars."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, median

import torch

from kexp import compiler, ops
from kexp.bench.jobs import WorkerContext
from kexp.models import inputs
from kexp.models.scenario import Scenario
from kexp.models.sources.loading import load
from kexp.records import Shape, shape_text

TRACED_STEPS = 2  # of a decode; the steps after these differ only in the length of the cache
WALL_RUNS = 3


@dataclass(frozen=True)
class Extracted:
    label: str
    sites: Sequence[str]
    shares: dict[str, float]  # of the model's eager wall time, by scenario
    reason: str = ""  # why it has no op
    op: str | None = None
    shape: str | None = None  # the one that was saved, of the shapes that the scenarios give it
    call_ns: float | None = None  # eager's, at that shape
    inputs: str | None = None  # the saved tensors

    @property
    def share(self) -> float:
        return fmean(self.shares.values())


def traced_form(scenario: Scenario) -> Scenario:
    return dataclasses.replace(scenario, new_tokens=min(scenario.new_tokens, TRACED_STEPS))


def extract(
    context: WorkerContext, scenarios: Sequence[Scenario], folder: Path, max_call_ns: float
) -> tuple[list[Extracted], dict[str, str]]:
    """The targets by falling share, and the modules that could not be traced, with the reasons."""
    device = context.device
    model = load(scenarios[0].model, device.torch_device).module
    calls = [inputs.sample(scenario, device.torch_device) for scenario in scenarios]
    plays = [partial(traced_form(each).play, call=call) for each, call in zip(scenarios, calls, strict=True)]
    found = compiler.find_regions(model, plays)
    targets = compiler.targets(found)

    shares: list[dict[str, float]] = [{} for _ in targets]
    for index, (scenario, call) in enumerate(zip(scenarios, calls, strict=True)):
        context.mark(scenario.name)
        wall_ns = median(traced_form(scenario).timed(model, call, device)[0] for _ in range(WALL_RUNS))
        times_ns = [_own_part(target, scenarios, index)[0] for target in targets]
        for each, time_ns in zip(shares, times_ns, strict=True):
            each[scenario.name] = time_ns / max(wall_ns, sum(times_ns))

    folder.mkdir(exist_ok=True)
    extracted = []
    ranked = sorted(zip(targets, shares, strict=True), key=lambda pair: -sum(pair[1].values()))
    for number, (target, share) in enumerate(ranked, 1):
        entry = Extracted(target.label, target.sites, share, target.reason)
        if target.op:
            shape, call_ns = _leading_shape(target, scenarios, share, max_call_ns)
            path = folder / f"{number}-{re.sub(r'[^a-z0-9]+', '-', target.label.lower())[:60].strip('-')}.pt"
            _save(target, shape, path)
            saved = {"op": target.op.name, "shape": shape_text(shape), "call_ns": call_ns, "inputs": str(path)}
            entry = dataclasses.replace(entry, **saved)  # type: ignore[arg-type]
        extracted.append(entry)
    return extracted, dict(found.refused)


def _own_part(target: compiler.Target, scenarios: Sequence[Scenario], index: int) -> tuple[float, Counter[Shape]]:
    """The target's time and shapes in one step of a scenario. A decode begins with the prefill that precedes it."""
    time_ns, shapes = target.eager_ns.get(index, 0.0), Counter(target.shapes.get(index, {}))
    if scenarios[index].phase != "decode":
        return time_ns, shapes
    prefill_ns, prefill_shapes = _own_part(target, scenarios, index - 1)
    return max(time_ns - prefill_ns, 0) / traced_form(scenarios[index]).steps, shapes - prefill_shapes


def _leading_shape(
    target: compiler.Target, scenarios: Sequence[Scenario], shares: dict[str, float], max_call_ns: float
) -> tuple[Shape, float]:
    """That of the scenario where the target matters most, among those whose calls are short enough to search."""
    choices = []
    for index, scenario in enumerate(scenarios):
        time_ns, shapes = _own_part(target, scenarios, index)
        if shapes:
            call_ns = time_ns * traced_form(scenario).steps / shapes.total()
            shape = max(shapes, key=lambda shape: shapes[shape] * math.prod(shape))
            choices.append(((max(call_ns, max_call_ns), -shares[scenario.name]), shape, call_ns))
    return min(choices)[1:]


def _save(target: compiler.Target, shape: Shape, path: Path) -> None:
    assert target.op is not None
    named = zip(ops.load(target.op).parameters, target.arguments[shape], strict=True)
    tensors = {name: value.detach().cpu().contiguous().clone() for name, value in named if torch.is_tensor(value)}
    torch.save(target.op.options | tensors, path)
