import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from kexp.ops.cases import timed_cases
from kexp.ops.inputs import LAYOUTS, Sampler
from kexp.ops.op import Arguments, Counts, Op, row_peak
from kexp.records import Case, Shape, shape_text

# MxNxK, each just past a vector width, a register tile or a cache block, and one sum far longer than any block.
ODD_SHAPES = (
    *((1, 1, 1), (2, 3, 5), (3, 17, 2), (1, 65, 33), (5, 33, 17), (7, 129, 65), (13, 49, 257), (67, 97, 31)),
    *((2, 200, 1027), (263, 70, 19), (9, 5, 16411)),
)
# Weights from a 16-bit checkpoint, which a kernel may pack in 16 bits: the type, and where such values end.
CHECKPOINTS = {
    "bfloat16_weight": (torch.bfloat16, None),
    "float16_weight": (torch.float16, None),
    "nearly_bfloat16_weight": (torch.bfloat16, -1),
}
VALUES = ("shifted", "small", "large", "huge", "denormal", "zeros", "nan", "inf")


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return F.linear(x, weight, bias)


def reference(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    return x @ weight.T + (0 if bias is None else bias)


def product_scale(x: np.ndarray, weight: np.ndarray, out: np.ndarray, precision: float) -> list[np.ndarray]:
    """Terms cancel in a dot product, and the two vectors' lengths bound the sum of their magnitudes."""
    summed = np.linalg.norm(x, axis=-1, keepdims=True) * row_peak(np.linalg.norm(weight, axis=-1))
    return [row_peak(out) + precision * row_peak(summed)]


def scale(arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> list[np.ndarray]:
    return product_scale(arguments[0], arguments[1], outputs[0], precision)


def inputs(sampler: Sampler, shape: Shape, has_bias: bool) -> Arguments:
    (*rows, n, k), checkpoint = shape, CHECKPOINTS.get(sampler.values)
    sampler.values = "normal" if checkpoint else sampler.values
    x, weight = sampler.data((*rows, k)), sampler.weight((n, k), k**-0.5)
    if checkpoint:
        dtype, end = checkpoint
        weight.view(-1)[:end] = weight.view(-1)[:end].to(dtype)
    return x, weight, sampler.weight((n,)) if has_bias else None


def product_cases(shape: Shape, values: Sequence[str] = VALUES) -> list[Case]:
    """Values and layouts are tried on a small weight, since drawing the timed one costs more than the call."""
    n, k = shape[-2:]
    small = (70, 45)
    return [
        *(Case(f"shape_{shape_text(odd)}", odd, "shifted") for odd in ODD_SHAPES),
        *(Case(kind, (7, *small), kind) for kind in values),
        Case("odd_row_scales", (67, *small), "row_scales"),
        *(Case(f"layout_{layout}", (2, 5, *small), layout=layout) for layout in LAYOUTS[1:]),
        Case("one_axis", small),
        Case("four_axes", (2, 3, 2, *small)),
        Case("empty_batch", (3, 0, *small)),
        Case("other_rows", (3, 5, n, k)),
        *timed_cases(shape),
    ]


def checkpoint_cases(n: int) -> list[Case]:
    return [Case(f"{values}_{m}_rows", (m, n, 45), values) for values in CHECKPOINTS for m in (3, 13)]


def cases(shape: Shape) -> list[Case]:
    return [
        Case("with_bias", (7, 70, 45), options={"has_bias": True}),
        Case("no_bias", (7, 70, 45), options={"has_bias": False}),
        Case("denormal_no_bias", (19, 70, 45), "denormal", options={"has_bias": False}),
        *checkpoint_cases(70),
        *product_cases(shape),
    ]


def counts(shape: Shape, has_bias: bool) -> Counts:
    m, n, k = shape
    return Counts(2 * m * n * k, m * k + n * k + m * n + has_bias * n, m * n)


OP = Op(
    formula="x @ weight.T + bias",
    baseline=linear,
    reference=reference,
    inputs=inputs,
    cases=cases,
    counts=counts,
    scale=scale,
    constants=("weight",),
    summed=lambda shape: 1,  # the scale already grows with the length of the sum
    axes="MxNxK",
    shape_of=lambda x, weight, bias: (math.prod(x.shape[:-1]), *weight.shape),
)
