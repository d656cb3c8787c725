"""Schedules a call of each kind of kernel. Each line of arguments follows the kernel's C++ signature."""

import math
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from kexp import ops
from kexp.compiler.codegen.schedule import Address
from kexp.compiler.codegen.values import THREADS, Values, path_name
from kexp.compiler.ir import Step, leaves
from kexp.compiler.layouts import Dims, channels_last_strides, is_dense
from kexp.compiler.shapes import equal, plain
from kexp.kernels.conv_spec import Conv
from kexp.kernels.cpp.conv import SUMS
from kexp.kernels.cpp.rows.render import stage_names
from kexp.kernels.formula import Formula, epilogue_plan
from kexp.kernels.layer_specs import Bmm, Cumsum, GroupNorm, Pool, Reduce
from kexp.kernels.spec import Attention, Gemm, Rope, RowKernel

Params = dict[str, Any]  # of a kernel: its config, which its own launcher passes too
ON_BFLOAT16 = "run_linear_on_bfloat16"  # the function of a bfloat16 GEMM whose x is rounded already


def _operands(values: Values, steps: Sequence[Step], roles: Any, space: Dims, first: int = 0) -> dict[str, Address]:
    """Addresses, by the names of a formula's parameters."""
    return {
        f"{kind}{place}": values.dense(step, space if kind == "element" else None)
        for place, (step, (kind, _)) in enumerate(zip(steps, roles[first:], strict=True), first)
    }


def _epilogue_fields(values: Values, steps: Sequence[Step], formula: Formula | None, space: Dims) -> list[Address]:
    if formula is None or (plan := epilogue_plan(formula)) is None:
        return []
    operands = _operands(values, steps, formula.operands, space, first=1)
    return [operands[name] for name in plan.stages[0].tensors if name in operands]


def gemm(values: Values, step: Step, file: str, params: Params) -> None:
    (x, weights, biases, *others), spec = step.args, step.detail
    fields = _epilogue_fields(values, others, spec.epilogue, step.shape)
    binding = {
        "file": file,
        "function": "run_linear" if x.dtype is ops.DTYPES[spec.dtype] else ON_BFLOAT16,
        "tile": params["tile"],
        "blocking": [params["block_rows"], params["block_depth"], params["split_rows"]],
        "weights": [weight.detail for weight in weights],
        "biases": [bias.detail for bias in biases],
        "transposed": step.kwargs["transposed"],
    }
    if spec.precision != "exact":
        binding |= {"precision": spec.precision, "names": step.kwargs["names"]}
    owners = [weight.detail[:-1] or weight.detail for weight in weights]
    words = "_".join([path_name(owners[0]), *(str(path[-1]) for path in owners[1:3])])
    arguments = (values.dense(x), math.prod(x.shape[:-1]), THREADS, values.allocate(step), *fields)
    values.call(values.schedule.bind(words, "product", binding), *arguments)


def convolve(values: Values, step: Step, file: str, params: Params) -> None:
    """The result is channels-last, unless it is observed to be contiguous or is only reshaped."""
    (x, weight, bias, *others), (batch, filters, *size), geometry = step.args, step.shape, step.detail.geometry
    fields = _epilogue_fields(values, others, step.detail.epilogue, (plain(batch * math.prod(size)), filters))
    is_reshaped = all(user.kind in ("reshape", "contiguous") for user in values.users[step])
    is_first = is_dense(step.shape, step.strides) if step.strides else is_reshaped or not values.keep_layouts
    *weights, norm_axis = weight.args if weight.kind == "weight_norm" else (weight, None)
    binding = {
        "file": file,
        "sums": str(PurePosixPath(file).with_name(SUMS)),
        "filters": filters,
        "weights": [each.detail for each in weights],
        "norm_axis": norm_axis,
        "bias": bias and bias.detail,
        "geometry": [geometry.stride, geometry.before, geometry.dilation, geometry.groups, geometry.is_transposed],
    }
    (address, strides), unused = values.as_it_lies(x), (1,) * (3 - len(size))
    values.call(
        values.schedule.bind(path_name(weights[0].detail[:-1] or weights[0].detail), "conv", binding),
        *(address, batch, *unused, *x.shape[2:], *strides[:2], *unused, *strides[2:]),
        *(values.allocate(step, None if is_first else channels_last_strides(step.shape)), *unused, *size, is_first),
        *(params["block_rows"], params["block_depth"], THREADS, *fields),
    )


def pool(values: Values, step: Step, file: str, params: Params) -> None:
    [x], spec = step.args, step.detail
    before, after = (shape[1:-1] if spec.channels_last else shape[2:] for shape in (x.shape, step.shape))
    outer, inner = (x.shape[0], x.shape[-1]) if spec.channels_last else (x.shape[0] * x.shape[1], 1)
    sizes = (0,) * len(before) if spec.adaptive else spec.size
    axes = zip(before, after, sizes, spec.stride, spec.padding, spec.dilation, strict=True)
    values.call(
        values.function("run_pool", file),
        *(values.dense(x), values.allocate(step), outer, inner),
        *((1, 1, 1, 1, 0, 1) * (3 - len(before)) + tuple(leaves(axes))),
        *(bool(spec.count_include_pad), spec.divisor_override or 0, THREADS),
    )


