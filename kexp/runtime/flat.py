"""Runtime support functions that generated forwards call, besides torch and their kernels."""

import ctypes
import itertools
import mmap
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kexp.runtime.edits import UndoLog
from kexp.runtime.guards.describe import PLAIN_TENSORS

MAX_KEPT_BYTES = 256 << 20  # one very large call should not hold its memory for ever
MAPPED_BYTES = 32 << 20  # from this size on, glibc maps fresh pages for every allocation
EMPTY = "no kernel takes an empty tensor"
_HAS_NAMES = hasattr(torch.Tensor, "has_names")  # torch 2.13 has no named tensors

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def is_plain(value: Any) -> bool:
    """Whether it is an ordinary strided tensor, whose values a kernel can read from its data pointer."""
    return (
        type(value) in PLAIN_TENSORS
        and value.layout is torch.strided
        and not (value.is_nested or value.is_neg() or value.is_conj() or (_HAS_NAMES and value.has_names()))
        and bool(_has_address(value) or value.is_meta or not value.numel())
    )


def _has_address(tensor: torch.Tensor) -> bool:
    """False for a lazy zero tensor, and for one whose storage was freed, as in sharded training."""
    try:
        return tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        return False


def fits(value: Any, dtype: torch.dtype, rank: int, device: torch.device) -> bool:
    return (
        is_plain(value)
        and value.dtype is dtype
        and value.dim() == rank
        and value.device == device
        and not (value.requires_grad and torch.is_grad_enabled())
    )


def is_row_major(tensor: torch.Tensor) -> bool:
    """Whether its strides decrease from the first axis to the last; gaps are allowed."""
    if tensor.is_contiguous():
        return True
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return all(outer > inner for outer, inner in itertools.pairwise([*strides, 0]))


def exactly(value: Any, expected: Any) -> bool:
    return type(value) is type(expected) and value == expected


def fresh_address(tensor: torch.Tensor) -> int:
    """Return an output's data pointer; request huge pages from 32 MiB, for 512 times fewer page faults."""
    address, nbytes = tensor.data_ptr(), tensor.nbytes
    if not nbytes:
        raise ValueError(EMPTY)
    if nbytes >= MAPPED_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        advise(address, nbytes, mmap.MADV_HUGEPAGE)
    return address


def advise(address: int, nbytes: int, advice: int) -> None:
    """`madvise` from the first page boundary on. It is only advice, so it may fail."""
    skipped = -address % mmap.PAGESIZE
    _madvise(address + skipped, max(nbytes - skipped, 0), advice)


def edited(function: Callable[..., Any], tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Apply an in-place operation to a copy, so that every value of a flat forward is written once."""
    strides = tensor.stride()
    copy = tensor.clone() if 0 in strides else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    function(copy, *args, **kwargs)
    return copy


def restrided(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    return tensor if tensor.stride() == strides else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def as_inference(tensor: torch.Tensor) -> torch.Tensor:
    """Return an inference tensor on the same storage, as a forward under `torch.inference_mode()` would."""
    if tensor.is_inference():
        return tensor
    with torch.inference_mode():
        return tensor.new_empty(0).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )


def rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotary embedding in eager, used where no kernel replaces it."""
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def rebuild(cls: Any, attributes: dict[str, Any], items: dict[Any, Any] | None = None) -> Any:
    """Recreate an object from its attributes and items, without running its constructor."""
    made = cls.__new__(cls)
    vars(made).update(attributes)
    if items:
        store = (OrderedDict if isinstance(made, OrderedDict) else dict).__setitem__
        for key, value in items.items():
            store(made, key, value)
    return made


class Declined(NamedTuple):
    """The check at which a flat forward gave up."""

    line: int
    values: dict[str, Any]  # of the variables in it


class Scratch:
    """Buffers for intermediates that only kernels use. One call owns them at a time, and the next reuses them."""

    def __init__(self) -> None:
        self._slots: dict[int, tuple[int, int, torch.Tensor]] = {}
        self.nbytes = 0
        self.declined: Declined | None = None
        self.log = UndoLog()

    def decline(self, line: int, **values: Any) -> Any:
        self.declined = Declined(line, values)
        return NotImplemented

    def address(self, slot: int, nbytes: int) -> int:
        if nbytes <= 0:
            raise ValueError(EMPTY)
        held = self._slots.get(slot)
        if held is None or held[0] < nbytes:
            memory = torch.empty(nbytes, dtype=torch.uint8)
            self.nbytes += nbytes - (held[0] if held else 0)
            held = self._slots[slot] = (nbytes, fresh_address(memory), memory)
        return held[1]
