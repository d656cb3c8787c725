import math
from collections.abc import Sequence

import numpy as np
import torch

from kexp.ops.cases import softmax_cases
from kexp.ops.op import Arguments, Counts, Op


def logsumexp(x: torch.Tensor) -> torch.Tensor:
    return x.logsumexp(-1)


def reference(x: np.ndarray, axis: int = -1) -> np.ndarray:
    peak = np.nan_to_num(x.max(axis, keepdims=True), posinf=0, neginf=0)
    return np.log(np.exp(x - peak).sum(axis)) + peak.squeeze(axis)


def scale(arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> list[np.ndarray]:
    """The maximum may cancel against the logarithm, whose absolute error is the relative one of its sum."""
    return [np.maximum(np.abs(outputs[0]), precision * (1 + np.abs(arguments[0].max(-1))))]


OP = Op(
    formula="log(sum(exp(x)))",
    baseline=logsumexp,
    reference=reference,
    inputs=lambda sampler, shape: (sampler.data(shape),),
    cases=softmax_cases,
    counts=lambda shape: Counts(
        4 * math.prod(shape),
        math.prod(shape) + math.prod(shape[:-1]),
        math.prod(shape[:-1]),
        eager_elements_moved=6 * math.prod(shape),
    ),
    scale=scale,
)
