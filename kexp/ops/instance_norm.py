import dataclasses
import math
from typing import Any

import torch
import torch.nn.functional as F

from kexp.errors import KexpError
from kexp.ops import group_norm, images
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Counts
from kexp.records import Case, Shape


def instance_norm(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float, channels_last: bool
) -> torch.Tensor:
    out = F.instance_norm(x.movedim(-1, 1) if channels_last else x, weight=weight, bias=bias, eps=eps)
    return out.movedim(1, -1) if channels_last else out


def with_groups(*arguments: Any) -> Arguments:
    """It is a group norm with a group for each channel."""
    return *arguments, arguments[0].shape[-1 if arguments[-1] else 1]


def inputs(sampler: Sampler, shape: Shape, eps: float, affine: bool, channels_last: bool) -> Arguments:
    return group_norm.inputs(sampler, shape, eps, affine, channels_last, shape[1])[:-1]


def cases(shape: Shape) -> list[Case]:
    """torch refuses an empty batch with weights."""
    return [
        dataclasses.replace(case, options={key: value for key, value in case.options.items() if key != "groups"})
        for case in group_norm.cases(shape)
        if len(case.shape) > 2 and case.shape[0]
    ]


def counts(shape: Shape, affine: bool, **_: Any) -> Counts:
    images.require_rank(shape, 3, 5)
    if math.prod(shape[2:]) == 1:
        raise KexpError("An instance norm needs more than one pixel in each channel.")
    return group_norm.counts(shape, affine, shape[1])


OP = dataclasses.replace(
    group_norm.OP,
    formula="(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, over each channel of a sample",
    baseline=instance_norm,
    reference=lambda *arguments: group_norm.reference(*with_groups(*arguments)),
    inputs=inputs,
    cases=cases,
    counts=counts,
    scale=lambda arguments, *rest: group_norm.scale(with_groups(*arguments), *rest),
)
