"""Locates the memory in which torch keeps a tensor's class, storage, layout and version."""

import functools
from typing import NamedTuple

import torch

from kexp.runtime.guards.spans import WORD, Span, field_of, offset_of, words_at

INLINE_RANK = 5  # a tensor of a higher rank keeps its sizes and strides elsewhere
TENSOR_BYTES, STORAGE_BYTES, COUNTER_BYTES = 208, 80, 24  # how far to search a TensorImpl, and what it points to


class _Offsets(NamedTuple):
    cls: int  # in the Python object
    tensor: int
    first: int  # in the TensorImpl: its storage. Its sizes, strides, dtype and device come before `last`
    counter: int
    last: int  # its dispatch keys
    version: int  # in the version counter
    data: int  # in the StorageImpl
    nbytes: int


def has_fields(tensor: torch.Tensor) -> bool:
    """Whether `spans_of` would find them all."""
    return _offsets() is not None and tensor.dim() <= INLINE_RANK


def spans_of(tensor: torch.Tensor) -> list[Span]:
    """Each is valid while the earlier ones are unchanged."""
    at = _offsets()
    assert at is not None
    found = [
        (id(tensor) + at.cls, WORD),
        (id(tensor) + at.tensor, WORD),
        (tensor._cdata + at.first, at.last + WORD - at.first),
        (tensor.untyped_storage()._cdata + at.data, at.nbytes + 2 * WORD - at.data),  # with the flags after its size
    ]
    if not tensor.is_inference():
        [counter] = words_at(tensor._cdata + at.counter, WORD)
        found.append((counter + at.version, WORD))
    return found


@functools.cache
def _offsets() -> _Offsets | None:
    """Found in a tensor whose fields all have values of their own. None if this torch is laid out another way."""
    shape, strides, start, version = (2, 3, 7, 11, 13), (30011, 9001, 1201, 101, 4), 17, 19
    with torch.inference_mode(False):
        probe = torch.empty(1 << 16, dtype=torch.float32, device="cpu").as_strided(shape, strides, start).data
        twin, other = probe.detach(), probe.data  # only the first shares its version counter
        for _ in range(version):
            torch.autograd.graph.increment_version(probe)
    storage = probe.untyped_storage()
    own, twins, others = (words_at(x._cdata, TENSOR_BYTES) for x in (probe, twin, other))
    try:
        first = own.index(storage._cdata)
        last = own.index(torch._C._dispatch_keys(probe).raw_repr(), first)
        before_sizes = range(first, own.index(shape[0], first))  # some later words have bits that nothing sets
        [counter] = [place for place in before_sizes if twins[place] == own[place] != others[place]]
    except (ValueError, AttributeError):
        return None
    if not {*shape, *strides, start} <= set(own[first:last]):
        return None
    counts = [word & 0xFFFFFFFF for word in words_at(own[counter], COUNTER_BYTES)]  # it has 32 bits
    found = (
        *(field_of(probe, id(torch.Tensor)), field_of(probe, probe._cdata), first * WORD, counter * WORD, last * WORD),
        counts.index(version) * WORD if counts.count(version) == 1 else None,
        _first_offset(storage.data_ptr(), storage._cdata),
        offset_of(storage.nbytes(), storage._cdata, STORAGE_BYTES),
    )
    return None if None in found or found[-2] > found[-1] else _Offsets._make(found)  # type: ignore[operator]


def _first_offset(word: int, address: int) -> int | None:
    """A storage has its address twice: for its data, and then for its deleter."""
    found = words_at(address, STORAGE_BYTES)
    return found.index(word) * WORD if word in found else None
