"""Computes the minimum time of one call from the ceilings and the op's FLOP and element counts."""

import bisect

from kexp import ops
from kexp.records import Ceilings, Roof, Workload

# Clocks drift, and an op's counts are those of the usual algorithm. Only a time well under the floor is suspect.
SUSPECT_FRACTION = 1.25


def bandwidth(ceilings: Ceilings, working_set_bytes: int, written_share: float = 0) -> float:
    """Return bytes per second when `written_share` of them are writes, each costing at least as much as a copy.

    A rate reached on any larger working set counts as reachable on this one too.
    """
    nearest_below = max(bisect.bisect_right(ceilings.working_set_bytes, working_set_bytes) - 1, 0)
    copy = max(ceilings.copy_bytes_per_s[nearest_below:])
    best = max(copy, *ceilings.read_bytes_per_s[nearest_below:])
    copied_share = 2 * min(written_share, 1 - written_share)
    return min(best, copy / copied_share) if copied_share else best


def bytes_moved(workload: Workload, ceilings: Ceilings) -> tuple[int, int]:
    """Read, and written, by an ideal kernel."""
    counts, size = ops.counts(workload), ops.DTYPES[workload.dtype].itemsize
    read = (counts.elements_moved - counts.elements_written) * size - _saved_by_packing(workload, ceilings)
    return read, counts.elements_written * size


def _saved_by_packing(workload: Workload, ceilings: Ceilings) -> int:
    """Only C++ kernels pack a float32 weight in 16 bits, and the probes are native just where those can be built."""
    return workload.narrow_bytes // 2 if ceilings.probes == "native" and not workload.backward else 0


def working_set_bytes(workload: Workload, ceilings: Ceilings, cache: str) -> int:
    """What passes through the caches between two reads of one input. For a model's GEMM, that is all its weights."""
    moved = sum(bytes_moved(workload, ceilings))
    if ops.load(workload.op).constants:
        moved = max(moved, workload.model_bytes // (2 if _saved_by_packing(workload, ceilings) else 1))
    return ceilings.working_set_bytes[-1] if cache == "cold" else min(moved, ceilings.working_set_bytes[-1])


def roof_of(workload: Workload, ceilings: Ceilings, cache: str) -> Roof:
    counts, (read, written) = ops.counts(workload), bytes_moved(workload, ceilings)
    bytes_per_s = bandwidth(ceilings, working_set_bytes(workload, ceilings, cache), written / (read + written))
    floors_ns = {
        "memory": (read + written) / bytes_per_s * 1e9,
        "compute": counts.flops / ceilings.flops_per_s[workload.dtype] * 1e9,
        "dispatch": ceilings.call_ns,
    }
    limit = max(floors_ns, key=floors_ns.__getitem__)
    return Roof(floors_ns[limit], limit, counts.flops, read + written, bytes_per_s)


def beats_the_roof(roof: Roof, fraction: float) -> bool:
    """Whether a time is too short for the work. The dispatch floor is only PyTorch's, and a kernel may beat it."""
    return roof.limit != "dispatch" and fraction > SUSPECT_FRACTION
