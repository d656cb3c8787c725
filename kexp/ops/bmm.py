from collections.abc import Sequence

import numpy as np
import torch

from kexp.ops.cases import timed_cases
from kexp.ops.inputs import LAYOUTS, Sampler
from kexp.ops.linear import VALUES
from kexp.ops.op import Arguments, Counts, Op, row_peak
from kexp.records import Case, Shape, shape_text

ODD_SHAPES = ((2, 1, 1, 1), (3, 2, 3, 5), (1, 7, 129, 65), (9, 13, 49, 33), (3, 67, 97, 31), (2, 3, 70, 1027))


def bmm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.bmm(a, b)


def scale(arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> list[np.ndarray]:
    """As for a linear layer, with each matrix of b as a weight."""
    a, b = arguments
    summed = np.linalg.norm(a, axis=-1, keepdims=True) * row_peak(np.linalg.norm(b, axis=-2, keepdims=True))
    return [row_peak(outputs[0]) + precision * row_peak(summed)]


def inputs(sampler: Sampler, shape: Shape) -> Arguments:
    batch, m, n, k = shape
    return sampler.data((batch, m, k)), sampler.weight((batch, k, n), k**-0.5)


def cases(shape: Shape) -> list[Case]:
    small = (3, 7, 70, 45)
    return [
        *(Case(f"shape_{shape_text(odd)}", odd, "shifted") for odd in ODD_SHAPES),
        *(Case(values, small, values) for values in ("normal", *VALUES)),
        Case("odd_row_scales", (2, 33, 70, 45), "row_scales"),
        *(Case(f"layout_{layout}", small, layout=layout) for layout in LAYOUTS[1:]),
        Case("empty_batch", (0, *small[1:])),
        *timed_cases(shape),
    ]


def counts(shape: Shape) -> Counts:
    batch, m, n, k = shape
    return Counts(2 * batch * m * n * k, batch * (m * k + k * n + m * n), batch * m * n)


OP = Op(
    formula="a[i] @ b[i] for each i",
    baseline=bmm,
    reference=lambda a, b: a @ b,
    inputs=inputs,
    cases=cases,
    counts=counts,
    scale=scale,
    summed=lambda shape: 1,  # the scale already grows with the length of the sum
    axes="BxMxNxK",
    shape_of=lambda a, b: (*a.shape[:2], b.shape[2], a.shape[2]),
)
