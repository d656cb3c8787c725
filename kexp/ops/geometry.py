"""The geometry of a convolution, plain or transposed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import add
from typing import Any

from kexp.errors import KexpError
from kexp.records import Shape, shape_text

MIN_WINOGRAD_CHANNELS = 16  # on either side; with fewer, its transforms cost more than they save
WINOGRAD_SHARE = 4 / 9  # of a direct convolution's multiplications, for F(2x2, 3x3)

PerAxis = int | list[int]  # as an option: one value for all spatial axes, or one for each


def per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    """A stride or the like may be given once for all the spatial axes."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * rank if len(values) == 1 else values


def _checked(name: str, value: int | Sequence[int], rank: int, least: int) -> Shape:
    if len(values := per_axis(value, rank)) != rank or min(values) < least:
        raise KexpError(f"op.{name} is {value}; give a number of {least} or more, or a list of {rank}.")
    return values


@dataclass(frozen=True)
class Geometry:
    channels: int
    filters: int
    groups: int
    kernel: Shape
    stride: Shape
    before: Shape  # the padding at the start of each axis, which a transposed convolution cuts from its output
    after: Shape  # at the end. A transposed convolution's `output_padding` is `before - after`
    dilation: Shape
    is_transposed: bool = False

    @staticmethod
    def of(shape: Shape, output_padding: PerAxis | None = None, **options: Any) -> "Geometry":
        """From an op's shape and options. Raises `KexpError` where torch defines no such convolution."""
        if not 1 <= (rank := len(shape) - 2) <= 3:
            raise KexpError(f"A convolution's shape is NxCxW, NxCxHxW or NxCxDxHxW, not {shape_text(shape)}.")
        kernel, stride, dilation = (_checked(key, options[key], rank, 1) for key in ("kernel", "stride", "dilation"))
        padding, filters, groups = options["padding"], options["out_channels"], options["groups"]
        if output_padding is None and not isinstance(padding, int) and len(padding) == 2 * rank:
            before, after = (_checked("padding", part, rank, 0) for part in (padding[:rank], padding[rank:]))
        else:
            before, extra = (
                _checked("padding", padding, rank, 0),
                _checked("output_padding", output_padding or 0, rank, 0),
            )
            if any(more >= max(others) for more, *others in zip(extra, stride, dilation, strict=True)):
                raise KexpError(f"op.output_padding is {output_padding}; it must be under the stride or the dilation.")
            after = tuple(cut - more for cut, more in zip(before, extra, strict=True))
        if min(filters, groups) < 1 or filters % groups or shape[1] % groups:
            raise KexpError(f"op.groups is {groups}; it must divide {shape[1]} channels and {filters} out_channels.")
        found = Geometry(shape[1], filters, groups, kernel, stride, before, after, dilation, output_padding is not None)
        if min(found.output_size(shape[2:])) < 1:
            raise KexpError(f"At {shape_text(shape)}, a kernel of {shape_text(kernel)} leaves no output.")
        return found

    @property
    def options(self) -> dict[str, Any]:
        """The inverse of `of`."""
        found: dict[str, Any] = {"out_channels": self.filters, "kernel": list(self.kernel), "stride": list(self.stride)}
        found |= {"padding": list(self.padding), "dilation": list(self.dilation), "groups": self.groups}
        return found | ({"output_padding": list(self.output_padding)} if self.is_transposed else {})

    @property
    def padding(self) -> Shape:
        return self.before if self.is_transposed or self.before == self.after else (*self.before, *self.after)

    @property
    def output_padding(self) -> Shape:
        return tuple(before - after for before, after in zip(self.before, self.after, strict=True))

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The op's, between `bias` and `channels_last`."""
        extra = [self.output_padding] if self.is_transposed else []
        return self.stride, self.padding, *extra, self.dilation, self.groups

    @property
    def op_name(self) -> str:
        return "conv_transpose" if self.is_transposed else "conv"

    @property
    def weight_shape(self) -> Shape:
        outer, inner = (self.channels, self.filters) if self.is_transposed else (self.filters, self.channels)
        return outer, inner // self.groups, *self.kernel

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.channels == self.filters > 1

    @property
    def suits_winograd(self) -> bool:
        is_plain = (self.kernel[-2:], self.stride[-2:], self.dilation[-2:]) == ((3, 3), (1, 1), (1, 1))
        is_deep = min(self.channels, self.filters) >= MIN_WINOGRAD_CHANNELS
        return is_plain and is_deep and self.groups == 1 and not self.is_transposed

    @property
    def margins(self) -> Shape:
        """For each axis, the extent of the dilated kernel less the padding."""
        axes = zip(self.kernel, self.dilation, self.before, self.after, strict=True)
        return tuple(dilation * (kernel - 1) + 1 - before - after for kernel, dilation, before, after in axes)

    def padded(self, before: Shape, after: Shape) -> "Geometry":
        """A plain convolution that adds this much padding too."""
        return replace(self, before=tuple(map(add, self.before, before)), after=tuple(map(add, self.after, after)))

    def output_size(self, size: Shape) -> Shape:
        axes = zip(size, self.stride, self.margins, strict=True)
        if self.is_transposed:
            return tuple((length - 1) * stride + margin for length, stride, margin in axes)
        return tuple((length - margin) // stride + 1 for length, stride, margin in axes)

    def input_size(self, wanted: Shape) -> Shape:
        """The smallest that gives an output of at least this size."""
        axes = zip(wanted, self.stride, self.margins, strict=True)
        if self.is_transposed:
            return tuple(max(-((margin - length) // stride) + 1, 1) for length, stride, margin in axes)
        return tuple(max((length - 1) * stride + margin, 1) for length, stride, margin in axes)

    def flops(self, shape: Shape) -> int:
        """Of a direct convolution."""
        pixels = shape[2:] if self.is_transposed else self.output_size(shape[2:])
        return 2 * shape[0] * math.prod(pixels) * math.prod(self.weight_shape)
