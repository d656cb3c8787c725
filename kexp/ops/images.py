"""What the ops on N x C x pixels tensors share. With `channels_last`, x and the result are N x pixels x C instead."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kexp.errors import KexpError
from kexp.ops.cases import timed_cases
from kexp.ops.inputs import Sampler
from kexp.records import Case, Shape, shape_text

AXES = "NxCx..."
LAYOUTS = ("unaligned", "strided", "transposed", "broadcast")


def require_rank(shape: Shape, least: int, most: int) -> None:
    if not least <= len(shape) <= most:
        raise KexpError(f"The shape is {AXES}, with {least} to {most} sizes, and {shape_text(shape)} has {len(shape)}.")


def sample(sampler: Sampler, shape: Shape, parts: int, channels_last: bool) -> torch.Tensor:
    """Each of a sample's `parts` is a row to the sampler, so that one of them is extreme and the next is not."""
    x = sampler.data((shape[0], parts, int(np.prod(shape[1:])) // parts)).view(shape)
    return x.movedim(1, -1).contiguous() if channels_last else x


def shape_of(x: torch.Tensor, channels_last: bool) -> Shape:
    return tuple((x.movedim(-1, 1) if channels_last else x).shape)


def channels_first(x: np.ndarray, channels_last: bool) -> np.ndarray:
    return np.moveaxis(x, -1, 1) if channels_last else x


def as_given(x: np.ndarray, channels_last: bool) -> np.ndarray:
    return np.moveaxis(x, 1, -1) if channels_last else x


def in_both_layouts(name: str, shape: Shape, values: str = "normal", **options: Any) -> list[Case]:
    return [
        Case(f"{name}_channels_{side}", shape, values, options=options | {"channels_last": side == "last"})
        for side in ("first", "last")
    ]


def image_cases(shape: Shape, values: Sequence[str], **options: Any) -> list[Case]:
    """`options` suit a small image of 18 channels."""
    small, mixed = (2, 18, 5, 7), "+".join(values)
    return [
        *(Case(kind, small, kind, options=options) for kind in ("normal", "row_scales")),
        *in_both_layouts("extremes", (len(values), *small[1:]), mixed, **options),
        *(Case(f"layout_{layout}", small, layout=layout, options=options) for layout in LAYOUTS),
        Case("layout_moved", (2, 18, 35), layout="transposed", options=options | {"channels_last": False}),
        Case("layout_moved_back", (2, 18, 35), layout="transposed", options=options | {"channels_last": True}),
        Case("empty_batch", (0, *small[1:]), options=options),
        *timed_cases(shape),
        Case("timed_extremes", shape, mixed),
    ]
