"""Triton kernels for row programs."""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kexp import ops
from kexp.kernels.rowir import launcher
from kexp.kernels.rowir.nodes import Plan, Program, Stage
from kexp.kernels.spec import RowKernel, RowOp
from kexp.kernels.triton.rows.loops import Round, rounds_of
from kexp.kernels.triton.rows.statements import Statements
from kexp.kernels.triton.rows.tiles import Tile, tiles
from kexp.kernels.triton.sources import fill
from kexp.records import Candidate, DeviceSpec, Shape, shape_text

COLUMN_OUTPUTS = False  # a program has too few rows for its own partial sums to pay, so they take a second stage
EARLY_LOADS = 16  # elements per thread, up to which registers allow loading everything before the first reduction


@dataclass(frozen=True)
class Kernel:
    """What the template needs to write one stage."""

    name: str
    program: Program
    tile: Tile
    steps: Statements

    @property
    def parameters(self) -> list[str]:
        pointers = [f"{operand.name}_ptr" for operand in self.program.operands]
        pointers += [f"{output.name}_ptr" for output in self.program.outputs]
        pointers += ["partial_ptr"] * (self.tile.layout == "split")
        return [*pointers, *(self.steps.names[name] for name in self.program.numbers), *self.program.sizes]

    @property
    def fuses(self) -> bool:
        """Whether FMAs are safe: a fused `x * a - max(x * a)` is nonzero at the maximum, so its exp can overflow."""
        return all(self.program.nodes[place].op == "sum" for place in self.steps.reductions)

    def straight(self) -> list[str]:
        """Return the whole program as straight-line code, for a tile that needs no loop over the row."""
        nodes, outputs = self.program.nodes, self.program.outputs
        early = ("element", "row") if self.tile.per_thread > EARLY_LOADS else ("element", "row", "column")
        order = sorted(
            range(len(nodes)), key=lambda place: not (nodes[place].op == "load" and nodes[place].kind in early)
        )
        return [*self.steps.lines(order), *map(self.steps.store, outputs)]

    def rounds(self) -> list[Round]:
        return rounds_of(self.steps)

    def launch(self, place: int, stage: Stage) -> list[str]:
        """Lines of the launcher, whose own names start with `stage` or `partial`."""
        planned, numbers = f"stage{place}({', '.join(stage.sizes)})", "".join(f", {n}" for n in stage.numbers)
        tensors = ", ".join(stage.tensors) + "," * (len(stage.tensors) == 1)
        if self.tile.layout == "split":
            size = f"({stage.sizes[0]}) * {len(self.steps.reductions) * self.tile.splits}"
            return [
                f"partial = {stage.tensors[-1]}.new_empty({size}, dtype=torch.float32)",
                f"for stage in {planned}:",
                f"    stage(({tensors.rstrip(',')}, partial){numbers})",
            ]
        guard = [f"if {stage.sizes[1]} > {self.tile.block}:", "    return NotImplemented"]
        return [*(guard if self.tile.layout == "held" else []), f"{planned}(({tensors}){numbers})"]


class Config(NamedTuple):
    tile: Tile  # of the largest stage
    tiles: tuple[Tile, ...]  # of all stages
    shape: Shape  # that it is tuned for


def configs(spec: RowKernel | RowOp, shape: Shape, device: DeviceSpec) -> list[Config]:
    """Only the largest stage's tile varies. The other stages use one for any width."""
    sizes, itemsize = spec.plan.sizes(shape), ops.DTYPES[spec.dtype].itemsize
    found = [tiles(stage.program, size, itemsize) for stage, size in zip(spec.plan.stages, sizes, strict=True)]
    largest = max(range(len(sizes)), key=lambda place: math.prod(sizes[place][:2]))
    fixed = [next(tile for tile in options if tile.layout != "held") for options in found]
    return [Config(tile, (*fixed[:largest], tile, *fixed[largest + 1 :]), shape) for tile in found[largest]]


def build(spec: RowKernel | RowOp, config: Config) -> Candidate:
    sources = render(spec.plan, config.tiles, spec.name, spec.title, f"{spec.dtype} at {shape_text(config.shape)}")
    return Candidate("triton", config.tile.name, sources, params=dataclasses.asdict(config.tile))


def kernels_of(plan: Plan, chosen: Sequence[Tile], name: str) -> list[Kernel]:
    stem = re.sub(r"\W|^\d", "_", name, flags=re.ASCII)
    return [
        Kernel(f"{stem}_kernel{place if len(chosen) > 1 else ''}", stage.program, tile, Statements(stage.program))
        for place, (stage, tile) in enumerate(zip(plan.stages, chosen, strict=True))
    ]


def render(plan: Plan, chosen: Sequence[Tile], name: str, formula: str, tuned_for: str) -> dict[str, str]:
    kernels = kernels_of(plan, chosen, name)
    return fill(
        "rows.py.jinja",
        [kernel.program for kernel in kernels],
        title=f"{name}: {formula}",
        tuned_for=tuned_for,
        kernels=kernels,
        precise=any(tensor.dtype == "float32" for tensor in plan.made if tensor.name in plan.results),
        launcher=launcher(plan, lambda place, stage: kernels[place].launch(place, stage)),
    )
