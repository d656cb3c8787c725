"""Guards the tensors that a region's forwards are bound to, and the copies made from them."""

import ctypes
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards  # in C++: this does not import Dynamo

from kexp.runtime import packed
from kexp.runtime.guards.spans import WORD, Comparison, Spans, field_of, never, words
from kexp.runtime.guards.tensor_fields import has_fields, spans_of
from kexp.runtime.samples import has_memory

_version, _cached = operator.attrgetter("_version"), operator.attrgetter("cached")


class WeightGuard:
    """Fails once a tensor's address, version or layout changes, or a copy is stale."""

    def __init__(self, tensors: Sequence[torch.Tensor], library: ctypes.CDLL | None) -> None:
        """The library is that of `spans.FILE`."""
        self._library = library
        self._same_fields: Comparison = never
        self._tensors, self.ids = tuple(tensors), set(map(id, tensors))  # distinct, or `TensorGuards` rejects them
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._watched: tuple[list[packed.Copy], Comparison] = [], lambda: True
        self._stamps = None
        try:
            self._storages = [tensor.untyped_storage() for tensor in tensors]  # keeps bound addresses valid
            self._layouts = self._read_layouts()
            self._quick_layouts = self._guard_layouts()
            self._stamps = self._read_stamps()
            self.problem = None if all(map(has_memory, tensors)) else packed.NO_MEMORY
        except RuntimeError:
            self.problem = "a weight that has no address or no strides"
        if self._library is not None:
            self._tensors_changed()  # sets up the shortcut

    def watch(self, more: Sequence[packed.Copy]) -> None:
        """Guard these copies of the tensors too."""
        copies = list(dict.fromkeys([*(earlier := self._watched[0]), *more]))
        if len(copies) > len(earlier):
            self._watched = copies, _are_current(copies, self._library)  # one store, for thread safety

    def changed(self) -> bool:
        _, are_current = self._watched
        if not self._same_fields() and self._tensors_changed():
            return True
        return not are_current()  # the samples are safe to read only if the stamps match

    def _tensors_changed(self) -> bool:
        try:
            if self._stamps_changed():
                return True
            same_fields = self._compare_fields()
            if same_fields is not never and not self._stamps_changed() and same_fields():  # no thread came between
                self._same_fields = same_fields
        except RuntimeError:  # a tensor was swapped for one without a storage or a version
            return True
        return False

    def _stamps_changed(self) -> bool:
        return self._stamps is None or self._read_stamps() != self._stamps or self._layout_changed()

    def _compare_fields(self) -> Comparison:
        """Return a test of whether the tensors' fields are as they are now."""
        if self._library is None or not all(map(has_fields, self._tensors)):
            return never
        spans = [span for tensor in self._tensors for span in spans_of(tensor)]
        return Spans(self._library, spans).holding(b"".join(itertools.starmap(ctypes.string_at, spans)))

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


def _are_current(copies: list[packed.Copy], library: ctypes.CDLL | None) -> Comparison:
    """Return a test of whether the copies are cached and their sampled lines unchanged. The caller keeps the copies."""
    lines, sampled = [line for copy in copies for line in copy.lines], b"".join(copy.sampled for copy in copies)
    if library is None or (cached_at := field_of(copies[0], id(True))) is None:
        return lambda: all(map(_cached, copies)) and b"".join(lines) == sampled
    flags = [(id(copy) + cached_at, WORD) for copy in copies]
    spans = ((ctypes.addressof(ctypes.c_char.from_buffer(line)), len(line)) for line in lines)
    return Spans(library, [*flags, *spans]).holding(words([id(True)] * len(copies)) + sampled)
