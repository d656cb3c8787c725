"""A linear layer in 8-bit integers. Which integers a row becomes is defined to the bit, by float32 steps."""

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

MAX_DEPTH = 1 << 17  # a longer sum of products of 127 could overflow int32
EXTREMES = {"outliers": 200, "zero_rows": 45, "saturating": 1024}  # kinds of values, each with its K
OUTLIER = 300  # times a channel's usual size, as in BERT's and GPT-2's residual streams


def linear_int8(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, smoothing: torch.Tensor
) -> torch.Tensor:
    def quantised(rows: torch.Tensor) -> torch.Tensor:
        rows = F.pad(rows, (0, -rows.shape[-1] % 64))
        for distance in (1, 2, 4, 8, 16, 32):
            low, high = rows.unflatten(-1, (rows.shape[-1] // (2 * distance), 2, distance)).unbind(-2)
            rows = torch.stack([low + high, low - high], -2).flatten(-3)
        peak, largest = rows.abs().amax(-1, keepdim=True).clamp(min=2.0**-100), rows.new_full((1,), 127)
        return (rows * (largest / peak)).round() * (peak / largest)

    product = F.linear(quantised(x.float() * smoothing), quantised(weight.float() / smoothing)) / 64
    return (product if bias is None else product + bias).to(x.dtype)


def _dequantised(rows: np.ndarray) -> np.ndarray:
    """From float32 rows to the float64 values that their integers stand for."""
    rows = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % 64)])
    index = np.arange(rows.shape[-1])
    for bit in 1 << np.arange(6):
        partner = rows[..., index ^ bit]
        rows = np.where(index & bit, partner - rows, partner + rows)
    peak = np.maximum(np.abs(rows).max(-1, keepdims=True), np.float32(2.0**-100))
    integers = np.rint(rows * (np.float32(127) / peak)).astype(np.float64)
    return np.where(np.isfinite(peak), integers * peak / (127 * 8), np.nan)


def rounded(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, smoothing: np.ndarray, *rest: Any) -> Arguments:
    x, weight, smoothing = (each.astype(np.float32) for each in (x, weight, smoothing))
    return _dequantised(x * smoothing), _dequantised(weight / smoothing), bias, *rest


def lowered(exact: Op, baseline: Callable[..., Any]) -> Op:
    """The int8 form of an op whose first arguments are x, weight and bias. `smoothing` comes after those."""

    def inputs(sampler: Sampler, shape: Shape, has_bias: bool, **options: object) -> Arguments:
        extreme = sampler.values
        sampler.values = "normal" if extreme in EXTREMES else extreme
        x, weight, bias, *operands = exact.inputs(sampler, shape, has_bias, **options)
        smoothing = torch.exp2(sampler.normal(shape[-1:]))
        if extreme == "outliers":
            x[..., ::61] *= OUTLIER
        elif extreme == "zero_rows":
            x[::2], weight[::3] = 0, 0
        elif extreme == "saturating":  # rotated, each row is +-127 throughout: pairs of products overflow int16
            for rows in (x, weight):
                rows.copy_(rows[..., :1].sign() * (torch.arange(shape[-1]) % 64 == 0))
            smoothing.fill_(1)
        return x, weight, bias, smoothing, *operands

    def cases(shape: Shape) -> list[Case]:
        return [Case(values, (7, shape[-2], k), values) for values, k in EXTREMES.items()] + exact.cases(shape)

    return dataclasses.replace(
        on_rounded_arguments(exact, rounded, per_lane=4),
        formula=f"{exact.formula}; x * smoothing and weight / smoothing are rotated and rounded to int8",
        baseline=baseline,
        inputs=inputs,
        cases=cases,
        constants=("weight", "smoothing"),
        shape_of=lambda x, weight, bias, smoothing, *operands: exact.shape_of(x, weight, bias, *operands),
    )


OP = lowered(linear.OP, linear_int8)
