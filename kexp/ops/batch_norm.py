import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from kexp.ops import images
from kexp.ops.cases import ROW_VALUES
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Counts, Op
from kexp.records import Case, Shape


def batch_norm(
    x: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    eps: float,
    channels_last: bool,
) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1]) if channels_last else x
    return F.batch_norm(rows, mean, variance, weight, bias, eps=eps).view(x.shape)


def reference(x: np.ndarray, *rest: Any) -> np.ndarray:
    *vectors, eps, channels_last = rest
    mean, variance, weight, bias = (v if channels_last else v.reshape(-1, *[1] * (x.ndim - 2)) for v in vectors)
    return (x - mean) / np.sqrt(variance + eps) * weight + bias


def scale(arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> list[np.ndarray]:
    """The sum of the terms' magnitudes, since x, the mean and the bias may cancel."""
    x, mean, variance, weight, bias, *options = arguments
    return [reference(np.abs(x), -np.abs(mean), variance, np.abs(weight), np.abs(bias), *options)]


def inputs(sampler: Sampler, shape: Shape, eps: float, channels_last: bool) -> Arguments:
    mean, root, weight, bias = (sampler.weight(shape[1:2]) for _ in range(4))
    return images.sample(sampler, shape, shape[1], channels_last), mean, root.square(), weight, bias, eps, channels_last


def cases(shape: Shape) -> list[Case]:
    """Some keep the timed sizes but for the batch, since a generated kernel may be specialised on them."""
    return [
        *images.in_both_layouts("no_pixels", (5, 37)),
        Case("eps_large", (1, *shape[1:]), options={"eps": 0.1}),
        Case("other_batch", (3, *shape[1:]), layout="strided"),
        *images.image_cases(shape, ROW_VALUES),
    ]


def counts(shape: Shape, **_: Any) -> Counts:
    images.require_rank(shape, 2, 5)
    size = math.prod(shape)
    return Counts(2 * size, 2 * size + 4 * shape[1], size)


OP = Op(
    formula="(x - mean) / sqrt(variance + eps) * weight + bias, with running statistics for each channel",
    baseline=batch_norm,
    reference=reference,
    inputs=inputs,
    cases=cases,
    counts=counts,
    scale=scale,
    summed=lambda shape: 1,
    axes=images.AXES,
    shape_of=lambda x, *rest: images.shape_of(x, rest[-1]),
    frozen=("mean", "variance"),
)
