"""`op=fused` for a convolution and its epilogue. The result and the epilogue's operands have their channels last."""

import dataclasses
import functools
from typing import Any

from kexp import ops
from kexp.kernels import fused
from kexp.kernels.formula import Formula, with_parameters
from kexp.ops.geometry import Geometry
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Counts, Op
from kexp.records import Case, OpSpec, Shape
from kexp.user.problem import ProblemOp


@functools.lru_cache(maxsize=64)
def define(stored: str, name: str) -> Op:
    formula, layer = Formula.from_json(stored), ops.load(OpSpec(name))
    function, others, count = formula.function, formula.parameters[1:], len(layer.parameters)

    def baseline(*args: Any) -> Any:
        product = layer.baseline(*args[:count])
        return function(product if args[count - 1] else product.movedim(1, -1), *args[count:])

    baseline.__name__ = "fused"

    def own(options: dict[str, Any]) -> dict[str, Any]:
        return {key: options[key] for key in layer.options}

    def inputs(sampler: Sampler, shape: Shape, variation: str = "", **options: Any) -> Arguments:
        """A negative variance makes its channel NaN, so vectors are positive unless a variation says otherwise."""
        geometry = Geometry.of(shape, **options)
        sized, pixels = dataclasses.replace(formula, width=geometry.filters), geometry.output_size(shape[2:])
        operands = fused.sample_operands(sized, sampler, (shape[0], *pixels), variation)[1:]
        operands = tuple(x.abs() if x.dim() == 1 and x.is_floating_point() and not variation else x for x in operands)
        sampler.values = "normal" if variation == "calm" else sampler.values
        arguments = layer.inputs(sampler, shape, **own(options))
        return *(fused.varied(x, variation) for x in arguments[:3]), *arguments[3:], *operands

    def cases(shape: Shape) -> list[Case]:
        ways = fused.operand_variations("signed", *fused.variations(formula))
        listed = layer.cases(shape)
        return listed + [
            Case(f"{name}_{like.name}", like.shape, values, options=like.options | {"variation": variation})
            for like in listed
            if like.name.endswith("normal_last")
            for name, values, variation in ways
        ]

    def counts(shape: Shape, **options: Any) -> Counts:
        before = layer.counts(shape, **own(options))
        read = before.elements_written * sum(role == "element" for role, _ in formula.operands[1:])
        flops = before.flops + before.elements_written * len(formula.operations)
        return Counts(flops, before.elements_moved + read, before.elements_written)

    return ProblemOp(
        formula=f"{name}, then {', '.join(formula.names)}",
        baseline=with_parameters(baseline, [*layer.parameters, *others]),
        inputs=inputs,
        cases=cases,
        counts=counts,
        summed=layer.summed,
        constants=layer.constants,
        axes=layer.axes,
        shape_of=lambda *args: layer.shape_of(*args[:count]),
        source=fused.source_after(layer, formula, ".movedim(-1 if channels_last else 1, -1)"),
        **fused.tolerance_fields(formula, baseline),
    )
