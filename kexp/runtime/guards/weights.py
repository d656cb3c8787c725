"""Guards the tensors that a region's forwards are bound to, and the copies made from them."""

import array
import ctypes
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards  # in C++: this does not import Dynamo

from kexp.runtime import native, packed
from kexp.runtime.samples import has_memory

FILE = "kernels/samples.cpp"
MIN_LINES = 100  # fewer are compared as quickly in Python

_version, _cached = operator.attrgetter("_version"), operator.attrgetter("cached")


class WeightGuard:
    """Fails once a tensor's address, version or layout changes, or a copy is stale. Each check is one loop in C."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors, self.ids = tuple(tensors), set(map(id, tensors))  # distinct, or `TensorGuards` rejects them
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._watched: tuple[list[packed.Copy], Callable[[], bool]] = [], lambda: False
        self._stamps = None
        try:
            self._storages = [tensor.untyped_storage() for tensor in tensors]  # keeps bound addresses valid
            self._layouts = self._read_layouts()
            self._quick_layouts = self._guard_layouts()
            self._stamps = self._read_stamps()
            self.problem = None if all(map(has_memory, tensors)) else packed.NO_MEMORY
        except RuntimeError:
            self.problem = "a weight that has no address or no strides"

    def watch(self, more: Sequence[packed.Copy], library: ctypes.CDLL | None) -> bool:
        """Guard these copies of the tensors too, and return whether any is new. The library is that of FILE."""
        copies = list(dict.fromkeys([*(earlier := self._watched[0]), *more]))
        lines, sampled = [line for copy in copies for line in copy.lines], b"".join(copy.sampled for copy in copies)
        self._watched = copies, _comparison(lines, sampled, library)  # one store, for thread safety
        return len(copies) > len(earlier)

    def changed(self) -> bool:
        copies, lines_differ = self._watched
        try:
            if self._stamps is None or self._read_stamps() != self._stamps or self._layout_changed():
                return True
        except RuntimeError:  # a tensor was swapped for one without a storage or a version
            return True
        return not all(map(_cached, copies)) or lines_differ()  # safe to read only if the stamps match

    def touched(self) -> list[Any]:
        """The objects that `changed` reads."""
        return [*self._tensors, *self._storages, *(self._stamps or ()), *self._watched[0]]

    def _read_stamps(self) -> list[int]:
        return [
            *map(torch.Tensor.data_ptr, self._tensors),
            *map(_version, self._counted),
            *map(torch.UntypedStorage.nbytes, self._storages),
        ]

    def _layout_changed(self) -> bool:
        """An assignment to `.data` keeps the version, and a view such as `.t()` or `[:4]` keeps the address too."""
        if self._quick_layouts.check(*self._tensors):
            return False
        renewed = self._guard_layouts()  # it also fails on entering inference mode, and on `requires_grad_`
        if self._read_layouts() != self._layouts:
            return True
        self._quick_layouts = renewed
        return False

    def _read_layouts(self) -> list[tuple[Any, ...]]:
        return [(type(tensor), tensor.device, tensor.dtype, tensor.shape, tensor.stride()) for tensor in self._tensors]

    def _guard_layouts(self) -> TensorGuards:
        """Checks in a third of the time that `_read_layouts` takes."""
        return TensorGuards(*self._tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def _comparison(lines: list[memoryview], sampled: bytes, library: ctypes.CDLL | None) -> Callable[[], bool]:
    """Return a test of whether the lines have changed. In C it reads no Python object, each a cache miss."""
    if library is None or len(lines) < MIN_LINES:
        return lambda: b"".join(lines) != sampled
    spans = array.array(
        "q", (x for line in lines for x in (ctypes.addressof(ctypes.c_char.from_buffer(line)), len(line)))
    )
    compare, expected = native.function(library, "compare_lines"), array.array("B", sampled)

    def differ() -> bool:
        found = array.array("q", [0])
        compare(spans.buffer_info()[0], len(lines), expected.buffer_info()[0], found.buffer_info()[0])
        return found[0] != 0

    return differ
