import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from kexp.errors import KexpError
from kexp.ops import images, logsumexp
from kexp.ops.cases import ROW_VALUES, timed_cases
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Counts, Op
from kexp.records import Case, Shape, shape_text

Kind = Literal["sum", "mean", "amax", "amin", "logsumexp", "argmax", "argmin"]
REFERENCES: dict[str, Any] = {"sum": np.sum, "mean": np.mean, "amax": np.max, "amin": np.min}
REFERENCES |= {"logsumexp": logsumexp.reference, "argmax": np.argmax, "argmin": np.argmin}
VALUES = (*ROW_VALUES, "minus_inf", "masked", "constant", "far_below_zero")
# Each is reduced along axis 1: the last axis, or one with rows that are narrow, or wider than a tile.
ODD_SHAPES = (
    *((3, 1), (5, 7), (7, 16), (9, 33), (67, 131), (2, 8195), (1, 33001)),
    *((2, 1, 5), (3, 9, 3), (2, 17, 35), (1, 2, 3, 1031), (1, 531, 19), (3, 67, 33)),
)


def reduce(x: torch.Tensor, dim: int, kind: str) -> torch.Tensor:
    return getattr(torch, kind)(x, dim)


def scale(arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> Sequence[np.ndarray]:
    """For a sum, the size of the partial sums. An extreme value and its position are exact."""
    x, dim, kind = arguments
    if kind in ("sum", "mean"):
        partial = 2 * np.linalg.norm(x, axis=dim) / (x.shape[dim] if kind == "mean" else 1)
        return [np.maximum(np.abs(outputs[0]), partial)]
    return logsumexp.scale((np.moveaxis(x, dim, -1),), outputs, precision) if kind == "logsumexp" else [np.zeros(())]


def along(sampler: Sampler, shape: Shape, dim: int, *, ties: bool = False) -> Arguments:
    """x, in which the sampler's rows run along `dim`. With `ties` it has few distinct values, and in places NaN."""
    dim = dim if -len(shape) <= dim < len(shape) else -1  # `counts` refuses that, but for an example of fewer axes
    others = [size for axis, size in enumerate(shape) if axis != dim % len(shape)]
    x = sampler.data((*others, shape[dim]))
    if ties:
        x = x.round().clamp(-1, 1)
        rows = x.view(-1, shape[dim])[1::3]
        rows.masked_fill_(sampler.uniform(tuple(rows.shape)) < 0.1, math.nan)
    return x.movedim(-1, dim).contiguous(), dim


def inputs(sampler: Sampler, shape: Shape, dim: int, kind: Kind, *, ties: bool = False) -> Arguments:
    return *along(sampler, shape, dim, ties=ties), kind


def cases(shape: Shape) -> list[Case]:
    second, mixed = {"dim": 1}, "+".join(VALUES)
    return [
        *(Case(f"shape_{shape_text(odd)}", odd, "shifted", options=second) for odd in ODD_SHAPES),
        *(Case(values, (7, 37), values, options=second) for values in ("normal", "denormal")),
        *(Case(f"extremes_{shape_text(x)}", x, mixed, options=second) for x in ((70, 5), (70, 150), (3, 37, 23))),
        *(Case(f"ties_{shape_text(x)}", x, options=second | {"ties": True}) for x in ((9, 300), (1, 300, 19))),
        Case("long_masked", (3, 11003), "masked", options=second),
        Case("odd_row_scales", (7, 67, 19), "row_scales", options=second),
        Case("first_axis", (19, 3, 5), options={"dim": 0}),
        Case("one_axis", (37,), options={"dim": -1}),
        *(Case(f"layout_{layout}", (2, 5, 19), layout=layout, options=second) for layout in images.LAYOUTS),
        Case("empty_batch", (0, 5, 3), options=second),
        *timed_cases(shape),
        Case("timed_extremes", shape, mixed),
    ]


def counts(shape: Shape, dim: int, **_: Any) -> Counts:
    if not -len(shape) <= dim < len(shape):
        raise KexpError(f"op.dim is {dim}, and the shape {shape_text(shape)} has no such axis.")
    size = math.prod(shape)
    return Counts(size, size + size // shape[dim], size // shape[dim])


OP = Op(
    formula="the sum, mean, maximum, minimum, logsumexp, argmax or argmin of x along dim",
    baseline=reduce,
    reference=lambda x, dim, kind: REFERENCES[kind](x, dim),
    inputs=inputs,
    cases=cases,
    counts=counts,
    scale=scale,
    summed=lambda shape: max(shape[1:] or shape),
    axes=images.AXES,
)
