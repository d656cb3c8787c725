"""`op=fused` for a group norm and its epilogue, whose rows run along the last axis of x."""

import dataclasses
import functools
import math
from typing import Any

from kexp.kernels import fused
from kexp.kernels.formula import Formula, with_parameters
from kexp.ops import group_norm
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Counts, Op
from kexp.records import Case, Shape
from kexp.user.problem import ProblemOp


@functools.lru_cache(maxsize=64)
def define(stored: str, channels_last: bool) -> Op:
    formula, norm = Formula.from_json(stored), group_norm.OP
    function, others, count = formula.function, formula.parameters[1:], len(norm.parameters)

    def baseline(*args: Any) -> Any:
        return function(norm.baseline(*args[:count]), *args[count:])

    baseline.__name__ = "fused"

    def inputs(sampler: Sampler, shape: Shape, variation: str = "", **options: Any) -> Arguments:
        """The operands' values are those of the case, and in the `calm` ones x is ordinary."""
        values, sampler.values = sampler.values, "normal" if variation == "calm" else sampler.values
        arguments = norm.inputs(sampler, shape, **{key: options[key] for key in norm.options})
        (*rows, width), sampler.values = arguments[0].shape, values
        operands = fused.sample_operands(dataclasses.replace(formula, width=width), sampler, tuple(rows), variation)
        return *arguments, *operands[1:]

    def cases(shape: Shape) -> list[Case]:
        """Only in its own layout, since a column is a channel in one and a pixel in the other."""
        ways = fused.operand_variations(*fused.variations(formula))
        own = [Case(name, (2, 18, 35), values, options={"groups": 3, "variation": how}) for name, values, how in ways]
        return [case for case in norm.cases(shape) if case.options.get("channels_last") in (None, channels_last)] + own

    def counts(shape: Shape, **options: Any) -> Counts:
        before, size = norm.counts(shape, **options), math.prod(shape)
        read = size * sum(role == "element" for role, _ in formula.operands[1:])
        return Counts(before.flops + size * len(formula.operations), before.elements_moved + read, size)

    return ProblemOp(
        formula=f"group norm, then {', '.join(formula.names)}",
        baseline=with_parameters(baseline, [*norm.parameters, *others]),
        inputs=inputs,
        cases=cases,
        counts=counts,
        summed=norm.summed,
        axes=norm.axes,
        shape_of=norm.shape_of,
        source=fused.source_after(norm, formula),
        **fused.tolerance_fields(formula, baseline),
    )
