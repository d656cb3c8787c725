"""Candidates for the ops that are made of GEMMs."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from kexp import ops
from kexp.kernels.cpp.gemm.epilogue import trace_epilogue
from kexp.kernels.cpp.gemm.layers import Layer, layer_sources
from kexp.kernels.cpp.gemm.tuning import tunings
from kexp.kernels.cpp.rows import search_space
from kexp.kernels.cpp.rows.render import render
from kexp.kernels.family import Request
from kexp.kernels.rowir import Untraceable, trace
from kexp.kernels.rowir.dynamic_shapes import evaluate
from kexp.kernels.rowir.leading import split
from kexp.records import Candidate, Shape

MATMUL = """\
def kernel(a, b):
    return linear(a, b, None)
"""
GATED_MLP = """\
def kernel(x, w_gate, w_up, w_down):
    # A layer that is handed NotImplemented passes it on.
    return linear(gated(x, w_up, None, linear(x, w_gate, None)), w_down, None)
"""
THEN_ROWS = """\
from kexp.runtime.kernel import import_entry

rest = import_entry(Path(__file__).parent / "rest", "kernel.py:kernel")


"""


def propose_linear(request: Request) -> list[Candidate]:
    return _candidates(request, request.workload.shape, [Layer("linear")], "kernel = linear\n")


def propose_matmul(request: Request) -> list[Candidate]:
    return _candidates(request, request.workload.shape, [Layer("linear", transposed=True, constant=False)], MATMUL)


def propose_gated_mlp(request: Request) -> list[Candidate]:
    example = torch.empty(2, 3, dtype=ops.DTYPES[request.workload.dtype])
    gated = trace_epilogue(lambda up, gate: F.silu(gate) * up, [example, example])
    return _candidates(request, request.workload.shape, [Layer("linear"), Layer("gated", gated)], GATED_MLP)


def propose_fused(request: Request) -> list[Candidate]:
    """For any op that is a linear layer and then a row program. Raises `Untraceable` for others.

    The program becomes the epilogue if it is elementwise, and otherwise a row kernel that follows the GEMM.
    """
    op = ops.load(request.workload.op)
    arguments = ops.sample_arguments(request.workload, ops.timed_case(request.workload))
    cut = split(op.baseline, arguments)
    examples = [cut.product, *(arguments[place] for place in cut.others)]
    constant = any(place == cut.weight and name in op.constants for place, name in enumerate(op.parameters))
    shape = (math.prod(cut.product.shape[:-1]), cut.product.shape[-1], cut.depth)
    operands = f"arg{cut.x}, arg{cut.weight}, {None if cut.bias is None else f'arg{cut.bias}'}"
    others = "".join(f", arg{place}" for place in cut.others)
    heading = f"def kernel({', '.join(f'arg{place}' for place in range(len(arguments)))}):\n"
    try:
        layer = Layer("linear", trace_epilogue(cut.rest, examples), cut.transposed, constant)
        return _candidates(request, shape, [layer], f"{heading}    return linear({operands}{others})\n")
    except Untraceable:
        plan = trace(cut.rest, examples)
    lead = tuple(examples[plan.parameters.index(plan.lead)].shape)
    sizes = [tuple(evaluate(size, lead) for size in stage.sizes) for stage in plan.stages]
    tuning = search_space.ranked(search_space.space(plan, sizes, request.device.threads))[0]
    rest = {f"rest/{name}": text for name, text in render("rest", "what follows the product", plan, tuning).items()}
    kernel = f"{THEN_ROWS}{heading}    return rest(linear({operands}){others})\n"
    return _candidates(request, shape, [Layer("linear", transposed=cut.transposed, constant=constant)], kernel, rest)


def _candidates(
    request: Request, shape: Shape, layers: Sequence[Layer], kernel: str, more: dict[str, str] | None = None
) -> list[Candidate]:
    """Return one candidate per tuning of the MxNxK `shape`. `kernel` is source that builds the entry from layers."""
    workload, found = request.workload, []
    op = ops.load(workload.op)
    for tuning in tunings(shape, request.device.threads, layers[0].constant)[: request.budget]:
        sources = layer_sources(workload.dtype, layers, tuning, f"{op.name}: {op.formula}")
        sources["kernel.py"] += f"\n\n{kernel}"
        params = vars(tuning) | {"tile": tuning.tile.name}
        found.append(Candidate("cpp", tuning.name, sources | (more or {}), params=params))
    return found
