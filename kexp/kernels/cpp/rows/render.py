"""Fills the row templates with a plan and one choice of tuning."""

import re
from dataclasses import dataclass, replace
from typing import Any

from kexp.kernels.cpp.rows.passes import C_TYPES, Addressing, kept_values, passes
from kexp.kernels.cpp.sources import fill
from kexp.kernels.rowir import launcher
from kexp.kernels.rowir.nodes import Operand, Output, Plan, Program, Stage
from kexp.kernels.rowir.rendering import is_flat

ALONG_ROWS = Addressing(
    reads={
        "element": "load({}_row + column, count)",
        "column": "load({}_row + column, count)",
        "row": "broadcast({}_row)",
        "scalar": "broadcast({}_row)",
    },
    index="column_index(column)",
    write="put<STREAMS>({}_row + column, {}, count);",
    write_row="if (share.thread == 0) store({}_row, {}, 1);",
    write_column="add_to({}_sums + column, {}, opens_block);",
    take="{}_so_far.take({}, count, step);",
    shared="{}",
    kept="kept{} + column",
)
OVERLAPPED = replace(
    ALONG_ROWS,
    reads={kind: read.replace("_row", "_row[lag]") for kind, read in ALONG_ROWS.reads.items()},
    write=ALONG_ROWS.write.replace("_row", "_row[lag]"),
    write_row=ALONG_ROWS.write_row.replace("_row", "_row[lag]"),
    shared="{}s[lag]",
    kept="kept{}[lag] + column",
)
ACROSS_ROWS = Addressing(
    reads={
        "element": "load({}_row + at, count)",
        "column": "broadcast({}_row + column)",
        "row": "load({}_row + slot * LANES, count)",
        "scalar": "broadcast({}_row)",
    },
    index="splat(column)",
    write="put({}_row + at, {}, count, streams);",
    write_row="store({}_row + slot * LANES, {}, count);",
    write_column="",
    take="{}_so_far.take({}, LANES, 0);",
    shared="{}s[slot]",
    kept="",
)


@dataclass(frozen=True)
class Tuning:
    """One point of the search space. The first six are compiled in, and the rest are set in kernel.py."""

    lanes: int = 16  # at most: a CPU with narrower vectors uses its own
    unroll: int = 4
    accumulators: int = 4
    keep: bool = False  # store what a later pass needs, instead of recomputing it
    overlap: bool = False  # run the passes of neighbouring rows in one loop
    prefetch: int = 0  # bytes ahead of the first pass's reads
    threads: int | None = None  # at most; None for all of torch's
    rows_per_task: int = 0
    stream: bool = False

    @property
    def name(self) -> str:
        words = [
            f"v{self.lanes}x{self.unroll}",
            f"acc{self.accumulators}" if self.accumulators > 1 else "",
            *(flag for flag in ("keep", "overlap", "stream") if getattr(self, flag)),
            f"ahead{self.prefetch >> 10}k" if self.prefetch else "",
            f"task{self.rows_per_task}" if self.rows_per_task else "",
            f"threads{self.threads}" if self.threads else "",
        ]
        return "-".join(filter(None, words))

    @property
    def threads_source(self) -> str:
        if self.threads is None:
            return "torch.get_num_threads()"
        return "1" if self.threads == 1 else f"min({self.threads}, torch.get_num_threads())"


def render(name: str, formula: str, plan: Plan, tuning: Tuning) -> dict[str, str]:
    """A candidate's files."""
    names = stage_names(name, plan)
    stages = [_stage(function, stage.program, tuning) for function, stage in zip(names, plan.stages, strict=True)]

    def launch(place: int, stage: Stage) -> list[str]:
        groups = [
            [f"{tensor}.data_ptr()" for tensor in stage.tensors],
            [*stage.sizes, *stage.numbers],
            [tuning.threads_source, "ROWS_PER_TASK", "STREAM_STORES"],
        ]
        return [f"_{names[place]}(", *(f"    {', '.join(group)}," for group in groups), ")"]

    built = ("lanes", "unroll", "accumulators", "keep", "overlap", "prefetch")
    heading = f"{name}: {formula}\n" + " ".join(f"{key}={getattr(tuning, key)}" for key in built)
    return fill("rows", "kernel.cpp", heading=heading, tuning=tuning, stages=stages, launcher=launcher(plan, launch))


def stage_names(name: str, plan: Plan) -> list[str]:
    stem, count = re.sub(r"\W", "_", name, flags=re.ASCII), len(plan.stages)
    return [f"{stem}_stage{place + 1}" if count > 1 else f"{stem}_rows" for place in range(count)]


def _stage(name: str, program: Program, tuning: Tuning) -> dict[str, Any]:
    overlap = tuning.overlap and program.reduces and not program.strided
    kept = kept_values(program) if tuning.keep and not program.strided else []
    found = passes(program, kept, ACROSS_ROWS if program.strided else OVERLAPPED if overlap else ALONG_ROWS)
    tensors: list[Operand | Output] = [*program.operands, *program.outputs]
    summed = [output for output in program.outputs if output.kind == "column"]
    numbers = [f"{number}_value" for number in program.numbers]
    # Prefetch what is read only once. A whole-tensor reduction has one row, so its data are columns.
    large = "column" if all(x.kind in ("column", "scalar") for x in program.operands) else "element"
    read = [x.name for x in program.operands if tuning.prefetch and x.kind == large and not x.periodic]
    return {
        "name": name,
        "program": program,
        "parameters": [
            *(f"const {C_TYPES[x.dtype]}* __restrict {x.name}_data" for x in program.operands),
            *(f"{C_TYPES[x.dtype]}* __restrict {x.name}_data" for x in program.outputs),
            ", ".join([*(f"int64_t {size}" for size in program.sizes), *(f"float {number}" for number in numbers)]),
        ],
        "arguments": [*(f"{tensor.name}_data" for tensor in tensors), *program.sizes, *numbers],
        "flat": is_flat(program),
        "overlap": overlap,
        "row_offsets": [(tensor.name, _offset(tensor, program.strided)) for tensor in tensors if tensor not in summed],
        "summed": [output.name for output in summed],
        "written": [output.name for output in program.outputs if output.kind == "element"],
        "kept": len(kept),
        "passes": found,
        "prefetches": [f"prefetch({x}_row{'[lag]' if overlap else ''} + column, {tuning.prefetch});" for x in read],
    }


def _offset(tensor: Operand | Output, strided: bool) -> str:
    if tensor.kind in ("scalar", "column"):
        return ""
    periodic = isinstance(tensor, Operand) and tensor.periodic
    row = f"row / {tensor.name}_repeat % {tensor.name}_period" if periodic else "row"
    if tensor.kind == "row":
        return f" + {row}"
    return " + outer * width * inner + start" if strided else f" + {row} * width"
