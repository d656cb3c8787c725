"""Predicts a good kernel's time from its work and the device's ceilings. A roof is a bound; this is an estimate."""

import math
from dataclasses import dataclass
from statistics import geometric_mean

from kexp.bench.roofline.roof import bandwidth
from kexp.bench.roofline.work import Work
from kexp.records import Ceilings

# What generated kernels reach. `scripts/benchmark hypothesis` tests these on a machine.
CALL_COST, TENSOR_COST = 1.5, 0.8  # in eager ops on one element: Python's guards, and allocating the outputs
MEMORY_SHARE, MEMORY_SHARE_WITH_REDUCTIONS = 1.0, 0.85
GEMM_SHARE = 0.8
VECTOR_SHARE = 0.8
# The norm that combines memory and arithmetic time: 1 would add them, and infinity hide the shorter. After a reduction
# a kernel works on what it has read already, and so keeps memory idle.
OVERLAP, OVERLAP_WITH_REDUCTIONS = 4, 1.6


@dataclass(frozen=True)
class Cost:
    """The parts of one call's time, in ns."""

    dispatch: float
    memory: float
    compute: float
    overlap: float

    @property
    def parts_ns(self) -> dict[str, float]:
        return {"dispatch": self.dispatch, "memory": self.memory, "compute": self.compute}

    @property
    def total_ns(self) -> float:
        return self.dispatch + math.pow(self.memory**self.overlap + self.compute**self.overlap, 1 / self.overlap)

    @property
    def limit(self) -> str:
        return max(self.parts_ns, key=self.parts_ns.__getitem__)


@dataclass(frozen=True)
class CostModel:
    work: Work
    ceilings: Ceilings
    dtype: str
    working_set_bytes: int
    threads: int

    def cost(self, alone: bool = False, stream: bool = False) -> Cost:
        """On one thread if `alone`, and with stores that bypass the caches if `stream`."""
        work, ceilings, team = self.work, self.ceilings, 1 if alone else self.threads
        share, moved = team / self.threads, work.bytes_read + work.bytes_written
        # A probe has the cache to itself. A kernel that nearly fills one spills into the next.
        sizes = (round(spill * self.working_set_bytes / share) for spill in (1, 2))
        rate = share * geometric_mean(bandwidth(ceilings, size, work.bytes_written / moved) for size in sizes)
        memory_s = (moved + work.packed_bytes) / rate
        gemm_s = work.gemm_flops / ceilings.flops_per_s[self.dtype] / GEMM_SHARE
        vector_s = 2 * work.instructions / ceilings.flops_per_s["float32"] / VECTOR_SHARE  # a multiply-add is 2 FLOPs
        calls_ns = ceilings.call_ns * (CALL_COST * work.launches + TENSOR_COST * work.tensors)
        waking_ns = work.launches * ceilings.waking_ns if team > 1 else 0
        memory_s /= MEMORY_SHARE_WITH_REDUCTIONS if work.reduces else MEMORY_SHARE
        if stream:  # the inputs may still come from a cache, so the writes can have all of main memory's bandwidth
            memory_s = max(memory_s, work.bytes_written / ceilings.copy_bytes_per_s[-1])
        overlap = OVERLAP_WITH_REDUCTIONS if work.reduces else OVERLAP
        return Cost(calls_ns + waking_ns, memory_s * 1e9, (gemm_s + vector_s) / share * 1e9, overlap)

    def best(self) -> Cost:
        return min(self.cost(), self.cost(alone=True), key=lambda cost: cost.total_ns)

    @property
    def cache_level(self) -> str:
        sizes = enumerate(self.ceilings.cache_bytes, 1)
        levels = (f"the L{level} cache" for level, size in sizes if size >= self.working_set_bytes)
        return next(levels, "main memory" if self.ceilings.cache_bytes else "device memory")
