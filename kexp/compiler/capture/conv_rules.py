"""Shape rules for convolutions, and for the zero padding and the weight norm that may come before one."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from kexp.compiler.capture.shape_rules import RULES, rule
from kexp.compiler.ir import Dim, Step
from kexp.compiler.shapes import Sizes, plain
from kexp.ops.geometry import Geometry, per_axis


def _convolution(
    function: Any,
    sizes: Sizes,
    x: Step,
    weight: Step,
    bias: Step | None,
    groups: int,
    output_padding: Any,
    **given: Any,
) -> Step | None:
    """torch has already accepted these arguments. An unbatched or an empty input is left to it."""
    rank, is_transposed = len(weight.shape) - 2, output_padding is not None
    if len(x.shape) != rank + 2 or 0 in x.shape or not all(isinstance(dim, int) and dim for dim in weight.shape):
        return None
    kernel, padding = weight.shape[2:], given["padding"]
    stride, dilation = per_axis(given["stride"], rank), per_axis(given["dilation"], rank)
    if isinstance(padding, str):
        totals = [gap * (taps - 1) if padding == "same" else 0 for gap, taps in zip(dilation, kernel, strict=True)]
        before, after = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    else:
        before, extra = per_axis(padding, rank), per_axis(output_padding or 0, rank)
        after = tuple(cut - more for cut, more in zip(before, extra, strict=True))
    if not all(type(number) is int for number in (groups, *stride, *dilation, *before, *after)):
        return None
    sides = weight.shape[0], weight.shape[1] * groups
    channels, filters = sides if is_transposed else sides[::-1]
    geometry = Geometry(channels, filters, groups, kernel, stride, before, after, dilation, is_transposed)
    sizes.equate(x.shape[1], channels)
    if bias is not None:
        sizes.equate(bias.shape[0], filters)
    size: list[Dim] = []
    for length, step, margin in zip(x.shape[2:], stride, geometry.margins, strict=True):
        size.append(
            plain((length - 1) * step + margin) if is_transposed else sizes.floor_divide(length - margin + step, step)
        )
        sizes.require_positive(size[-1])
    kwargs = given | {"groups": groups} | ({"output_padding": output_padding} if is_transposed else {})
    return Step("conv", function, (x, weight, bias), kwargs, (x.shape[0], filters, *size), detail=geometry)


def _conv(
    function: Any,
    sizes: Sizes,
    input: Step,
    weight: Step,
    bias: Step | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Step | None:
    given = {"stride": stride, "padding": padding, "dilation": dilation}
    return _convolution(function, sizes, input, weight, bias, groups, None, **given)


def _conv_transpose(
    function: Any,
    sizes: Sizes,
    input: Step,
    weight: Step,
    bias: Step | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Step | None:
    given = {"stride": stride, "padding": padding, "dilation": dilation}
    return _convolution(function, sizes, input, weight, bias, groups, output_padding, **given)


for _rank in (1, 2, 3):
    for _name, _rule in ((f"conv{_rank}d", _conv), (f"conv_transpose{_rank}d", _conv_transpose)):
        RULES[_name] = functools.partial(_rule, getattr(F, _name))


@rule("_weight_norm")
def weight_norm(sizes: Sizes, v: Step, g: Step, dim: int = 0) -> Step | None:
    is_of_weights = v.kind == g.kind == "weight" and type(dim) is int
    return Step("weight_norm", torch._weight_norm, (v, g, dim), shape=v.shape) if is_of_weights else None


@rule()
def pad(sizes: Sizes, x: Step, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Step | None:
    """Only zeros, around an image's spatial axes. Its `detail` has the padding before and after each of them."""
    rank, amounts = len(x.shape) - 2, tuple(pad)
    is_zeros = mode == "constant" and (value is None or (type(value) in (int, float) and str(float(value)) == "0.0"))
    are_plain = all(type(one) is int and one >= 0 for one in amounts)
    if not (is_zeros and are_plain and 0 < len(amounts) <= 2 * rank <= 6):
        return None
    backwards = (*amounts, *(0,) * (2 * rank - len(amounts)))[::-1]
    before, after = backwards[1::2], backwards[::2]
    size = (plain(length + start + end) for length, start, end in zip(x.shape[2:], before, after, strict=True))
    return Step("pad", F.pad, (x, amounts), shape=(*x.shape[:2], *size), detail=(before, after))
