"""Where a model's time goes, and the most that could be won there."""

import dataclasses
import itertools
import time
import traceback
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import median

import torch

from kexp.bench.jobs import WorkerContext
from kexp.bench.roofline import ceilings_of
from kexp.bench.roofline.roof import bandwidth
from kexp.bench.stability import Disturbed, Stability
from kexp.compiler.extraction import CallSite
from kexp.models import inputs
from kexp.models.scenario import Scenario, copied
from kexp.models.sources.loading import load, weights
from kexp.models.spans import ROOT, Recorder, Span
from kexp.ops.saved import fits_16_bits
from kexp.records import Ceilings, Hotspot, Profiled, Timing, shape_text

OVERHEAD = "framework overhead"
PASSES = range(3, 16)  # as many as fit in the budget
BUDGET_S = 2.0
MOST_NAMED_FUNCTIONS = 6

Step = Sequence[Span]  # a named call, or a run of arithmetic that one kernel could do
Pass = tuple[float, dict[str, list[Step]]]  # the wall time in ns, and the steps by label


@cache
def profile(
    context: WorkerContext, scenario: Scenario, max_waiting_share: float
) -> tuple[Profiled, dict[CallSite, float]]:
    """The profile, and its times by call site. A worker measures once, so `tune`'s stages rank by the same times."""
    model, ceilings = load(scenario.model, context.device.torch_device).module, _ceilings(context, max_waiting_share)
    measured, disturbance = _passes(context, scenario, max_waiting_share)
    walls_ns, passes = zip(*measured, strict=True)

    wall_ns = median(walls_ns)
    times_ns = {
        label: median(sum(span.elapsed_ns for step in each.get(label, ()) for span in step) for each in passes)
        / scenario.steps
        for label in passes[-1]
    }
    shrink = min(1, wall_ns / max(sum(times_ns.values()), 1))  # recording slows the calls a little
    times_ns = {label: time_ns * shrink for label, time_ns in times_ns.items()}
    hotspots = [_hotspot(label, passes[-1][label], time_ns, wall_ns, scenario) for label, time_ns in times_ns.items()]
    if ceilings and not ceilings.contended and not disturbance:
        roofline = _Roofline(ceilings, scenario, model)
        hotspots = [roofline.place(hotspot, passes[-1][hotspot.label], wall_ns) for hotspot in hotspots]
    rest_ns = max(wall_ns - sum(times_ns.values()), 0)
    hotspots.append(Hotspot(OVERHEAD, rest_ns, rest_ns / wall_ns, projected_speedup=_projection(wall_ns, rest_ns)))
    ranked = sorted(hotspots, key=lambda hotspot: -hotspot.time_ns)
    return Profiled(scenario.shape, Timing(tuple(walls_ns), 1), tuple(ranked), disturbance), _by_site(passes, times_ns)


def _passes(context: WorkerContext, scenario: Scenario, max_waiting_share: float) -> tuple[list[Pass], str | None]:
    """Undisturbed passes, or else disturbed ones with the cause."""
    device = context.device
    model, call = load(scenario.model, device.torch_device).module, inputs.sample(scenario, device.torch_device)
    recorder, stability, numbers = Recorder(device), Stability(device, max_waiting_share), itertools.count()

    def one_pass() -> Pass:
        """Runs with and without the recorder take turns, so that both meet the same machine."""
        context.mark(f"pass {next(numbers)}")
        wall_ns = scenario.timed(model, call, device)[0]
        with recorder.watching(model):
            scenario.play(model, copied(call) if scenario.edits_inputs else call, recorder.spans.clear)
        return wall_ns, _by_label(recorder.spans)

    passes: list[Pass] = []
    deadline = time.monotonic() + BUDGET_S
    try:
        while len(passes) < PASSES[0] or (len(passes) < PASSES[-1] and time.monotonic() < deadline):
            passes.append(stability.measure(one_pass))
    except Disturbed as cause:
        if missing := range(len(passes), PASSES[0]):
            return [*passes, *(one_pass() for _ in missing)], str(cause)
    return passes, None


def _ceilings(context: WorkerContext, max_waiting_share: float) -> Ceilings | None:
    """The ranking needs none. The probes take up to 1 GiB, which a card that holds the model may not have."""
    try:
        return ceilings_of(context, max_waiting_share)
    except (RuntimeError, Disturbed):
        traceback.print_exc()
        return None


