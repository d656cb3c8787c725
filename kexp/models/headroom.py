"""Times each large target's default kernel, to find how much of the model a search for a better one could gain."""

from collections.abc import Sequence
from dataclasses import replace

from kexp.bench.bench import Bench
from kexp.bench.roofline import roof_of
from kexp.kernels import aten
from kexp.kernels.defaults import default_kernel
from kexp.kernels.spec import LoweredSpec, spec_of
from kexp.models.extraction import Extracted
from kexp.records import Candidate, Proposed, Workload
from kexp.search import context
from kexp.search.stages import Steps


def with_headroom(
    bench: Bench, targets: Sequence[Extracted], timed: dict[int, Workload], max_waiting_share: float
) -> Steps[list[Extracted]]:
    """Fill in `default_speedup` and `headroom` for the targets at the places in `timed`.

    The compiled model's time is taken as that of these kernels plus eager's for all other targets. That leaves out its
    overhead, and so errs toward searching. So does a target that could not be timed undisturbed, which gets neither.
    """
    ceilings = (yield from context.measure_ceilings(bench, max_waiting_share)) if timed else None
    if not ceilings or ceilings.contended:
        return list(targets)
    arms = {place: {"eager": aten.baseline(each), "default": _default(each, bench)} for place, each in timed.items()}
    for place, workload in timed.items():
        yield from (Proposed(workload.shape, candidate, "kernel") for candidate in arms[place].values())
    bench.build([pair["default"] for pair in arms.values()])

    shares, floors = [target.share for target in targets], {}  # of the eager model's time
    for place, workload in timed.items():
        if times_ns := context.steady_times_ns(bench, workload, arms[place], max_waiting_share):
            share_per_ns = shares[place] / times_ns["eager"]
            shares[place] = share_per_ns * times_ns["default"]
            floors[place] = share_per_ns * roof_of(workload, ceilings, bench.device.cache).floor_ns
    found, total = list(targets), sum(shares) or 1
    for place, floor in floors.items():
        headroom = max(shares[place] - floor, 0) / total
        speedup = found[place].share / shares[place] if shares[place] else None
        found[place] = replace(found[place], default_speedup=speedup, headroom=headroom)
    return found


def _default(workload: Workload, bench: Bench) -> Candidate:
    spec = spec_of(workload)[0]
    assert isinstance(spec, LoweredSpec)
    return default_kernel(spec, bench.device.kind) or aten.baseline(workload)
