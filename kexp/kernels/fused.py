"""`op=fused`: one of a model's fused kernels as an op. It is a formula, alone or as the epilogue of a linear layer.

As for a user's problem, the reference is the same PyTorch code in float64, and errors are scaled by its sensitivity.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from kexp.kernels.formula import Formula, with_parameters
from kexp.ops import linear, linear_bfloat16, linear_int8
from kexp.ops.cases import ROW_VALUES, row_cases, timed_cases
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Counts, Op, as_tuple, row_peak
from kexp.records import Case, Shape
from kexp.user.problem import ProblemOp
from kexp.user.problem.discontinuities import Discontinuities, leeway
from kexp.user.problem.reference import error_scale, in_float64

MAX_CASE_ELEMENTS = 1 << 22  # in a weight or an output, for the cases that are not at the timed shape
LOWERED = {"bfloat16": linear_bfloat16, "int8": linear_int8}
TRUE_SHARES = {"false_masks": 0, "true_masks": 1}
SOURCE = """import torch
import torch.nn.functional as F


{formula}


def fused({parameters}):
    return formula({arguments})
"""


@functools.lru_cache(maxsize=64)
def define(stored: str, gemm: bool, precision: str = "exact") -> Op:
    """Its tensors have the formula's own dtypes, whatever the workload's."""
    formula = Formula.from_json(stored)
    if precision != "exact":
        return _lowered(define(stored, gemm), formula, LOWERED[precision])
    function, (first, *others) = formula.function, formula.parameters
    parameters = ["x", "weight", "bias", *others] if gemm else [first, *others]
    fixed = 2 if gemm else len(formula.row_shape)  # the axes of a shape that are not its rows

    def fused(*args: Any) -> Any:
        return function(F.linear(*args[:3]), *args[3:]) if gemm else function(*args)

    def inputs(sampler: Sampler, shape: Shape, has_bias: bool, variation: str = "", **_: Any) -> Arguments:
        sized = formula if gemm else dataclasses.replace(formula, width=shape[-1])
        values, sampler.values = sampler.values, "normal" if sampler.values in linear.CHECKPOINTS else sampler.values
        operands = sample_operands(sized, sampler, shape[:-fixed], variation)
        if not gemm:
            return operands
        sampler.values = "normal" if variation == "calm" else values
        return *(varied(x, variation) for x in linear.inputs(sampler, shape, has_bias)), *operands[1:]

    def cases(shape: Shape) -> list[Case]:
        """Positive values keep a root or a logarithm finite. A mask's fill, if huge, hides every error in its row."""
        small = (7, shape[-2], 45) if gemm else (2 if formula.channels else 7, *shape[-fixed:])
        own = [Case(variation, small, options={"variation": variation}) for variation in variations(formula)]
        if gemm:
            return own + _gemm_cases(shape)
        found = _channel_cases(shape) if formula.channels else row_cases(shape, "offset", "minus_inf")
        return own + [case for case in found if formula.takes_any_width or case.shape[-1] == shape[-1]]

    def counts(shape: Shape, has_bias: bool, **_: Any) -> Counts:
        sizes = [math.prod(each) for each in formula.shapes(shape[:-fixed])]
        size, written = max(sizes), max(sizes) * len(formula.results)
        before = linear.counts(shape, has_bias) if gemm else Counts(0, 2 * sizes[0], sizes[0])
        moved = before.elements_moved - before.elements_written + sum(sizes[1:]) + written
        return Counts(before.flops + size * len(formula.operations), moved, written)

    arguments = ", ".join(["F.linear(x, weight, bias)" if gemm else first, *others])
    return ProblemOp(
        formula=f"{'x @ weight.T + bias, then ' if gemm else ''}{', '.join(formula.names)}",
        baseline=with_parameters(fused, parameters),
        inputs=inputs,
        cases=cases,
        counts=counts,
        constants=("weight",) if gemm else (),
        axes="MxNxK" if gemm else "NxCxW" if formula.channels else None,
        shape_of=(lambda *args: linear.OP.shape_of(*args[:3])) if gemm else _rows_shape,
        source=SOURCE.format(formula=formula.text, parameters=", ".join(parameters), arguments=arguments),
        **tolerance_fields(formula, fused),
    )


