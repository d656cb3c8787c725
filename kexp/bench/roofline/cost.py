"""Predicts a good kernel's time from its work and the device's ceilings. A roof is a bound; this is an estimate."""

import math
from dataclasses import dataclass

from kexp.bench.roofline.roof import bandwidth
from kexp.bench.roofline.work import FUNCTIONS, STREAMED, Work
from kexp.records import Ceilings

# What generated kernels reach. `scripts/benchmark hypothesis` tests these on a machine.
CALL_COST, TENSOR_COST = 1.3, 0.8  # in eager ops on one element: Python's guards, and allocating the outputs
MEMORY_SHARE = 0.75  # unless it makes one pass in the order of the addresses, as the probes do
GEMM_SHARE, TILE_SHARE = 0.8, 0.88  # of the peak, or of the register tile's rate where that was measured
VECTOR_SHARE = 0.8
FLOPS_PER_CYCLE = 64  # assumed where the clock was not measured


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
    bytes_read: int
    bytes_written: int
    working_set_bytes: int
    threads: int

    def cost(self, team: int | None = None, stream: bool = False) -> Cost:
        """On `team` threads or on all, and with stores that bypass the caches if `stream`."""
        work, ceilings, team = self.work, self.ceilings, team or self.threads
        calls_ns = ceilings.call_ns * (CALL_COST * work.launches + TENSOR_COST * work.tensors)
        waking_ns = work.launches * ceilings.waking_ns if team > 1 else 0
        scale = 1e9 * self.threads / team
        return Cost(calls_ns + waking_ns, scale * self._memory_s(stream), scale * self._compute_s(), work.overlap)

    def best(self) -> Cost:
        costs = (self.cost(team, stream) for team in (self.threads, 1) for stream in (False, True))
        return min(costs, key=lambda cost: cost.total_ns)

    def _memory_s(self, stream: bool) -> float:
        ceilings, moved = self.ceilings, self.bytes_read + self.bytes_written
        rate = bandwidth(ceilings, self.working_set_bytes, self.bytes_written / moved)
        rate *= 1 if self.work.overlap == STREAMED else MEMORY_SHARE
        # The copy ceiling is that of the better kind of store.
        gain = ceilings.streaming_speedup or 1
        slowdown = max(1 / gain if stream else gain, 1)
        stores_s = slowdown * 2 * self.bytes_written / bandwidth(ceilings, self.working_set_bytes, 0.5)
        return max((moved + self.work.packed_bytes) / rate, stores_s)

    def _compute_s(self) -> float:
        work, ceilings = self.work, self.ceilings
        instructions_per_s = VECTOR_SHARE * ceilings.flops_per_s["float32"] / 2  # a multiply-add is 2 FLOPs
        functions_s = sum(
            count / ceilings.function_per_s.get(name, instructions_per_s / FUNCTIONS[name])
            for name, count in work.functions.items()
        )
        tile = ceilings.tile_flops_per_s
        gemm_s = work.gemm_flops / (TILE_SHARE * tile if tile else GEMM_SHARE * ceilings.flops_per_s[self.dtype])
        waiting_s = work.cycles / (ceilings.cycles_per_s or ceilings.flops_per_s["float32"] / FLOPS_PER_CYCLE)
        return gemm_s + work.instructions / instructions_per_s + functions_s + waiting_s

    @property
    def cache_level(self) -> str:
        sizes = enumerate(self.ceilings.cache_bytes, 1)
        levels = (f"the L{level} cache" for level, size in sizes if size >= self.working_set_bytes)
        return next(levels, "main memory" if self.ceilings.cache_bytes else "device memory")
