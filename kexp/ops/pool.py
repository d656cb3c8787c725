import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F

from kexp.errors import KexpError
from kexp.ops import images
from kexp.ops.geometry import PerAxis, per_axis
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Counts, Op, row_peak
from kexp.records import Case, Shape, shape_text

VALUES = ("negative", "nan", "far_below_zero", "inf", "huge", "minus_inf", "denormal", "masked", "constant")


def pool(
    x: torch.Tensor,
    kind: str,
    size: int | tuple[int, ...],
    stride: int | tuple[int, ...],
    padding: int | tuple[int, ...],
    dilation: int | tuple[int, ...],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    adaptive: bool,
    channels_last: bool,
) -> torch.Tensor:
    x, name = x.movedim(-1, 1) if channels_last else x, f"{kind}_pool{x.dim() - 2}d"
    if adaptive:
        out = getattr(F, f"adaptive_{name}")(x, size)
    elif kind == "max":
        out = getattr(F, name)(x, size, stride, padding, dilation, ceil_mode)
    elif x.dim() == 3:
        out = F.avg_pool1d(x, size, stride, padding, ceil_mode, count_include_pad)
    else:
        wide = x.float() if x.dim() == 5 and x.itemsize == 2 else x  # a CPU has no avg_pool3d in half precision
        out = getattr(F, name)(wide, size, stride, padding, ceil_mode, count_include_pad, divisor_override).to(x.dtype)
    return out.movedim(1, -1) if channels_last else out


