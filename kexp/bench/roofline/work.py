"""Counts what a good kernel for an op executes. Unlike FLOPs, that weighs exp and erf by their instructions."""

import math
from dataclasses import dataclass

from kexp import ops
from kexp.kernels.conv_spec import Conv
from kexp.kernels.family import Unfit
from kexp.kernels.layer_specs import Cumsum, GroupNorm, Pool, Reduce
from kexp.kernels.rowir.nodes import REDUCTIONS, Plan, Program
from kexp.kernels.spec import Attention, Gemm, GemmChain, Rope, RowKernel, RowOp, spec_of
from kexp.records import Shape, Workload

# Vector instructions for one element, after cpp/include/maths.h. Any other step takes one.
INSTRUCTIONS = {
    **dict.fromkeys(("number", "constant", "width"), 0),
    **dict.fromkeys(("add", "sub", "mul", "load"), 0.5),  # they pair up in multiply-adds, or have ports of their own
    **dict.fromkeys(("max", "min", "maximum", "minimum"), 2),  # they propagate NaN
    **{"div": 8, "sqrt": 12, "exp2": 8, "exp": 12, "expm1": 15, "normal_cdf": 17, "log": 22, "tanh": 28},
    **{"log1p": 32, "erf": 32},
}
ROW_INSTRUCTIONS = 500  # the idle slots while a reduction folds its lanes, or while RoPE starts on a short row
SCORE_INSTRUCTIONS = 16  # attention's maximum, exp2 and sum
SILU_INSTRUCTIONS = 22


@dataclass(frozen=True)
class Work:
    bytes_read: int
    bytes_written: int
    gemm_flops: float
    instructions: float  # outside GEMMs, counted for each element as if a vector had one lane
    tensors: int  # inputs and outputs, each of which a call checks or allocates
    launches: int = 1
    reduces: bool = True  # or otherwise does more than map elements in the order of their addresses
    packed_bytes: int = 0  # of a GEMM's operand that is no constant, and so is copied in each call


def work_of(workload: Workload) -> Work:
    counts, size = ops.counts(workload), ops.DTYPES[workload.dtype].itemsize
    moved = ((counts.elements_moved - counts.elements_written) * size, counts.elements_written * size)
    try:
        spec, shape = spec_of(workload)
    except Unfit:
        spec, shape = None, workload.shape
    match spec:
        case RowOp() | RowKernel():
            plan = spec.plan
            tensors, reduces = len(plan.inputs) + len(plan.made), any(stage.program.reduces for stage in plan.stages)
            return Work(*moved, 0, _instructions(plan, shape), tensors, len(plan.stages), reduces)
        case Rope():
            return Work(*moved, 0, counts.flops + ROW_INSTRUCTIONS * math.prod(shape[:-1]), 4)
        case Attention():
            scores = counts.flops / (4 * shape[3])
            return Work(*moved, counts.flops, SCORE_INSTRUCTIONS * scores, 6)  # its strides count as two tensors
        case Conv():
            return Work(*moved, counts.flops, 0, 8)  # its geometry counts as four tensors
        case Pool() | GroupNorm() | Reduce() | Cumsum():
            return Work(*moved, 0, counts.flops, 4)
        case Gemm() | GemmChain():
            layers = (spec.chain if isinstance(spec, Gemm) else spec).layers
            m, n, k = math.prod(shape[:-2]), *shape[-2:]
            launches = max(round(counts.flops / (2 * m * n * k)), 1)
            instructions = SILU_INSTRUCTIONS * m * n * sum(layer.epilogue is not None for layer in layers)
            packed = 0 if layers[0].constant else n * k * size
            return Work(*moved, counts.flops, instructions, 3 * launches, launches, packed_bytes=packed)
    return Work(*moved, counts.flops, 0, len(ops.load(workload.op).parameters) + 1)  # only its own counts are known


def _instructions(plan: Plan, lead: Shape) -> float:
    stages = zip(plan.stages, plan.sizes(lead), strict=True)
    return sum(rows * _row_instructions(stage.program, width) for stage, (rows, width, *_) in stages)


def _row_instructions(program: Program, width: int) -> float:
    reductions = [node for node in program.nodes if node.op in REDUCTIONS]
    steps = [*reductions, *(node for node in program.nodes if node.kind in ("element", "column"))]
    folding = 0 if program.strided else ROW_INSTRUCTIONS * len(reductions)
    return width * sum(INSTRUCTIONS.get(node.op, 1) for node in steps) + folding
