"""The search space of row kernels, ordered so that the likeliest winners come first."""

import dataclasses
import itertools
import math
from typing import Any

import torch

from kexp.kernels.cpp.rows.passes import kept_values, loop_count
from kexp.kernels.cpp.rows.render import Tuning
from kexp.kernels.rowir.nodes import Operand, Output, Plan
from kexp.records import Shape
from kexp.runtime import isa

# Each parameter's values, with a penalty that is higher for less likely winners. Penalties add up, and only set order.
Space = dict[str, dict[Any, float]]

THREADS_FROM_BYTES = 192 << 10  # a few microseconds of work, the cost of waking the thread pool
PREFETCH_FROM_BYTES = 24 << 20  # where reads start to come from main memory
PREFETCH_AHEAD_BYTES = 2048
OVERLAP_FROM_ROWS = 8  # per thread; overlapping wastes a row for each pass but one
STREAM_FROM_BYTES = 16 << 20  # where the output stops fitting a usual last-level cache
TASK_BYTES = 256 << 10


def widest_lanes() -> int:
    features = isa.cpu_features()
    return 16 if isa.AVX512.features <= features else 8 if isa.AVX2.features <= features else 4


def shared_space(moved_bytes: int, threads: int) -> Space:
    """What every memory-bound kernel can vary."""
    team: dict[Any, float] = _switch(moved_bytes, THREADS_FROM_BYTES, 1, None) if threads > 1 else {None: 0.0}
    if threads > 3:
        team[threads // 2] = 0.3 + max(team.values())
    lanes = widest_lanes()
    return {
        "lanes": {lanes: 0.0} | ({8: 1.6} if lanes == 16 else {}),
        "threads": team,
        "stream": _switch(moved_bytes, STREAM_FROM_BYTES, False, True),
    }


def space(plan: Plan, sizes: list[Shape], threads: int) -> Space:
    """Build the space for the stage with the most elements. The other stages use the same tuning."""
    stage, (rows, width, *_) = max(zip(plan.stages, sizes, strict=True), key=lambda pair: pair[1][0] * pair[1][1])
    program = stage.program
    tensors: list[Operand | Output] = [*program.operands, *program.outputs]
    large = [tensor for tensor in tensors if tensor.kind == "element" or (tensor.kind == "column" and rows == 1)]
    moved_bytes = rows * width * max(1, sum(getattr(torch, tensor.dtype).itemsize for tensor in large))
    choices = shared_space(moved_bytes, threads)
    choices["unroll"], choices["accumulators"] = {4: 0, 2: 1.3, 8: 1.7}, {1: 0}
    if not program.strided:
        choices["prefetch"] = ahead = _switch(moved_bytes, PREFETCH_FROM_BYTES, 0, PREFETCH_AHEAD_BYTES)
        ahead[2 * PREFETCH_AHEAD_BYTES] = ahead[PREFETCH_AHEAD_BYTES] + 0.7
    if program.reduces and not program.strided:
        choices["accumulators"] = {4: 0, 2: 2.2, 8: 2.4}
        if kept_values(program):
            choices["keep"] = {True: 0, False: 1.1}
        if loop_count(program) > 1 and rows >= OVERLAP_FROM_ROWS * threads:
            choices["overlap"] = {True: 0, False: 0.6}
            choices["unroll"] = {2: 0, 4: 0.4, 8: 2}  # a loop that holds every pass is long already
        if width < 4 * widest_lanes():
            choices["unroll"] = {1: 0, 2: 1}
    if program.reduces and rows > threads > 1:
        task_rows = max(1, min(rows // (8 * threads), TASK_BYTES * rows // moved_bytes))
        choices["rows_per_task"] = {0: 0, task_rows: 1.4}
    if all(output.kind == "row" for output in program.outputs):
        del choices["stream"]
    return choices


def _switch(moved_bytes: int, tie_bytes: int, below: Any, above: Any) -> dict[Any, float]:
    """Penalise the unlikely value more, the further the size is from where the two usually tie."""
    doublings = math.log2(max(moved_bytes, 1) / tie_bytes)
    return {above: 0, below: 0.5 + doublings / 4} if doublings > 0 else {below: 0, above: 0.5 - doublings / 2}


def ranked(choices: Space) -> list[Tuning]:
    """Return every combination, lowest total penalty first."""
    points = sorted(
        itertools.product(*(values.items() for values in choices.values())),
        key=lambda point: sum(doubt for _, doubt in point),
    )
    tunings = [Tuning(**{name: value for name, (value, _) in zip(choices, point, strict=True)}) for point in points]
    return list(dict.fromkeys(map(_effective, tunings)))


def _effective(tuning: Tuning) -> Tuning:
    """Drops differences that change nothing."""
    rows_per_task = 0 if tuning.threads == 1 else tuning.rows_per_task
    return dataclasses.replace(
        tuning, accumulators=min(tuning.accumulators, tuning.unroll), rows_per_task=rows_per_task
    )
