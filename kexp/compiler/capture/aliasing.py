"""Tracks which traced tensors may alias or be one object, at any sizes and strides, not just the example's."""

import weakref
from dataclasses import dataclass

from torch import Tensor, UntypedStorage

# These return their input, or a view of it, at some sizes or strides, and new memory at others.
CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "double", "cpu"}
COPY_IF_NEEDED = CASTS | {
    *("reshape", "reshape_as", "flatten", "ravel", "contiguous", "sum_to_size", "pin_memory"),
    *("long", "int", "short", "char", "byte", "bool", "cfloat", "cdouble", "chalf", "cuda", "xpu"),
}
# Several elements of these views may have one address.
OVERLAPPING = {"expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid", "unfold"}


@dataclass(eq=False)
class Memory:
    """An alias set: the storages that may be the same storage in another call."""

    is_given: bool = False  # belongs to an argument or a weight
    is_inference: bool = False  # the traced code made it under `torch.inference_mode()`
    edits: int = 0


class Aliases:
    def __init__(self) -> None:
        self.in_inference_mode = False
        self._memories = weakref.WeakKeyDictionary[UntypedStorage, Memory]()

    def memory(self, tensor: Tensor) -> Memory:
        return self._memories.setdefault(tensor.untyped_storage(), Memory(is_inference=self.in_inference_mode))

    def join(self, copy: Tensor, source: Tensor) -> None:
        self._memories[copy.untyped_storage()] = self.memory(source)


def may_skip_copy(name: str, keywords: dict[str, object], source: Tensor, result: Tensor) -> bool:
    """Whether the call may return `source` or a view of it, whatever it did this time."""
    converts = result.dtype is not source.dtype or result.device != source.device
    return name in COPY_IF_NEEDED and not converts and not keywords.get("copy")
