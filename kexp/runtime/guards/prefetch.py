"""Prefetches all the memory that a region's guards are about to read.

A forward's weights evict the CPU caches, so the next call's guards take one cache miss after another. Prefetches
overlap those waits. They are only hints, and a wrong or stale address does no harm.
"""

import array
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kexp.runtime import native
from kexp.runtime.guards.describe import PLAIN_TENSORS
from kexp.runtime.samples import LINE_BYTES

FILE = "kernels/prefetch.cpp"
MIN_OBJECTS = 500  # fewer belong to a layer or a small model, where the call costs about what it saves
HEAD_BYTES = 56  # of a Python object: its type, a dict's version, a function's code
TENSOR_BYTES = 208  # of torch's TensorImpl


def plan(library: ctypes.CDLL, objects: list[Any]) -> Callable[[], Any] | None:
    if len(objects) < MIN_OBJECTS:
        return None
    spans = (span for value in objects for span in _spans(value))
    starts = {line for start, nbytes in spans for line in range(start - start % LINE_BYTES, start + nbytes, LINE_BYTES)}
    lines = array.array("Q", sorted(starts))
    prefetch = native.function(library, "prefetch_lines")
    return lambda: prefetch(*lines.buffer_info())


def _spans(value: Any) -> Iterator[tuple[int, int]]:
    """Addresses and sizes. In CPython, an object's id is its address."""
    yield id(value), HEAD_BYTES
    if type(value) in PLAIN_TENSORS:
        yield value._cdata, TENSOR_BYTES
    elif type(value) is torch.UntypedStorage:
        yield value._cdata, HEAD_BYTES
