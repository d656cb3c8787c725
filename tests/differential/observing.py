"""Flattens all that a caller can reach into plain values, keyed by an aspect and a path."""

import enum
import types
from collections import defaultdict

import torch
from torch import nn

PLAIN = (type(None), bool, int, float, str, torch.Size, torch.dtype)


def observe(roots):
    observer = _Observer()
    for name, value in roots.items():
        observer.visit(name, value)
    return observer.seen


class _Observer:
    def __init__(self):
        self.seen = {}
        self._paths = {}  # by id, with the object, which keeps its id its own
        self._extents = defaultdict(list)  # by the address of a storage

    def visit(self, path, value):
        self.seen["type", path] = type(value).__name__
        if isinstance(value, (*PLAIN, enum.Enum)):
            self.seen["state", path] = repr(value)
            return
        if not isinstance(value, tuple):
            first, _ = self._paths.setdefault(id(value), (path, value))
            self.seen["identity", path] = first
            if first != path:
                return
        if isinstance(value, torch.Tensor):
            self._tensor(path, value)
            return
        parts = _parts(value)
        if not isinstance(value, nn.Module):
            self.seen["state", path] = list(parts)
        for key, part in parts.items():
            self.visit(f"{path}.{key}", part)

    def _tensor(self, path, tensor):
        seen = self.seen
        seen["shape", path], seen["dtype", path] = tuple(tensor.shape), tensor.dtype
        seen["requires_grad", path], seen["is_inference", path] = tensor.requires_grad, tensor.is_inference()
        if not tensor.numel():
            return
        axes = list(zip(tensor.shape, tensor.stride(), strict=True))
        if ".appended" not in path:  # a growing cache has room for more tokens after each head's
            seen["strides", path] = tuple(stride if size > 1 else None for size, stride in axes)
        start = tensor.data_ptr()
        stop = start + (1 + sum((size - 1) * stride for size, stride in axes)) * tensor.itemsize
        extents = self._extents[tensor.untyped_storage().data_ptr()]
        seen["aliasing", path] = {other: start - low for other, low, high in extents if low < stop and start < high}
        extents.append((path, start, stop))
        seen["values", path] = tensor.detach().clone()


def _parts(value):
    if isinstance(value, nn.Module):  # a bundle may put its own methods and private attributes there
        own = {name: x for name, x in vars(value).items() if not name.startswith("_") and not callable(x)}
        return own | value._parameters | value._buffers | value._modules
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return {} if callable(value) or isinstance(value, types.ModuleType) else getattr(value, "__dict__", {})
