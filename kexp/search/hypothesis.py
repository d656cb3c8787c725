"""The claim that a run sets out to test, the candidates that it makes worth trying, and what a failure points to."""

import math
from collections import Counter
from collections.abc import Sequence

from kexp import ops
from kexp.bench.roofline.cost import CostModel
from kexp.notation import duration
from kexp.records import Candidate, Finding, Hypothesis, ShapeResult, Workload

KINDS = ("compute", "memory", "dispatch", "fusion")
RANGE = 1.49  # from end to end of a prediction
MARGIN = math.sqrt(RANGE)
POOL = 4  # times its budget that a family proposes, for the model to choose from
STEEPNESS = 4  # a choice that is predicted to be 1.2x slower gets half as many candidates

_REMEDIES = {
    "dispatch": "Time a larger shape, or fuse the op with its neighbours through `tune`, so that one call does more.",
    "memory": "Move fewer bytes: fuse the passes into one, with no temporaries, or use a shorter dtype. If it makes "
    "one pass already, check that it is vectorised and threaded.",
    "compute": "Vectorise and unroll the inner loop, use cheaper forms of exp and division, or raise family.budget.",
    "allocation": "Reuse buffers in the kernel, or time it with device.allocator=retain.",
    "machine": "Run it again. If eager is again slower beside the kernel than alone, the kernel evicts its data from "
    "the caches, so measure it in its model with `tune`.",
    "model": "The kernel beats the cost model, so little is left to gain. Measure it in its model with `tune`.",
}


def derive(workload: Workload, threshold: float, model: CostModel | None, eager_ns: float | None) -> Hypothesis:
    """The limit that binds a good kernel, and the range of its speedup over eager's measured time."""
    counts = ops.counts(workload)
    passes = (counts.eager_elements_moved or counts.elements_moved) / counts.elements_moved
    fusion = f"Eager moves {passes:.1f} times the bytes of one fused pass."
    if model is None or eager_ns is None:
        if passes > 1:
            return Hypothesis("fusion", fusion, passes, True)
        statement = "The cost model gives no prediction here; a kernel that moves each byte once wins."
        return Hypothesis("memory", statement, 1 + threshold, True)
    cost = model.best()
    predicted = eager_ns / cost.total_ns
    statement = (
        f"Eager takes {duration(eager_ns)}, and a good kernel {duration(cost.total_ns)}, bound by {cost.limit}: "
        f"{duration(cost.dispatch)} for the call, and {duration(cost.memory)} for data in {model.cache_level} "
        f"beside {duration(cost.compute)} of arithmetic."
    )
    is_fusion = passes > 1 and cost.limit == "memory"
    return Hypothesis(
        "fusion" if is_fusion else cost.limit,
        f"{fusion} {statement}" if is_fusion else statement,
        predicted,
        derived=True,
        limit=cost.limit,
        predicted_range=(predicted / MARGIN, predicted * MARGIN),
        predicted_ns=cost.parts_ns | {"candidate": cost.total_ns, "eager": eager_ns},
    )


def worth_trying(candidates: Sequence[Candidate], model: CostModel) -> list[Candidate]:
    """Reorder generated kernels, so that any budget is shared among threads and stores by their predicted times.

    A choice that is slower than another beyond the model's error is left out. Within one, the family's order stays.
    """
    choices = [(each.params.get("threads"), each.params.get("stream", False)) for each in candidates]
    times_ns = {choice: model.cost(*choice).total_ns for choice in choices}
    taken, queued = Counter[tuple[int | None, bool]](), []
    for candidate, choice in zip(candidates, choices, strict=True):
        taken[choice] += 1
        if (slowdown := times_ns[choice] / min(times_ns.values())) <= RANGE:
            queued.append((taken[choice] * slowdown**STEEPNESS, candidate))
    return [candidate for _, candidate in sorted(queued, key=lambda pair: pair[0])]


def holds(claim: Hypothesis, speedup: float) -> bool:
    """A derived range must contain the speedup, and a single figure must be reached."""
    low, high = claim.predicted_range or (claim.predicted_speedup, math.inf)
    return low <= speedup <= high


def finding(result: ShapeResult, model: CostModel, faults_per_call: float) -> Finding:
    """What the measurements point to, where a hypothesis did not hold. `model` has the ceilings as they are now."""
    points_to, evidence = _cause(result, model, faults_per_call)
    return Finding(points_to, evidence, _REMEDIES[points_to])


def _cause(result: ShapeResult, model: CostModel, faults_per_call: float) -> tuple[str, str]:
    cost, predicted_ns = model.best(), result.hypothesis.predicted_ns
    time_ns, eager_ns = result.time_ns["candidate"], result.time_ns["eager"]
    took = f"The kernel took {duration(time_ns)}, and the cost model now gives {duration(cost.total_ns)}."
    if time_ns < cost.total_ns / MARGIN:
        return "model", took
    if time_ns <= cost.total_ns * MARGIN:
        if result.hypothesis.predicted_range:
            return "machine", f"{took} Eager went from {duration(predicted_ns['eager'])} to {duration(eager_ns)}."
        return cost.limit, f"{took} It is near its limit, {cost.limit}, so the prediction was out of reach."
    if faults_per_call >= 1:
        return "allocation", f"{took} It has {faults_per_call:.0f} page faults in each call."
    if time_ns - cost.total_ns < cost.dispatch * (10 if cost.limit == "dispatch" else 1):
        return "dispatch", f"{took} The excess is of the order of a call from Python, {duration(cost.dispatch)}."
    if (peak := result.peak_bytes["candidate"]) > RANGE * model.bytes_written:
        return "memory", f"{took} It allocates {peak:,} bytes for {model.bytes_written:,} of output."
    if cost.limit == "memory":
        return "memory", f"{took} That is the time of {time_ns / cost.memory:.1f} passes over its data."
    return "compute", f"{took} Memory explains only {duration(cost.memory)}, and it allocates no temporaries."