def normalise(values: Values, step: Step, file: str, params: Params) -> None:
    (x, weight, bias, *others), spec = step.args, step.detail
    tensors = [values.dense(each) if each else 0 for each in (x, weight, bias)]
    fields = _epilogue_fields(values, others, spec.epilogue, step.shape)
    pixels = math.prod(x.shape[1:-1] if spec.channels_last else x.shape[2:])
    values.call(
        values.function("run_group_norm", file),
        *(*tensors, values.allocate(step), x.shape[0], spec.channels, pixels),
        *(spec.groups, spec.eps, spec.channels_last, THREADS, *fields),
    )


def along_axis(values: Values, step: Step, file: str, params: Params) -> None:
    [x], function = step.args, values.function(f"run_{step.detail.kind}", file)
    values.call(function, values.dense(x), values.allocate(step), *x.shape, THREADS)


def multiply(values: Values, step: Step, file: str, params: Params) -> None:
    (a, b), (_, rows, depth) = step.args, step.args[0].shape
    if 1 not in (layout := values.layout(b)).strides[1:]:
        layout = values.copied(values.variable(b), b.shape)
    values.call(
        values.function("run_bmm", file),
        *(values.dense(a), rows * depth, values.address(b, layout), *layout.strides),
        *(values.allocate(step), *step.shape, depth, THREADS),
    )


def rows(values: Values, step: Step, file: str, params: Params) -> None:
    spec, plan = step.detail, step.detail.plan
    [function] = stage_names(spec.name, plan)
    addresses = _operands(values, step.args, spec.formula.operands, step.shape)
    addresses |= {plan.results[output.args[1]]: values.allocate(output) for output in values.users[step]}
    axis = 2 if spec.formula.channels else len(step.shape) - 1
    [(_, _, *periods)] = plan.sizes((1, *spec.formula.row_shape))
    values.call(
        values.schedule.bind(f"run_{function.removesuffix('_rows')}", "kernel", {"file": file, "function": function}),
        *(addresses[tensor] for tensor in plan.stages[0].tensors),
        *(math.prod(step.shape[:axis]), math.prod(step.shape[axis:]), *periods, THREADS, 0, False),
    )


def attend(values: Values, step: Step, file: str, params: Params) -> None:
    (q, k, v, mask), (batch, heads, queries, size) = step.args, step.shape
    tensors = [part for address, strides in map(values.strided, (q, k, v)) for part in (address, *strides[:3])]
    masking = _mask(values, mask, (batch, heads, queries, k.shape[2])) if mask else (0, False, 0, 0, 0)
    strides = (queries * heads * size, size, heads * size, 1)  # token by token, as the next product reads it
    if step.strides and step.strides[-1] == 1:
        strides = step.strides
    scale = q.shape[3] ** -0.5 if step.kwargs["scale"] is None else float(step.kwargs["scale"])
    values.call(
        values.function("run_attention", file),
        *(*tensors, values.allocate(step, strides), *strides[:3], *masking),
        *(batch, heads, heads // k.shape[1], queries, k.shape[2], q.shape[3], size),
        *(bool(step.kwargs["is_causal"]), scale, params["key_block"], THREADS),
    )


def _mask(values: Values, mask: Step, scores: Dims) -> tuple[Any, ...]:
    if not equal(mask.shape[-1], scores[-1]):
        values.schedule.require("{} == {}", mask.shape[-1], scores[-1])
    (address, strides), missing = values.strided(mask), 4 - len(mask.shape)
    steps: list[Any] = [0] * missing
    for dim, stride, full in zip(mask.shape, strides, scores[missing:3], strict=False):
        if dim != 1 and not equal(dim, full):  # only the call shows whether it broadcasts
            stride = values.schedule.once("({} > 1) * {}", dim, values.size(stride), is_size=True)
        steps.append(0 if dim == 1 else stride)
    return address, not (mask.dtype and mask.dtype.is_floating_point), *steps


def rotate(values: Values, step: Step, file: str, params: Params) -> None:
    """All the batch's tokens go to the kernel as one sequence, so that each may have a position of its own."""
    (x, cos, sin), (batch, heads, length, size) = step.args, step.shape
    address, (batch_stride, head_stride, token_stride, _) = values.strided(x)
    token_stride = batch_stride if length == 1 else token_stride
    if batch != 1 and not equal(batch_stride, length * token_stride):
        by_token = values.schedule.once("{}.transpose(1, 2)", values.variable(x))
        address = values.address(x, values.copied(by_token, x.shape))
        head_stride, token_stride = size, heads * size
    tables = [values.broadcast(table, (batch, 1, length, size)) for table in (cos, sin)]
    most = params["threads"]
    threads = values.schedule.once("min({}, {})", most, THREADS, is_size=True) if most else THREADS
    values.call(
        values.schedule.bind("run_rope", "kernel", {"file": file, "function": "rope"}),
        *(address, *tables, values.allocate(step, (length * size, batch * length * size, size, 1))),
        *(1, heads, batch * length, size, 0, head_stride, token_stride, threads, params["stream"]),
    )


KERNEL_CALLS = {
    Gemm: gemm,
    Conv: convolve,
    RowKernel: rows,
    Attention: attend,
    Rope: rotate,
    Pool: pool,
    GroupNorm: normalise,
    Bmm: multiply,
    Reduce: along_axis,
    Cumsum: along_axis,
}
