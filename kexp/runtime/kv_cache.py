"""Appends to a KV cache's tensor in place, where nobody can tell that from `torch.cat` except by its strides.

A tensor is batch, heads, tokens and head size. Room for more tokens follows each head's.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _reinterpret_tensor  # type: ignore[attr-defined]  # it imports no Dynamo

from kexp.runtime.flat import fresh_address

MIN_BYTES = 64 << 10  # a smaller tensor is copied in a few microseconds, and so keeps eager's strides
SPARE_SHARE, SPARE_TOKENS = 8, 32  # room for an eighth more: each step then copies eight tokens on average
# The cache's reference, the forward's variable, and getrefcount's argument, which Python 3.14 only borrows.
OWN_REFERENCES = 3 if sys.version_info < (3, 14) else 2


def grown(table: Any, key: Any, references: int, tokens: int) -> Tensor:
    """Return `table[key]` with more tokens, for the caller to fill. The old tensor keeps its values.

    `references` is its `sys.getrefcount` in the forward, whose last lines must replace it by the result.
    """
    old = table[key]
    batch, heads, length, size = old.shape
    shape, capacity = (batch, heads, length + tokens, size), length + tokens
    if old.nbytes >= MIN_BYTES and references == OWN_REFERENCES and _holders(old) == _UNSHARED:
        storage, strides = old.untyped_storage(), old.stride()
        head_stride = strides[1]
        if (
            head_stride >= capacity * size
            and strides == (heads * head_stride, head_stride, size, 1)
            and storage.nbytes() >= batch * heads * head_stride * old.itemsize
            and not old.storage_offset()
            and storage.resizable()  # or the memory is NumPy's, a file's or another library's
            and not storage.is_shared()
        ):
            return _reinterpret_tensor(old, shape, strides, 0)  # a new tensor on the storage, which is no view
        capacity += capacity // SPARE_SHARE + SPARE_TOKENS
    whole = old.new_empty((batch, heads, capacity, size))
    fresh_address(whole)
    whole[:, :, :length] = old
    if capacity == shape[2]:
        return whole
    whole[:, :, length:] = 0  # pickle writes the whole storage, which must not show what the memory held before
    return _reinterpret_tensor(whole, shape, whole.stride(), 0)


def _holders(tensor: Any) -> tuple[int, int, int]:
    """Count what refers to the tensor from C++, as autograd does, and to its memory, as views and arrays do."""
    storage = tensor.untyped_storage()
    return tensor._use_count(), torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


_UNSHARED = _holders(torch.empty(1, device="cpu"))
