import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kexp.ops import reduce
from kexp.ops.op import Arguments, Counts
from kexp.records import Shape


def cumsum(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.cumsum(dim)


def scale(arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> list[np.ndarray]:
    """The size of the partial sums so far, in any order of summation."""
    x, dim = arguments
    return [np.maximum(np.fmax.accumulate(np.abs(outputs[0]), dim), 2 * np.sqrt(np.cumsum(x * x, dim)))]


def counts(shape: Shape, dim: int, **_: Any) -> Counts:
    return Counts(reduce.counts(shape, dim).flops, 2 * math.prod(shape), math.prod(shape))


OP = dataclasses.replace(
    reduce.OP,
    formula="the sum of x up to each position along dim",
    baseline=cumsum,
    reference=np.cumsum,
    inputs=reduce.along,
    counts=counts,
    scale=scale,
    is_linear=True,
)
