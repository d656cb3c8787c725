"""The tracer's graph. A value is a flat array of elements with no shape, so a reshape needs no step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from kexp.records import Shape


class Space(NamedTuple):
    """Elements seen as [outer, width, inner], where a reduction runs over the width."""

    outer: int
    width: int
    inner: int = 1

    @property
    def rows(self) -> int:
        return self.outer * self.inner

    @property
    def size(self) -> int:
        return self.rows * self.width


class Window(NamedTuple):
    """The coordinate (i // repeat) % period of a flat index i. A broadcast reads its source at these coordinates."""

    repeat: int
    period: int


class Permuted(NamedTuple):
    """A lazy permutation: no kernel moves axes, so steps use the original layout until it is undone or reduced."""

    value: "Value"
    shape: Shape  # before the permutation
    order: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Value:
    op: str  # a program's operations, and: input, count, broadcast, permuted, unsupported, detach, slope
    size: int
    args: tuple["Value", ...] = ()
    detail: Any = None  # a name or a number; a reduction's space; a broadcast's windows, outermost first; `Permuted`


def broadcast(value: Value, shape: Shape, to: Shape) -> Value:
    if value.size == math.prod(to):
        return value
    padded = (1,) * (len(to) - len(shape)) + shape
    axes = [(had == size, size) for had, size in zip(padded, to, strict=True) if size > 1]
    windows, repeat = [], math.prod(to)
    for kept, run in groupby(axes, key=lambda axis: axis[0]):
        period = math.prod(size for _, size in run)
        repeat //= period
        if kept:
            windows.append(Window(repeat, period))
    return Value("broadcast", math.prod(to), (value,), tuple(windows))


def reduce(op: str, value: Value, space: Space) -> Value:
    """Takes two steps where a broadcast changes within the width, as in the mean of `x * weight` over everything."""
    if space.width == 1:
        return value
    within = [edge for edge in broadcast_edges([value]) if edge < space.width and space.width % edge == 0]
    if within and space.inner == 1:
        value = Value(op, value.size // within[0], (value,), Space(value.size // within[0], within[0]))
        space = Space(space.outer, space.width // within[0])
    return Value(op, space.rows, (value,), space)


def broadcast_edges(values: Sequence[Value]) -> list[int]:
    """Return the run lengths, shortest first, at which broadcasts to these values' size repeat or advance."""
    found = [value for value in walk(values) if value.op == "broadcast" and value.size == values[0].size]
    windows = [window for value in found for window in value.detail]
    return sorted({edge for repeat, period in windows for edge in (repeat, repeat * period)} - {1})


def walk(values: Sequence[Value]) -> Iterator[Value]:
    """The values and all that they depend on, each once, nearest first."""
    queue = list(dict.fromkeys(values))
    seen = set(queue)
    for value in queue:
        yield value
        queue.extend(arg for arg in dict.fromkeys(value.args) if arg not in seen)
        seen.update(value.args)
