"""Context for a result: ceilings, and other clocks. They decide nothing, so a failure only yields a note."""

import dataclasses
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from statistics import median

from kexp import devices
from kexp.bench import roofline, second_opinions
from kexp.bench.bench import Bench
from kexp.bench.jobs import OpSubject
from kexp.bench.roofline.cost import CostModel
from kexp.bench.roofline.roof import bytes_moved, working_set_bytes
from kexp.bench.roofline.work import work_of
from kexp.bench.stability import Disturbed
from kexp.bench.worker import JobFailed
from kexp.gates import statistics
from kexp.gates.gate import PATIENCE, disturbance
from kexp.records import Candidate, Ceilings, Note, Record, Replicate, ShapeResult, Workload, shape_text
from kexp.search import hypothesis

LAUNCH_BOUND = 1.2  # wall time over graph time
# A shared host keeps one speed for about a second, and eager and the probes slow down by different factors. So a
# prediction is sampled repeatedly: within these bounds, in proportion to the search's budget.
PREDICTIONS = (3, 15)
PREDICTING_S = 3  # after which the fewest will do


def measure_ceilings(
    bench: Bench, max_waiting_share: float, refresh: bool = False
) -> Generator[Record, None, Ceilings | None]:
    if devices.timing_refusal(bench.device):
        return None
    try:
        ceilings = bench.run(roofline.ceilings_of, max_waiting_share, refresh)
    except (JobFailed, Disturbed) as cause:
        yield Note(f"The device's ceilings could not be measured: {cause}.")
        return None
    yield ceilings
    if ceilings.contended:
        yield Note("gate.max_waiting_share let the ceilings be measured beside other work, so they are unreliable.")
    return ceilings


def cost_model(bench: Bench, workload: Workload, ceilings: Ceilings) -> CostModel:
    working_set = working_set_bytes(workload, ceilings, bench.device.cache)
    threads = bench.device.threads if bench.device.kind == "cpu" else 1
    moved = bytes_moved(workload, ceilings)
    return CostModel(work_of(workload), ceilings, workload.dtype, *moved, working_set, threads)


def remeasured(bench: Bench, model: CostModel, max_waiting_share: float) -> CostModel:
    """The model under the ceilings as they are now, or unchanged if the machine is disturbed."""
    with suppress(JobFailed, Disturbed):
        return dataclasses.replace(model, ceilings=bench.run(roofline.ceilings_now, model, max_waiting_share))
    return model


def prediction(
    bench: Bench, workload: Workload, eager: Candidate, ceilings: Ceilings, max_waiting_share: float, budget: int
) -> tuple[CostModel, float | None]:
    """A cost model and eager's time, measured together. Of several such pairs, the one with the median speedup."""
    cached, pairs = cost_model(bench, workload, ceilings), []
    (fewest, most), end = PREDICTIONS, time.monotonic() + PREDICTING_S
    for seed in range(min(max(budget, fewest), most)):
        # Eager first: threads that have only just started may share a core, and halve the ceilings.
        times_ns = steady_times_ns(bench, workload, {"eager": eager}, max_waiting_share, seed)
        model = remeasured(bench, cached, max_waiting_share)
        if times_ns is None:
            break
        pairs.append((model, times_ns["eager"]))
        if len(pairs) >= fewest and time.monotonic() > end:
            break
    pairs.sort(key=lambda pair: pair[1] / pair[0].best().total_ns)
    return pairs[len(pairs) // 2] if pairs else (model, None)


def steady_times_ns(
    bench: Bench, workload: Workload, arms: Mapping[str, Candidate], max_waiting_share: float, seed: int = 0
) -> dict[str, float] | None:
    """Each arm's time in one undisturbed replicate. None also if an arm fails, as a later stage will say."""
    with suppress(JobFailed):
        for _ in range(PATIENCE):
            replicate = bench.warm_replicate(OpSubject(workload), arms, seed)
            if not disturbance(replicate.waiting_share, replicate.disturbances, max_waiting_share):
                return {arm: statistics.time_ns([replicate], arm) for arm in arms}
    return None


def under_the_roof(
    bench: Bench,
    result: ShapeResult,
    workload: Workload,
    ceilings: Ceilings | None,
    max_waiting_share: float,
    faults_per_call: float,
) -> Generator[Record, None, ShapeResult]:
    if ceilings is None:
        return result
    model = remeasured(bench, cost_model(bench, workload, ceilings), max_waiting_share)
    finding = None if result.held or workload.backward else hypothesis.finding(result, model, faults_per_call)
    roof = roofline.roof_of(workload, model.ceilings, bench.device.cache)
    if roofline.beats_the_roof(roof, roof.floor_ns / min(result.time_ns.values())):
        # The machine may have been briefly slower, as a VM often is. Measure again, and keep the highest roof.
        cached, ceilings = ceilings, (yield from measure_ceilings(bench, max_waiting_share, refresh=True)) or ceilings
        others = (roofline.roof_of(workload, each, bench.device.cache) for each in (cached, ceilings))
        roof = min(roof, *others, key=lambda each: each.floor_ns)
    fractions = {arm: roof.floor_ns / time_ns for arm, time_ns in result.time_ns.items()}
    suspect = [] if ceilings.contended else [arm for arm in fractions if roofline.beats_the_roof(roof, fractions[arm])]
    for arm in suspect:
        yield Note(
            f"The {arm} arm ran at {fractions[arm]:.0%} of the {roof.limit} ceiling, which was then measured again. "
            "Either it needs less work than the op's counts say, or it skips work while it is timed."
        )
    return dataclasses.replace(
        result, roof=roof, ceiling_fraction=fractions, beats_ceiling=tuple(suspect), finding=finding
    )


def other_clocks(
    bench: Bench, workload: Workload, arms: Mapping[str, Candidate], replicates: Sequence[Replicate]
) -> Generator[Record, None, dict[str, dict[str, float]]]:
    """Return times by clock and arm: from the replicates, and on a GPU also by the methods that users run."""
    timings = [replicate.timings for replicate in replicates]
    clocks = {
        clock: {arm: median(median(each[arm].other_clocks_ns[clock]) for each in timings) for arm in arms}
        for clock in next(iter(timings[0].values())).other_clocks_ns
    }
    for clock, job in second_opinions.JOBS.get(bench.device.kind, {}).items():
        if clock != bench.device.clock:
            try:
                clocks[clock] = bench.run(job, workload, arms)
            except JobFailed as failed:
                yield Note(f"There are no times by {clock}, since for the {failed.mark} arm {failed.reason}")
    if bench.device.clock == "wall" and "graph" in clocks:
        wall_ns, graph_ns = statistics.time_ns(replicates, "candidate"), clocks["graph"]["candidate"]
        if wall_ns > LAUNCH_BOUND * graph_ns:
            yield Note(
                f"At {shape_text(workload.shape)} a call takes {wall_ns / graph_ns:.1f}x as long as in a CUDA graph, "
                "so these times are partly of launching it. Give a larger shape, or device.clock=graph."
            )
    return clocks