def operand_variations(*names: str) -> list[tuple[str, str, str]]:
    """Each case's name, values and variation. In the `calm` ones, only the epilogue's operands are extreme."""
    extreme = [(f"operands_{values}", values, "calm") for values in ("nan", "inf", "huge")]
    return extreme + [(name, "normal", name) for name in names]


def variations(formula: Formula) -> list[str]:
    return ["positive", *(TRUE_SHARES if any(dtype == "bool" for _, dtype in formula.operands) else ())]


def tolerance_fields(formula: Formula, fused: Callable[..., Any]) -> dict[str, Any]:
    """The reference, scale and leeway of an op whose function, `fused`, ends in this formula."""
    with Discontinuities() as steps:
        sampler, rows = Sampler(Case("usual", ()), torch.float32), (1 if formula.channels else 5,)
        operands = (sample_operands(formula, sampler, rows, each) for each in ("", *variations(formula)))
        examples = [as_tuple(formula.function(*each)) for each in operands]
    peaks = np.array([[np.median(row_peak(output.float().numpy())) for output in each] for each in examples])
    usual = np.min(peaks, axis=0, where=peaks > 0, initial=peaks.max())
    return {
        "reference": functools.partial(in_float64, fused),
        "scale": functools.partial(error_scale, fused, usual),
        "leeway": functools.partial(leeway, fused) if steps.seen else None,
    }


def source_after(layer: Op, formula: Formula, view: str = "") -> str:
    """A module that applies the formula to the layer's result, or to a `view` of it."""
    others, text = formula.parameters[1:], f"{inspect.getsource(layer.baseline)}\n\n{formula.text}"
    arguments = ", ".join([f"{layer.name}({', '.join(layer.parameters)}){view}", *others])
    return SOURCE.format(formula=text, parameters=", ".join([*layer.parameters, *others]), arguments=arguments)


def _lowered(exact: Op, formula: Formula, layer: ModuleType) -> Op:
    """The same epilogue after a linear layer of lower precision."""
    function, product, given = formula.function, layer.OP.baseline, layer.OP.parameters
    parameters = [*given, *formula.parameters[1:]]

    def fused(*args: Any) -> Any:
        return function(product(*args[: len(given)]), *args[len(given) :])

    source = source_after(layer.OP, formula)
    op = dataclasses.replace(layer.lowered(exact, with_parameters(fused, parameters)), source=source)
    if isinstance(op, ProblemOp) and (at_steps := op.leeway):
        return dataclasses.replace(op, leeway=lambda args, *rest: at_steps(layer.rounded(*args), *rest))
    return op


def sample_operands(formula: Formula, sampler: Sampler, rows: Shape, variation: str) -> Arguments:
    def sample(shape: Shape, role: str, dtype: torch.dtype) -> torch.Tensor:
        if dtype is torch.bool:
            return sampler.uniform(shape) < TRUE_SHARES.get(variation, 0.5)
        return varied(sampler.data(shape) if role == "element" else sampler.weight(shape), variation).to(dtype)

    pairs = zip(formula.shapes(rows), formula.operands, strict=True)
    return tuple(sample(shape, role, getattr(torch, dtype)) for shape, (role, dtype) in pairs)


def varied(x: Any, variation: str) -> Any:
    return x.abs() if variation == "positive" and x is not None else x


def _rows_shape(*args: torch.Tensor) -> Shape:
    return tuple(max(args, key=lambda x: (x.numel(), x.dim())).shape)


def _channel_cases(shape: Shape) -> list[Case]:
    """A negative variance makes its channel NaN, so only the positive case shows every channel."""
    one = (1, *shape[1:])
    return [
        *(Case(f"width_{width}", (2, shape[1], width)) for width in (1, 2 * shape[2] + 1)),
        Case("extremes", one, "+".join(ROW_VALUES)),
        Case("layout_strided", one, layout="strided"),
        *timed_cases(shape),
    ]


def _gemm_cases(shape: Shape) -> list[Case]:
    """The linear op's cases, at the formula's width."""
    n = shape[-2]
    found = [Case(name, (7, n, 45), values, options={"variation": how}) for name, values, how in operand_variations()]
    for case in (*linear.checkpoint_cases(n), *linear.product_cases(shape)):
        *rows, _, k = case.shape
        if case.shape == shape or n * max(math.prod(rows), k) <= MAX_CASE_ELEMENTS:
            found.append(Case(case.name, (*rows, n, k), case.values, case.layout))
    return found
