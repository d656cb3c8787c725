"""Guards for in-place edits of a tensor that an argument holds, as a static KV cache does, and the undo log."""

import bisect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from kexp.runtime.samples import span_bytes

Extent = tuple[int, int]  # a first address, and the one after the last


def is_editable(tensor: Tensor) -> bool:
    """Whether `copy_` into it cannot raise, and gives each element memory of its own."""
    return not overlaps_itself(tensor) and (not tensor.is_inference() or torch.is_inference_mode_enabled())


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two of its elements may have one address."""
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def extents(tensors: Iterable[Tensor]) -> list[Extent]:
    """The memory that each tensor spans, unless it is empty."""
    return [(start := x.data_ptr(), start + span) for x in tensors if (span := span_bytes(x))]


def are_apart(edited: Sequence[Tensor], others: Sequence[Tensor], weights: Sequence[Extent]) -> bool:
    """Whether an edit of one of `edited` can change no other tensor that the forward reads."""
    own = sorted(extents(edited))
    starts, ends = [start for start, _ in own], [end for _, end in own]
    if any(map(operator.gt, ends, starts[1:])):
        return False
    read = (*extents(others), *weights)
    return all(bisect.bisect_right(ends, start) == bisect.bisect_left(starts, end) for start, end in read)


class UndoLog:
    """Makes edits of a few rows in place, and keeps those rows until the forward has passed its last guard."""

    def __init__(self) -> None:
        self.entries: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def index_copy(self, tensor: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
        self.entries.append((tensor.index_copy_, (axis, index, tensor.index_select(axis, index))))
        return tensor.index_copy_(axis, index, source)

    def setitem(self, tensor: Tensor, index: Any, value: Any) -> Tensor:
        self.entries.append((tensor.__setitem__, (index, tensor[index].clone())))
        tensor[index] = value
        return tensor

    def close(self, undo: bool) -> None:
        entries, self.entries = self.entries, []
        if undo:
            for function, args in reversed(entries):
                function(*args)