def windows(
    length: int, size: int, stride: int, padding: int, dilation: int, ceil_mode: bool, adaptive: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis: the positions that each output reads, padding included, and which of them exist."""
    if adaptive:
        starts, ends = np.arange(size) * length // size, -(-np.arange(1, size + 1) * length // size)
        places = starts[:, None] + np.arange(max(ends - starts))
        return places, places < ends[:, None]
    places = np.arange(-padding, length, stride)[:, None] + dilation * np.arange(size)
    places = places[places[:, -1] < length + padding + (stride - 1 if ceil_mode else 0)]
    return places, places < length + padding


def reference(x: np.ndarray, kind: str, *options: Any) -> np.ndarray:
    """A box's maximum or sum is taken one axis at a time, and its count is the product of theirs."""
    *sizes, ceil_mode, count_include_pad, divisor_override, adaptive, channels_last = options
    x, counts = images.channels_first(x, channels_last), np.ones(())
    for length, *geometry in zip(x.shape[2:], *(per_axis(each, x.ndim - 2) for each in sizes), strict=True):
        places, exist = windows(length, *geometry, ceil_mode, adaptive)  # type: ignore[call-arg]
        inside = exist & (places >= 0) & (places < length)
        taps = np.moveaxis(x, 2, -1)[..., places.clip(0, length - 1)]
        x = taps.max(-1, where=inside, initial=-np.inf) if kind == "max" else taps.sum(-1, where=inside)
        counts = counts[..., None] * (exist if count_include_pad else inside).sum(-1)
    return images.as_given(x if kind == "max" else x / (divisor_override or counts), channels_last)


def scale(arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> list[np.ndarray]:
    """A maximum is exact. An average may cancel to nothing, so it is judged by the largest magnitudes of its plane."""
    x, kind, *options = arguments
    if kind == "max":
        return [np.zeros(())]
    sizes = images.channels_first(reference(np.abs(x), kind, *options), options[-1])
    peaks = row_peak(sizes.reshape(*sizes.shape[:2], math.prod(sizes.shape[2:])))
    return [images.as_given(peaks.reshape(*sizes.shape[:2], *[1] * (x.ndim - 2)), options[-1])]


def inputs(
    sampler: Sampler,
    shape: Shape,
    kind: Literal["max", "avg"],
    size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    adaptive: bool,
    channels_last: bool,
) -> Arguments:
    sizes = (size, size if stride is None else stride, padding, dilation if kind == "max" else 1)
    return (
        *(images.sample(sampler, shape, shape[1], channels_last), kind),
        *(each if isinstance(each, int) else tuple(each) for each in sizes),
        *(ceil_mode, count_include_pad, divisor_override, adaptive, channels_last),
    )


def geometry(size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0, **others: Any) -> dict[str, Any]:
    """Every option that a case must not take from the workload."""
    plain = {"dilation": 1, "ceil_mode": False, "count_include_pad": True, "divisor_override": None, "adaptive": False}
    return {"size": size, "stride": stride, "padding": padding} | plain | others


ODD_GEOMETRIES = {
    "halving": ((1, 3, 9, 70), geometry(2)),
    "one_axis": ((2, 17, 37), geometry(4, 1, 2, count_include_pad=False)),
    "three_axes": ((1, 5, 5, 6, 19), geometry([2, 3, 3], [1, 2, 3], [0, 1, 1], ceil_mode=True)),
    "overhang": ((1, 67, 6, 8), geometry(3, 2, 1, ceil_mode=True)),
    "overhang_uncounted": ((1, 3, 5, 53), geometry([2, 5], [2, 3], [1, 2], ceil_mode=True, count_include_pad=False)),
    "dilated": ((1, 4, 9, 41), geometry(3, 2, 1, dilation=[2, 3], ceil_mode=True)),
    "divisor": ((2, 3, 4, 5), geometry([4, 5], divisor_override=7)),
    "wide_windows": ((1, 3, 2, 150), geometry([1, 37], [1, 20], [0, 9])),
    "wide_and_dilated": ((1, 2, 150), geometry(20, 17, 9, dilation=2)),
    "long_rows": ((1, 3, 4999), geometry(3, 2, 1)),
    "adaptive": ((2, 5, 7, 39), geometry([9, 2], adaptive=True)),
    "adaptive_evenly": ((1, 3, 4, 6, 8), geometry([2, 4, 4], adaptive=True)),
    "global": ((1, 19, 23, 29), geometry(1, adaptive=True)),
}


def cases(shape: Shape) -> list[Case]:
    size = min(3, *shape[2:])
    return [
        Case("plain", (2, 3, 9), options=geometry(size, 2, size // 2)),
        *(
            case
            for name, (odd, options) in ODD_GEOMETRIES.items()
            for case in images.in_both_layouts(name, odd, "negative+nan+normal", **options)
        ),
        *images.image_cases(shape, VALUES, **geometry(3, 2, 1)),
    ]


def counts(shape: Shape, **options: Any) -> Counts:
    images.require_rank(shape, 3, 5)
    for key in ("size", "stride", "padding", "dilation"):
        if isinstance(options[key], list) and len(options[key]) != len(shape) - 2:
            raise KexpError(f"op.{key} is {options[key]}; give one number, or one for each of {len(shape) - 2} axes.")
    if np.min(options["size"]) < 1:
        raise KexpError(f"op.size is {options['size']}; give sizes of 1 or more.")
    if options["kind"] == "avg" and np.any(np.array(options["dilation"]) != 1):
        raise KexpError("Only max pooling has a dilation; set op.dilation=1.")
    if options["divisor_override"] is not None and (options["kind"] == "max" or options["adaptive"] or len(shape) == 3):
        raise KexpError("op.divisor_override is for average pooling in 2 or 3 dimensions, and not for adaptive.")
    try:
        example = inputs(Sampler(Case("empty", shape), torch.float32), (0, *shape[1:]), **options)
        pooled = images.shape_of(pool(*example), options["channels_last"])[1:]
    except (RuntimeError, TypeError, ValueError) as error:
        raise KexpError(f"This pooling does not fit {shape_text(shape)}: {str(error).splitlines()[0]}") from None
    read, written = math.prod(shape), shape[0] * math.prod(pooled)
    flops = (
        max(read, written) if options["adaptive"] else written * math.prod(per_axis(options["size"], len(shape) - 2))
    )
    return Counts(flops, read + written, written)


OP = Op(
    formula="the maximum or the average of each window",
    baseline=pool,
    reference=reference,
    inputs=inputs,
    cases=cases,
    counts=counts,
    scale=scale,
    summed=lambda shape: 1,  # eager adds a window's terms one by one, so its own error shows what that costs
    axes=images.AXES,
    shape_of=lambda x, *options: images.shape_of(x, options[-1]),
)
