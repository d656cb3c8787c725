import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kexp.errors import KexpError
from kexp.ops import images
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Counts, Op, row_peak
from kexp.records import Case, Shape

VALUES = ("offset", "nan", "far_from_zero", "inf", "huge", "tiny", "constant", "denormal", "zeros", "very_negative")


def group_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    channels_last: bool,
    groups: int,
) -> torch.Tensor:
    out = torch.group_norm(x.movedim(-1, 1) if channels_last else x, groups, weight, bias, eps)
    return out.movedim(1, -1) if channels_last else out


def _grouped(x: np.ndarray, channels_last: bool, groups: int) -> np.ndarray:
    return images.channels_first(x, channels_last).reshape(len(x), groups, math.prod(x.shape[1:]) // groups)


def reference(x: np.ndarray, weight: Any, bias: Any, eps: float, channels_last: bool, groups: int) -> np.ndarray:
    rows, shape = _grouped(x, channels_last, groups), images.channels_first(x, channels_last).shape
    normal = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + eps)
    out = np.moveaxis(normal.reshape(shape), 1, -1) * (1 if weight is None else weight) + (0 if bias is None else bias)
    return out if channels_last else np.moveaxis(out, -1, 1)


def scale(arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> list[np.ndarray]:
    """As for a layer norm, with each group as a row."""
    x, weight, bias, eps, channels_last, groups = arguments
    rows, shape = _grouped(x, channels_last, groups), images.channels_first(x, channels_last).shape
    cancelled = np.abs(rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + eps)
    peaks = np.maximum(row_peak(_grouped(outputs[0], channels_last, groups)), 0 if bias is None else row_peak(bias))
    peaks += precision * row_peak(cancelled * (1 if weight is None else row_peak(weight)))
    by_channel = peaks.repeat(shape[1] // groups, axis=1).reshape(*shape[:2], *[1] * (x.ndim - 2))
    return [images.as_given(by_channel, channels_last)]


def inputs(sampler: Sampler, shape: Shape, eps: float, affine: bool, channels_last: bool, groups: int) -> Arguments:
    x = images.sample(sampler, shape, math.gcd(groups, shape[1]), channels_last)
    return x, *(sampler.weight(shape[1:2]) if affine else None for _ in range(2)), eps, channels_last, groups


# Shapes and their groups. The last three are large enough for threads to share a sample or a group.
ODD_SHAPES = {
    "one_group": ((3, 3, 17), 1),
    "no_pixels": ((5, 70), 2),
    "short_channels": ((3, 66, 2), 33),
    "three_axes": ((2, 34, 3, 2, 5), 17),
    "one_sample": ((1, 20, 41, 43), 5),
    "long_groups": ((3, 3, 11003), 1),
    "long_and_no_pixels": ((1, 33001), 1),
}


def cases(shape: Shape) -> list[Case]:
    return [
        *(
            case
            for name, (odd, groups) in ODD_SHAPES.items()
            for case in images.in_both_layouts(name, odd, "shifted", groups=groups)
        ),
        *images.in_both_layouts("no_weights", (2, 6, 19), affine=False, groups=2),
        *images.in_both_layouts("weights", (2, 6, 19), affine=True, groups=2),
        Case("eps_large", (2, 6, 19), options={"eps": 0.1, "groups": 3}),
        Case("eps_small", (2, 6, 19), "tiny", options={"eps": 1e-12, "groups": 3}),
        *images.image_cases(shape, VALUES, groups=3),
    ]


def counts(shape: Shape, affine: bool, groups: int, **_: Any) -> Counts:
    images.require_rank(shape, 2, 5)
    if groups < 1 or shape[1] % groups:
        raise KexpError(f"op.groups is {groups}, which does not divide the {shape[1]} channels of the shape NxCx...")
    size = math.prod(shape)
    return Counts(6 * size, 2 * size + 2 * affine * shape[1], size)


OP = Op(
    formula="(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, over each group of a sample's channels",
    baseline=group_norm,
    reference=reference,
    inputs=inputs,
    cases=cases,
    counts=counts,
    scale=scale,
    summed=lambda shape: math.prod(shape[2:]) if len(shape) > 2 else shape[1],
    axes=images.AXES,
    shape_of=lambda x, weight, bias, eps, channels_last, *rest: images.shape_of(x, channels_last),
)
