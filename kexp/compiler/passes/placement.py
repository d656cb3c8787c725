"""Finds the spec of a step, and whether a kernel may replace that step."""

import math

import torch

from kexp import ops
from kexp.compiler.ir import Graph, Step
from kexp.compiler.kernels import Kernels, library_spec
from kexp.compiler.passes.patterns import source
from kexp.compiler.shapes import equal, same_shape
from kexp.kernels.conv_spec import Conv
from kexp.kernels.formula import recognise
from kexp.kernels.layer_specs import LayerSpec
from kexp.kernels.rowir.tracer import dtype_name
from kexp.kernels.spec import Attention, Gemm, KernelSpec, LoweredSpec, Rope, RowKernel, RowOp

DTYPES = tuple(ops.DTYPES.values())
MAX_RANK = 4  # of the tensors that the validator sends
MIN_GROUP_FILTERS = 4  # a vector holds the filters of one group, and with fewer it is mostly empty


def as_kernel(step: Step, graph: Graph) -> Step | None:
    """A linear, convolution, attention or RoPE step as a call of its kernel. None if no kernel can replace it."""
    if step.kind not in ("linear", "conv", "rope", "attention") or step.dtype is None or step.dtype not in DTYPES:
        return None
    if any(x.dtype not in (step.dtype, torch.bool) or 0 in x.shape for x in step.inputs):
        return None
    dtype, args, kwargs = dtype_name(step.dtype), step.args, step.kwargs
    spec: LoweredSpec | None = None
    if step.kind == "linear":
        (x, matrix, bias), transposed = args, False
        weight, biases = source(matrix), (source(bias),) if bias else ()
        while weight.kind == "permute":
            weight, transposed = source(weight.args[0]), not transposed
        if all(each.kind == "weight" for each in (weight, *biases)):
            spec = Gemm(dtype, matrix.shape[0], matrix.shape[1], bool(biases))
            args, kwargs = (x, (weight,), biases), {"transposed": transposed}
    elif step.kind == "conv":
        (x, weight, bias), geometry = (arg and source(arg) for arg in args), step.detail
        if x.kind == "pad" and not geometry.is_transposed:
            x, geometry = x.args[0], geometry.padded(*x.detail)
        is_constant = weight.kind in ("weight", "weight_norm") and (bias is None or bias.kind == "weight")
        fills_vectors = geometry.groups == 1 or geometry.filters >= MIN_GROUP_FILTERS * geometry.groups
        if graph.device.type == "cpu" and is_constant and (fills_vectors or geometry.is_depthwise):
            spec, args, kwargs = Conv(dtype, geometry, bool(bias)), (x, weight, bias), {}
    elif step.kind == "rope" and isinstance(step.shape[1], int):
        spec = Rope(dtype, step.shape[1], step.shape[3])
    elif step.kind == "attention" and all(isinstance(dim, int) for x in args[:3] for dim in x.shape[1::2]):
        q, k, _, mask = args
        if mask is None or (not kwargs["is_causal"] and len(mask.shape) > 1 and mask.shape[-1] != 1):
            masked = mask and ("boolean" if mask.dtype is torch.bool else "additive")
            how, cached = "causal" if kwargs["is_causal"] else masked, not same_shape(q.shape[2:3], k.shape[2:3])
            spec = Attention(dtype, q.shape[1], q.shape[3], q.shape[1] // k.shape[1], how, cached)
    return Step("kernel", None, args, kwargs, step.shape, step.dtype, detail=spec, site=step.site) if spec else None


def place_kernels(graph: Graph, kernels: Kernels, keep_libraries: bool) -> Graph:
    for step in graph.steps:
        call, is_kept = as_kernel(step, graph), keep_libraries and step.kind != "rope"
        if call and is_wanted(call, graph, kernels) and (call.detail in kernels.chosen or not is_kept):
            replace_with(step, call)
    return graph.pruned()


def replace_with(step: Step, call: Step) -> None:
    step.become("kernel", None, *call.args, detail=call.detail)
    step.kwargs, step.site = call.kwargs, call.site


def chosen_spec(call: Step, kernels: Kernels) -> KernelSpec:
    """The key of the call's kernel: its own spec, or that of the op that it computes, if only that was searched."""
    spec = call.detail
    if isinstance(spec, RowKernel) and spec not in kernels.chosen and any(type(key) is RowOp for key in kernels.chosen):
        return op if (op := library_spec(spec)) and op in kernels.chosen and _is_an_op(call) else spec
    return spec


def is_wanted(call: Step, graph: Graph, kernels: Kernels) -> bool:
    spec = chosen_spec(call, kernels)
    has_kernel = bool(kernels.chosen[spec]) if spec in kernels.chosen else graph.device.type == kernels.defaults_on
    return has_kernel and (kernels.takes_addresses(spec) or _was_validated(call))


def _was_validated(call: Step) -> bool:
    """Whether the validator sends such calls, which are all that a kernel from elsewhere may get."""
    if isinstance(call.detail, Attention):
        (q, _, v, mask), scale = call.args, call.kwargs["scale"]
        is_usual = equal(q.shape[3], v.shape[3]) and (mask is None or len(mask.shape) in (2, 4))
        return is_usual and (scale is None or (isinstance(scale, int | float) and 0 < abs(scale) < math.inf))
    return isinstance(call.detail, Conv | LayerSpec) or len(call.shape) <= MAX_RANK


def _is_an_op(rows: Step) -> bool:
    """Whether one call of the op returns all of the results, each as a separate tensor, at any size."""
    match = recognise(formula := rows.detail.formula)
    if match is None or None in match.outputs or len(set(match.outputs)) < len(match.outputs):
        return False
    if match.op.options and not isinstance(rows.shape[-1], int):  # the formula may divide by the example's width
        return False
    shapes = [rows.shape if role == "element" else rows.shape[-1:] for role, _ in formula.operands]
    is_plain = all(same_shape(x.shape, shape) for x, shape in zip(rows.args, shapes, strict=True))
    return is_plain and len({x.dtype for x in rows.args}) == 1
