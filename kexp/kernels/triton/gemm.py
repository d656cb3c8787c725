"""GEMMs in Triton, each with a row program as its epilogue."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from kexp import ops
from kexp.kernels.family import Request
from kexp.kernels.rowir import launcher, trace
from kexp.kernels.rowir.dynamic_shapes import evaluate
from kexp.kernels.rowir.leading import is_elementwise, split
from kexp.kernels.rowir.nodes import Plan, Stage
from kexp.kernels.triton.rows import candidates
from kexp.kernels.triton.rows.statements import Steps
from kexp.kernels.triton.sources import fill, power_of_two
from kexp.records import Candidate, Shape

MULTIPROCESSORS = 132  # of a large card. It only ranks the tiles, and the timing decides among them.
MAX_CANDIDATES = 6


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Largest first. `depth` is the K block for 16-bit operands.
MATRIX_UNITS = (
    *(Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 8, 4), Tile(128, 64, 64, 4, 4), Tile(64, 128, 64, 4, 4)),
    *(Tile(64, 64, 64, 4, 4), Tile(64, 32, 128, 4, 4), Tile(32, 32, 128, 2, 4)),
    *(Tile(16, 64, 128, 4, 4), Tile(16, 32, 256, 2, 4), Tile(16, 16, 256, 2, 4)),
)
# IEEE float32 cannot use tensor cores: every operand goes through registers, so K blocks are small.
PLAIN = (
    *(Tile(128, 64, 16, 8, 3), Tile(64, 64, 16, 4, 3), Tile(32, 64, 16, 4, 3), Tile(32, 32, 32, 4, 3)),
    *(Tile(16, 32, 32, 4, 4), Tile(16, 16, 64, 4, 4)),
)


@dataclass(frozen=True)
class Layer:
    """Becomes the function `name(x, weight, bias, *operands)`: the plan, applied to `x @ weight.T + bias`."""

    name: str
    plan: Plan
    transposed: bool = False  # the weight is given as KxN

    @property
    def stage(self) -> Stage:
        return self.plan.stages[0]

    @cached_property
    def read(self) -> dict[str, str]:
        """Map each loaded operand to the argument that holds it."""
        pairs = zip(self.stage.program.operands, self.stage.tensors, strict=False)
        return {operand.name: tensor for operand, tensor in pairs if tensor != self.plan.lead}

    @cached_property
    def steps(self) -> Steps:
        return Steps(self.stage.program, given=[self.plan.lead])

    @property
    def product(self) -> str:
        return self.plan.lead

    @property
    def tensors(self) -> list[str]:
        return list(self.read.values())

    @property
    def parameters(self) -> list[str]:
        pointers = [f"{name}_ptr" for name in ("x", "weight", "bias", *self.read, "out")]
        return [*pointers, *(self.steps.names[name] for name in self.stage.program.numbers), "rows", "width", "depth"]

    @property
    def lines(self) -> list[str]:
        program = self.stage.program
        return [*self.steps.lines(range(len(program.nodes))), *map(self.steps.store, program.outputs)]

    @property
    def declines(self) -> list[str]:
        return [
            *(condition for condition in self.plan.declines if condition not in ("not shape", "not shape[-1]")),
            *(f"{x.name}.dtype is not torch.{x.dtype} or {x.name}.shape != {x.shape}" for x in self.plan.inputs[1:]),
        ]


def propose_linear(request: Request) -> list[Candidate]:
    return _candidates(request, request.workload.shape, [_plain(request)], "kernel = linear")


def propose_matmul(request: Request) -> list[Candidate]:
    ending = "def kernel(a, b):\n    return linear(a, b, None)"
    return _candidates(request, request.workload.shape, [_plain(request, transposed=True)], ending)


def propose_gated_mlp(request: Request) -> list[Candidate]:
    gated = Layer("gated", _traced(request, lambda up, gate: F.silu(gate) * up, 2))
    ending = (
        "def kernel(x, w_gate, w_up, w_down):\n"
        "    return linear(gated(x, w_up, None, linear(x, w_gate, None)), w_down, None)"
    )
    return _candidates(request, request.workload.shape, [_plain(request), gated], ending)


def propose_fused(request: Request) -> list[Candidate]:
    """For any op that is a linear layer and then a row program. Raises `Untraceable` for others.

    The program becomes the epilogue if it is elementwise, and otherwise a row kernel that follows the GEMM.
    """
    workload = request.workload
    arguments = ops.sample_arguments(workload, ops.timed_case(workload))
    cut = split(ops.load(workload.op).baseline, arguments)
    examples = [cut.product, *(arguments[place] for place in cut.others)]
    plan = trace(cut.rest, examples)
    shape = (math.prod(cut.product.shape[:-1]), cut.product.shape[-1], cut.depth)
    operands = f"arg{cut.x}, arg{cut.weight}, {None if cut.bias is None else f'arg{cut.bias}'}"
    others = "".join(f", arg{place}" for place in cut.others)
    heading = f"def kernel({', '.join(f'arg{place}' for place in range(len(arguments)))}):\n    return "
    if is_elementwise(plan):
        layer = Layer("linear", plan, cut.transposed)
        return _candidates(request, shape, [layer], f"{heading}linear({operands}{others})")
    lead = tuple(examples[plan.parameters.index(plan.lead)].shape)
    sizes = [tuple(evaluate(size, lead) for size in stage.sizes) for stage in plan.stages]
    kernels = candidates.kernels_of(plan, candidates.choices(plan, sizes, cut.product.itemsize)[0][1], "rest")
    rest = launcher(plan, lambda place, stage: kernels[place].launch(place, stage)).replace("def kernel", "def rest", 1)
    ending = f"{rest}\n\n{heading}rest(linear({operands}){others})"
    return _candidates(request, shape, [_plain(request, cut.transposed)], ending, kernels)


def _traced(request: Request, function: Callable[..., Any], operands: int) -> Plan:
    return trace(function, [torch.empty(2, 3, dtype=ops.DTYPES[request.workload.dtype])] * operands)


def _plain(request: Request, transposed: bool = False) -> Layer:
    return Layer("linear", _traced(request, lambda product: product.clone(), 1), transposed)


def _candidates(
    request: Request, shape: Shape, layers: Sequence[Layer], ending: str, kernels: Sequence[candidates.Kernel] = ()
) -> list[Candidate]:
    """Return one candidate per tile that suits the MxNxK `shape`. `ending` is the source that defines the entry."""
    dtype, op = request.workload.dtype, ops.load(request.workload.op)
    tf32 = request.device.tf32 and dtype == "float32"
    steps = [layer.steps for layer in layers] + [kernel.steps for kernel in kernels]
    values = {
        "title": f"{op.name}: {op.formula}",
        "dtype": dtype,
        "tf32": tf32,
        "precise": dtype == "float32",
        "functions": set().union(*(each.functions for each in steps)),
        "layers": layers,
        "kernels": kernels,
        "ending": ending,
    }
    return [
        Candidate(
            "triton",
            f"product_{tile.rows}x{tile.columns}x{tile.depth}_w{tile.warps}_s{tile.stages}",
            fill("product.py.jinja", tile=tile, **values),
            params={"layout": "product", **dataclasses.asdict(tile)},
        )
        for tile in _tiles(shape, dtype, tf32)[: min(request.budget, MAX_CANDIDATES)]
    ]


def _tiles(shape: Shape, dtype: str, tf32: bool) -> list[Tile]:
    m, n, _ = shape
    found: Sequence[Tile] = MATRIX_UNITS
    if dtype == "float32":
        found = [dataclasses.replace(tile, depth=tile.depth // 2) for tile in found] if tf32 else PLAIN

    def cost(tile: Tile) -> int:
        """The elements that the busiest multiprocessor loads per step along K."""
        programs = math.ceil(m / tile.rows) * math.ceil(n / tile.columns)
        return math.ceil(programs / MULTIPROCESSORS) * (tile.rows + tile.columns)

    return sorted((tile for tile in found if tile.rows <= max(power_of_two(m), 16)), key=cost)