def _by_site(passes: Sequence[dict[str, list[Step]]], times_ns: dict[str, float]) -> dict[CallSite, float]:
    """Divide each row's time among its calls, as they took it over all passes."""
    found: dict[CallSite, float] = defaultdict(float)
    for label, time_ns in times_ns.items():
        spans = [span for each in passes for step in each.get(label, ()) for span in step]
        total_ns = max(sum(span.elapsed_ns for span in spans), 1)
        for span in spans:
            found["" if span.site == ROOT else span.site, span.function] += time_ns * span.elapsed_ns / total_ns
    return found


def write_trace(context: WorkerContext, scenario: Scenario, path: Path) -> None:
    """One run under torch's own profiler, in Chrome's format."""
    device = context.device.torch_device
    model, call = load(scenario.model, device).module, inputs.sample(scenario, device)
    with torch.profiler.profile(record_shapes=True) as profiler:
        scenario.play(model, call)
        context.device.synchronize()
    profiler.export_chrome_trace(str(path))


def _by_label(spans: Sequence[Span]) -> dict[str, list[Step]]:
    grouped: dict[str, list[Step]] = defaultdict(list)
    for (label, _), run in itertools.groupby(spans, key=lambda span: (span.label, span.visit)):
        step = list(run)
        if label:
            grouped[label] += [[span] for span in step]
        else:
            functions = list(dict.fromkeys(span.function for span in step))
            listed = ", ".join(functions[:MOST_NAMED_FUNCTIONS]) + (", ..." if functions[MOST_NAMED_FUNCTIONS:] else "")
            grouped[f"{step[0].owner}: {listed}"].append(step)
    return grouped


def _projection(wall_ns: float, saved_ns: float) -> float:
    return wall_ns / max(wall_ns - max(saved_ns, 0), 1)


def _hotspot(label: str, steps: Sequence[Step], time_ns: float, wall_ns: float, scenario: Scenario) -> Hotspot:
    largest = max(steps, key=lambda step: step[0].read_bytes + step[0].weight_bytes)[0]
    return Hotspot(
        label,
        time_ns,
        time_ns / wall_ns,
        calls=max(round(len(steps) / scenario.steps), 1),
        sites=tuple(dict.fromkeys(step[0].site for step in steps)),
        tensors=tuple(
            f"{str(dtype).removeprefix('torch.')} {shape_text(shape) or 'scalar'} strides {list(strides)}"
            for dtype, shape, strides in largest.tensors
        ),
    )


class _Roofline:
    def __init__(self, ceilings: Ceilings, scenario: Scenario, model: torch.nn.Module) -> None:
        self.ceilings, self.scenario = ceilings, scenario
        matrices = [each for each in model.parameters() if each.dim() == 2]
        is_narrow = ceilings.probes == "native" and all(map(fits_16_bits, matrices))
        self.packed_share = 0.5 if is_narrow else 1  # of a linear layer's weight
        saved_bytes = sum(each.nbytes for each in matrices) // 2 if is_narrow else 0
        weight_bytes = sum(each.nbytes for each in weights(model)) - saved_bytes
        self.weights_per_s = bandwidth(ceilings, weight_bytes)  # the other weights have passed through the caches since

    def place(self, hotspot: Hotspot, steps: Sequence[Step], wall_ns: float) -> Hotspot:
        floors = [self._floors_ns(step) for step in steps]
        floor_ns = sum(max(each.values()) for each in floors) / self.scenario.steps
        return dataclasses.replace(
            hotspot,
            ceiling_fraction=floor_ns / max(hotspot.time_ns, 1),
            limit=max(floors[0], key=lambda limit: sum(each[limit] for each in floors)),
            projected_speedup=_projection(wall_ns, hotspot.time_ns - floor_ns),
        )

    def _floors_ns(self, step: Step) -> dict[str, float]:
        """One kernel would read what the step's first call reads, and write what its last call writes."""
        moved = step[0].read_bytes + step[-1].written_bytes
        packed_share = self.packed_share if (step[0].label or "").startswith("linear ") else 1
        weights_s = packed_share * sum(span.weight_bytes for span in step) / self.weights_per_s
        return {
            "memory": (moved / bandwidth(self.ceilings, moved) + weights_s) * 1e9,
            "compute": sum(span.flops for span in step) / self.ceilings.flops_per_s[self.scenario.model.dtype] * 1e9,
        }
