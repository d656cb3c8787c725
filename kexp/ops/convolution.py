"""What `conv` and `conv_transpose` share. With `channels_last`, x and the result are N x pixels x C."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from kexp.ops import images
from kexp.ops.cases import timed_cases
from kexp.ops.geometry import WINOGRAD_SHARE, Geometry
from kexp.ops.inputs import Sampler
from kexp.ops.linear import VALUES
from kexp.ops.op import Arguments, Counts, Op, row_peak
from kexp.records import Case, Shape

Geometries = dict[str, tuple[Shape, dict[str, Any]]]  # by name: a shape, and the options that are not plain

SPECIAL_PERIOD = 22  # pixels for each NaN or infinity, so that most outputs have none in their patch
PLAIN = {"out_channels": 20, "kernel": 3, "stride": 1, "padding": 1, "dilation": 1, "groups": 1}
# Each takes another path through a usual kernel, or lies just past a vector, a tile or a block.
GEOMETRIES: Geometries = {
    "one_pixel": ((1, 1, 1), {"out_channels": 1, "kernel": 1, "padding": 0}),
    "pointwise": ((2, 33, 5, 7), {"out_channels": 70, "kernel": 1, "padding": 0}),
    "pointwise_strided": ((3, 17, 7, 8), {"kernel": 1, "stride": 2, "padding": 0}),
    "stem": ((2, 3, 21, 18), {"kernel": 7, "stride": 2, "padding": 3}),
    "patches": ((1, 3, 9, 13), {"kernel": 4, "stride": 4, "padding": 0}),
    "audio": ((2, 1, 163), {"out_channels": 49, "kernel": 10, "stride": 5, "padding": 0}),
    "unpadded": ((1, 16, 14, 17), {"padding": 0}),
    "wide_padding": ((1, 18, 12, 11), {"padding": [3, 2]}),
    "unequal": ((2, 5, 9, 11), {"kernel": [2, 5], "stride": [1, 3], "padding": [0, 2], "dilation": [3, 1]}),
    "dilated": ((1, 17, 9, 10), {"stride": 2, "padding": 2, "dilation": 2}),
    "grouped": ((2, 15, 6, 5), {"out_channels": 57, "groups": 3}),
    "multiplier": ((1, 5, 12), {"out_channels": 10, "groups": 5}),
    "volume": ((2, 3, 4, 5, 6), {"out_channels": 17, "stride": [2, 1, 2]}),
    "volume_unstrided": ((2, 9, 3, 6, 7), {"out_channels": 33}),
    "long_rows": ((1, 8, 3, 701), {}),
    "many_samples": ((37, 16, 4, 4), {}),
    "deep": ((1, 531, 10, 10), {"out_channels": 3}),
}
DEPTHWISE: Geometries = {
    "depthwise": ((2, 83, 7, 9), {}),
    "depthwise_strided": ((1, 32, 31, 40), {"kernel": 5, "stride": 2, "padding": 2}),
    "depthwise_causal": ((2, 3, 50), {"kernel": 4, "padding": 3, "dilation": 2}),
    "depthwise_volume": ((1, 20, 3, 4, 5), {"kernel": [1, 3, 2], "padding": [0, 1, 1]}),
}


def channels_moved(x: np.ndarray, channels_last: bool) -> np.ndarray:
    """With its channels last, whichever way it was given."""
    return x if channels_last else np.moveaxis(x, 1, -1)


def tap_slices(tap: Shape, size: Shape, stride: Shape, dilation: Shape) -> tuple[slice, ...]:
    """The pixels that one tap of the kernel meets, in the larger of the two images. `size` is the other one's."""
    axes = zip(tap, size, stride, dilation, strict=True)
    return slice(None), *(slice(at * gap, at * gap + (count - 1) * step + 1, step) for at, count, step, gap in axes)


