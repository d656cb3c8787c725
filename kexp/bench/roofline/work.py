"""Counts what a good kernel for an op executes. Unlike FLOPs, that tells exp and erf from a multiplication."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from kexp import ops
from kexp.kernels.conv_spec import Conv
from kexp.kernels.cpp.rows.passes import loop_count
from kexp.kernels.family import Unfit
from kexp.kernels.formula import epilogue_plan
from kexp.kernels.layer_specs import Bmm, Cumsum, GroupNorm, Pool, Reduce
from kexp.kernels.rowir.nodes import REDUCTIONS, Plan, Program
from kexp.kernels.spec import Attention, Gemm, GemmChain, Rope, RowKernel, RowOp, spec_of
from kexp.ops.geometry import WINOGRAD_SHARE
from kexp.ops.op import Counts
from kexp.records import Shape, Workload

# Vector instructions for one element. These functions are timed on a CPU, and the counts are for other devices.
FUNCTIONS = {"div": 8, "sqrt": 12, "exp2": 8, "exp": 12, "expm1": 15, "normal_cdf": 17, "log": 22, "tanh": 28}
FUNCTIONS |= {"log1p": 32, "erf": 32}
INSTRUCTIONS = {  # any other step of a row program takes one
    **dict.fromkeys(("number", "constant", "width"), 0),
    **dict.fromkeys(("add", "sub", "mul", "load"), 0.5),  # they pair up in multiply-adds, or have ports of their own
    **dict.fromkeys(("max", "min", "maximum", "minimum"), 2),  # they propagate NaN
}
# The cycles for which the templates in cpp/include wait on a chain of results, however many vector units there are:
FOLD = 20  # for a row, while a reduction folds its lanes or RoPE starts on it
PERIOD = 12.5  # for a row, on the two integer divisions that find it in a periodic operand
LINE = 115  # to set up a line of a pooling's channels-first outputs
TRACKING = 0.35  # for an element of an argmax, whose place is chosen only once its peak is known
# The issue slots, idle ones included, that they spend:
SCORE = 8  # on attention's maximum and sum, beside exp2
TRANSPOSE = 42  # for an element, between channels-first and a GEMM's layout
QUERY = 12  # for an element of attention's queries, which are transposed within the cache, and of its result
WINOGRAD = 16  # for an element of the input or the output
NORMALISING = 9  # for an element of a group norm, over all its passes
ROUNDING = 24  # for an element of x or of the result, in a GEMM of lower precision
TAP = 6  # for a pooling window's element
PREFIX = 26  # for an element of a running sum along the last axis, which is in float64
PACKING = 8  # for an element of a GEMM's operand that is no constant, and so is copied into panels in each call
REDUCING = {"argmax": 5, "argmin": 5, "amax": 2, "amin": 2, "logsumexp": 5}

INDIRECT = 1.12  # the time of a convolution's tile, which finds each row through a pointer, over a GEMM's
MIN_WINOGRAD_TILES = 24  # as in winograd.h, which convolves a smaller image directly

# The norm that combines memory and arithmetic time: 1 adds them, and infinity would hide the shorter.
STREAMED = 4
PIPELINED = 1.6  # after a reduction a kernel works on what it has read already, while it fetches the next row
IN_PHASES = 1


@dataclass(frozen=True)
class Work:
    """Instructions and functions are counted for each element, as if a vector had one lane."""

    tensors: int  # that a call checks or allocates; its other arguments count as much as they cost
    instructions: float = 0  # outside GEMMs and functions
    functions: dict[str, float] = field(default_factory=dict)
    gemm_flops: float = 0
    launches: int = 1
    overlap: float = PIPELINED
    packed_bytes: int = 0  # of a GEMM's operand that is no constant, and so is copied in each call
    cycles: float = 0  # spent waiting
    precision: str = "exact"  # of a GEMM's products: that of the dtype, or float32, bfloat16 or int8


def work_of(workload: Workload) -> Work:
    counts, options, size = ops.counts(workload), workload.op.options, ops.DTYPES[workload.dtype].itemsize
    try:
        spec, shape = spec_of(workload)
    except Unfit:
        spec, shape = None, workload.shape
    elements = math.prod(shape)
    match spec:
        case RowOp() | RowKernel():
            return _rows(spec.plan, shape)
        case Rope():
            return Work(4, counts.flops, cycles=FOLD * math.prod(shape[:-1]))
        case Attention():
            batch, heads, queries, width, _ = shape
            scores, transposed = counts.flops / (4 * width), batch * heads * queries * width if queries > 1 else 0
            return Work(7, SCORE * scores + QUERY * transposed, {"exp2": scores}, counts.flops)
        case Conv():
            return _convolution(spec, shape, counts, options)
        case Pool():
            if spec.adaptive:
                return Work(8, TAP * elements)
            lines = 0 if spec.channels_last else elements / shape[-1] / math.prod(spec.stride[:-1])
            return Work(8, TAP * counts.elements_written * math.prod(spec.size), cycles=LINE * lines)
        case GroupNorm():
            epilogue = epilogue_plan(spec.epilogue) if spec.epilogue else None
            instructions, timed = _priced(_steps(epilogue.stages[0].program, elements) if epilogue else Counter())
            return Work(10, NORMALISING * elements + instructions, timed, overlap=IN_PHASES)
        case Reduce():
            functions: dict[str, float] = {"exp": elements} if spec.kind == "logsumexp" else {}
            cycles = TRACKING * elements if spec.kind.startswith("arg") else 0
            overlap = PIPELINED if _is_last(shape, options["dim"]) else IN_PHASES
            return Work(6, elements * REDUCING.get(spec.kind, 1), functions, overlap=overlap, cycles=cycles)
        case Cumsum():
            return Work(5, elements * (PREFIX if _is_last(shape, options["dim"]) else 6))
        case Bmm():
            batch, _, n, k = shape
            return _unpacked_gemm(5, counts, batch * n * k, size)
        case Gemm() | GemmChain():
            return _gemms(spec.chain if isinstance(spec, Gemm) else spec, shape, counts, size)
    return Work(len(ops.load(workload.op).parameters) + 1, gemm_flops=counts.flops)  # only its own counts are known


def _is_last(shape: Shape, dim: int) -> bool:
    return math.prod(shape[dim % len(shape) + 1 :]) == 1


def _rows(plan: Plan, lead: Shape) -> Work:
    steps, idle = Counter[str](), 0.0
    for stage, (rows, width, *_) in zip(plan.stages, plan.sizes(lead), strict=True):
        steps += _steps(stage.program, rows * width)
        if not stage.program.strided:
            idle += rows * FOLD * sum(node.op in REDUCTIONS for node in stage.program.nodes)
        idle += rows * PERIOD * sum(operand.periodic for operand in stage.program.operands)
    instructions, functions = _priced(steps)
    is_streamed = all(loop_count(stage.program) <= 1 and not stage.program.strided for stage in plan.stages)
    return Work(
        len(plan.inputs) + len(plan.made),
        instructions,
        functions,
        launches=len(plan.stages),
        overlap=STREAMED if is_streamed else PIPELINED,
        cycles=idle,
    )


def _steps(program: Program, elements: int) -> Counter[str]:
    each = Counter(node.op for node in program.nodes if node.op in REDUCTIONS or node.kind in ("element", "column"))
    return Counter({op: count * elements for op, count in each.items()})


def _priced(steps: Counter[str]) -> tuple[float, dict[str, float]]:
    """Return the plain instructions, and the calls of each function."""
    instructions = sum(INSTRUCTIONS.get(op, 1) * count for op, count in steps.items() if op not in FUNCTIONS)
    return instructions, {op: count for op, count in steps.items() if op in FUNCTIONS}


def _convolution(spec: Conv, shape: Shape, counts: Counts, options: dict[str, Any]) -> Work:
    flops, each = float(counts.flops), 0 if options["channels_last"] else TRANSPOSE
    if spec.geometry.suits_winograd:  # which `counts` assumes. Its tiles are 2x2 pixels
        *planes, height, width = shape[0], *spec.geometry.output_size(shape[2:])
        tiles, pixels = math.ceil(height / 2) * math.ceil(width / 2), height * width
        if math.prod(planes) * tiles < MIN_WINOGRAD_TILES or 2 * tiles > pixels:
            flops /= WINOGRAD_SHARE
        else:
            flops, each = flops * 4 * tiles / pixels, each + WINOGRAD
    instructions = each * (math.prod(shape) + counts.elements_written)
    return Work(16, instructions, gemm_flops=INDIRECT * flops, precision="float32")


def _unpacked_gemm(tensors: int, counts: Counts, copied: int, size: int) -> Work:
    return Work(tensors, PACKING * copied, gemm_flops=counts.flops, overlap=IN_PHASES, packed_bytes=copied * size)


def _gemms(chain: GemmChain, shape: Shape, counts: Counts, size: int) -> Work:
    m, n, k = math.prod(shape[:-2]), *shape[-2:]
    launches = max(round(counts.flops / (2 * m * n * k)), 1)
    if not chain.layers[0].constant:
        return _unpacked_gemm(4, counts, n * k, size)
    activations = m * n * sum(layer.epilogue is not None for layer in chain.layers)  # each is taken for a SiLU
    functions: dict[str, float] = dict.fromkeys(("exp", "div"), activations) if activations else {}
    rounding = 0 if chain.precision == "exact" else ROUNDING * m * (n + k)
    tensors = launches * (11 if chain.precision == "int8" else 7)  # a packed constant is looked up and checked too
    return Work(tensors, rounding, functions, counts.flops, launches, precision=chain.precision)
