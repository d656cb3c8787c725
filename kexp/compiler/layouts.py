"""Memory layouts of values. A view is stride arithmetic at compile time, and costs nothing at run time."""

import itertools
import math
from dataclasses import dataclass, replace

from kexp.compiler.ir import Dim, Step
from kexp.compiler.printer import Var
from kexp.compiler.shapes import equal, plain, quotient

Dims = tuple[Dim, ...]


@dataclass(frozen=True)
class Layout:
    base: Var  # the tensor
    strides: Dims  # in elements
    offset: Dim = 0
    is_buffer: bool = False  # a kernel wrote it, so the forward chose its strides


def dense_strides(shape: Dims) -> Dims:
    return tuple(plain(math.prod(shape[axis + 1 :])) for axis in range(len(shape)))


def channels_last_strides(shape: Dims) -> Dims:
    batch, *spatial, channels = dense_strides((shape[0], *shape[2:], shape[1]))
    return batch, channels, *spatial


def is_dense(shape: Dims, strides: Dims) -> bool:
    return all(dim == 1 or equal(a, b) for dim, a, b in zip(shape, strides, dense_strides(shape), strict=True))


def as_transposed(shape: Dims, strides: Dims) -> Dims | None:
    """The batch, rows and columns of the dense memory of which this is a view with those last two swapped, if any."""
    axes = list(zip(shape, strides, strict=True))
    for first, second in itertools.combinations(range(len(axes)), 2):
        parts = axes[:first], axes[second:], axes[first:second]
        if is_dense(*zip(*itertools.chain(*parts), strict=True)):
            return tuple(plain(math.prod(dim for dim, _ in part)) for part in parts)
    return None


def viewed(view: Step, layout: Layout) -> Layout | None:
    """Return the layout of a view whose input has `layout`, or None if the view needs a copy."""
    had = view.args[0].shape
    match view.kind:
        case "permute":
            return replace(layout, strides=tuple(layout.strides[axis] for axis in view.args[1]))
        case "narrow":
            return replace(layout, offset=plain(layout.offset + view.args[2] * layout.strides[view.args[1]]))
        case "expand":
            kept = tuple(0 if dim == 1 else stride for dim, stride in zip(had, layout.strides, strict=True))
            return replace(layout, strides=(0,) * (len(view.shape) - len(had)) + kept)
        case "reshape":
            strides = _reshaped(had, layout.strides, view.shape)
            return None if strides is None else replace(layout, strides=strides)
    return layout


def _reshaped(shape: Dims, strides: Dims, wanted: Dims) -> Dims | None:
    """Return a reshape's strides, or None unless each new axis falls within one contiguous run of old axes."""
    runs: list[tuple[Dim, Dim]] = []  # length and stride, outermost first
    for dim, stride in zip(shape, strides, strict=True):
        if dim != 1:
            follows = runs and equal(runs[-1][1], dim * stride)
            runs.append((dim * runs.pop()[0] if follows else dim, stride))
    found, stride = [], 1
    left: Dim = 1
    for dim in reversed(wanted):
        if dim != 1 and left == 1 and runs:
            left, stride = runs.pop()
        found.append(stride)
        left, stride = quotient(left, dim), plain(stride * dim)
        if left is None:
            return None
    return tuple(found[::-1]) if left == 1 and not runs else None