def by_group(pixels: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Multiply each group of the pixels' channels by its matrix, of groups x inputs x outputs."""
    groups, inputs, outputs = matrices.shape
    products = pixels.reshape(-1, groups, inputs).swapaxes(0, 1) @ matrices
    return products.swapaxes(0, 1).reshape(*pixels.shape[:-1], groups * outputs)


def scale_of(reference: Callable[..., np.ndarray], filter_norms: Callable[..., np.ndarray]) -> Callable[..., Any]:
    """As for a linear layer, with a row for each pixel and group: its patch's length bounds the terms that cancel."""

    def scale(arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> list[np.ndarray]:
        x, weight, _, *placement, groups, channels_last = arguments
        x, out = (channels_moved(each, channels_last) for each in (x, outputs[0]))
        squares = np.nan_to_num(np.square(x), posinf=0).reshape(*x.shape[:-1], groups, x.shape[-1] // groups).sum(-1)
        patches = np.sqrt(reference(squares, np.ones((groups, 1, *weight.shape[2:])), None, *placement, groups, True))
        summed = patches * row_peak(filter_norms(weight, groups))[:, 0]
        found = row_peak(out) + precision * (np.repeat(summed, out.shape[-1] // groups, -1) if groups > 1 else summed)
        return [found if channels_last else np.moveaxis(found, -1, 1)]

    return scale


def sample(sampler: Sampler, shape: Shape, has_bias: bool, channels_last: bool, **options: Any) -> Arguments:
    """To the sampler, a pixel is a row."""
    geometry, pixels = Geometry.of(shape, **options), (shape[0], *shape[2:], shape[1])
    x = sampler.data(pixels)
    if sampler.values in ("nan", "inf"):
        is_spared = torch.arange(x.numel() // shape[1]).view(*pixels[:-1], 1) % SPECIAL_PERIOD != 0
        x = x.nan_to_num(0, 0).where(is_spared, x)
    terms = math.prod(geometry.kernel) * shape[1] // geometry.groups
    weight = sampler.weight(geometry.weight_shape, terms**-0.5)
    bias = sampler.weight((geometry.filters,)) if has_bias else None
    return x if channels_last else x.movedim(-1, 1).contiguous(), weight, bias, *geometry.arguments, channels_last


def small_cases(plain: dict[str, Any], others: Geometries) -> list[Case]:
    """They set every option. Both layouts take turns, and the first cases have both."""
    depthwise = {name: (x, own | {"out_channels": x[1], "groups": x[1]}) for name, (x, own) in DEPTHWISE.items()}
    small, cases = (2, 18, 8, 9), list[Case]()

    def add(name: str, shape: Shape, values: str, layout: str = "contiguous", **own: Any) -> None:
        options = plain | {"has_bias": len(cases) % 3 != 1, "channels_last": len(cases) % 2 == 1} | own
        cases.append(Case(name, shape, values, layout, options=options))

    kinds: dict[str, dict[str, Any]] = {"": {}, "depthwise_": {"out_channels": 18, "groups": 18}}
    for kind, own in kinds.items():
        for side in ("first", "last"):
            for values in ("normal", "row_scales"):
                add(f"{kind}{values}_{side}", small, values, has_bias=True, channels_last=side == "last", **own)
        for values in ("nan", "inf") if kind else VALUES:
            add(f"{kind}{values}", small, values, **own)
    for layout in ("unaligned", "padded_rows", "strided", "transposed", "permuted", "broadcast", "mixed"):
        add(f"layout_{layout}", small, "normal", layout)
    add("empty_batch", (0, *small[1:]), "normal")
    for name, (shape, own) in (GEOMETRIES | others | depthwise).items():
        for side in ("first", "last"):
            add(f"{name}_{side}", shape, "shifted", channels_last=side == "last", **own)
    return cases


def own_cases(shape: Shape) -> list[Case]:
    """With the timed options, for a kernel that was written for them alone."""
    larger = (2 if shape[0] == 1 else 1, shape[1], *(size + 1 for size in shape[2:]))
    return [Case("other_size", larger, "shifted"), *timed_cases(shape), Case("timed_inf", shape, "inf")]


def counts(shape: Shape, has_bias: bool, channels_last: bool, **options: Any) -> Counts:
    geometry = Geometry.of(shape, **options)
    written = shape[0] * geometry.filters * math.prod(geometry.output_size(shape[2:]))
    read = math.prod(shape) + math.prod(geometry.weight_shape) + has_bias * geometry.filters
    flops = geometry.flops(shape) * (WINOGRAD_SHARE if geometry.suits_winograd else 1)  # a roofline needs the fewest
    return Counts(round(flops), read + written, written)


def as_op(reference: Callable[..., np.ndarray], filter_norms: Callable[..., np.ndarray], **own: Any) -> Op:
    return Op(
        reference=reference,
        counts=counts,
        scale=scale_of(reference, filter_norms),
        constants=("weight",),
        summed=lambda shape: 1,  # the scale already grows with the length of the sum
        axes=images.AXES,
        shape_of=lambda x, *rest: images.shape_of(x, channels_last=rest[-1]),
        **own,
    )
