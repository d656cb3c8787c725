"""A linear layer that multiplies in bfloat16, and sums in float32."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from kexp.ops import linear
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Op, on_rounded_arguments
from kexp.records import Case, Shape


def linear_bfloat16(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    product = F.linear(x.bfloat16().float(), weight.bfloat16().float())
    return (product if bias is None else product + bias).to(weight.dtype)


def _nearest(values: np.ndarray) -> np.ndarray:
    """Eight significant bits, ties to even. Under 2^-126 the spacing stays 2^-133."""
    spacing = np.exp2(np.maximum(np.frexp(values)[1], -125) - 8.0)
    return np.rint(values / spacing) * spacing


def rounded(x: np.ndarray, weight: np.ndarray, *rest: Any) -> Arguments:
    return _nearest(x), _nearest(weight), *rest


def lowered(exact: Op, baseline: Callable[..., Any]) -> Op:
    """The bfloat16 form of an op whose first arguments are x and weight. x may come already rounded."""

    def inputs(sampler: Sampler, shape: Shape, has_bias: bool, *, is_narrow: bool = False, **options: Any) -> Arguments:
        x, *rest = exact.inputs(sampler, shape, has_bias, **options)
        return x.bfloat16() if is_narrow else x, *rest

    def cases(shape: Shape) -> list[Case]:
        wide = exact.cases(shape)
        return wide + [
            dataclasses.replace(case, name=f"narrow_{case.name}", options=case.options | {"is_narrow": True})
            for case in wide
            if case.name.startswith(("shape_", "denormal", "nan", "odd_row_scales"))
        ]

    op = on_rounded_arguments(exact, rounded, per_lane=2)
    return dataclasses.replace(
        op,
        formula=f"{exact.formula}; x and weight are rounded to bfloat16",
        baseline=baseline,
        inputs=inputs,
        cases=cases,
        counts=lambda shape, is_narrow=False, **options: op.counts(shape, **options),
    )


OP = lowered(linear.OP, linear_bfloat16)
