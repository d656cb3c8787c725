import math
from collections.abc import Sequence

import numpy as np
import torch

from kexp.ops.cases import row_cases
from kexp.ops.op import Arguments, Counts, Op


def sum(x: torch.Tensor) -> torch.Tensor:
    return x.sum(-1)


def by_product(x: torch.Tensor) -> torch.Tensor:
    return x @ x.new_ones(x.shape[-1])


def scale(arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> list[np.ndarray]:
    """The size of the partial sums, which a result that cancels to nothing does not show."""
    return [np.maximum(np.abs(outputs[0]), 2 * np.linalg.norm(arguments[0], axis=-1))]


OP = Op(
    formula="sum(x)",
    baseline=sum,
    reference=lambda x: np.add.reduce(x, axis=-1),
    inputs=lambda sampler, shape: (sampler.data(shape),),
    cases=lambda shape: row_cases(shape, "minus_inf", "constant"),
    counts=lambda shape: Counts(math.prod(shape), math.prod(shape) + math.prod(shape[:-1]), math.prod(shape[:-1])),
    scale=scale,
    is_linear=True,
    rewrites=(by_product,),
)
