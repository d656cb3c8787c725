"""Locates the memory in which torch keeps a tensor's class, storage, layout and version."""

import functools
from typing import NamedTuple

import torch

from kexp.runtime.guards.spans import WORD, Span, field_of, words_at

INLINE_RANK = 5  # a tensor of a higher rank keeps its sizes and strides elsewhere
TENSOR_BYTES, STORAGE_BYTES, COUNTER_BYTES = 208, 96, 24  # how far to search a TensorImpl, and what it points to


class Offsets(NamedTuple):
    """In bytes. shortcuts.cpp has the same structure."""

    cls: int  # in the Python object
    tensor: int
    storage: int  # in the TensorImpl, after its reference counts
    counter: int  # of versions. Autograd's and other rare data lie between the storage and this
    rank: int
    sizes: int
    strides: int
    start: int  # its storage offset
    dtype: int  # in the low 16 bits
    keys: int  # its dispatch keys, which come last
    version: int  # in the version counter
    data: int  # in the StorageImpl, after its reference counts. Its deleter follows
    nbytes: int
    python: int  # the storage's Python object


def has_fields(tensor: torch.Tensor) -> bool:
    """Whether `spans_of` would find them all."""
    return offsets() is not None and tensor.dim() <= INLINE_RANK


def spans_of(tensor: torch.Tensor) -> list[Span]:
    """Each is valid while the earlier ones are unchanged."""
    at = offsets()
    assert at is not None
    found = [
        (id(tensor) + at.cls, WORD),
        (id(tensor) + at.tensor, WORD),
        (tensor._cdata + at.storage, at.keys + WORD - at.storage),
        (tensor.untyped_storage()._cdata + at.data, at.nbytes + 2 * WORD - at.data),  # with the flags after its size
    ]
    [counter] = words_at(tensor._cdata + at.counter, WORD)
    if counter:  # one that was made in inference mode has none, even after an ordinary tensor became its `.data`
        found.append((counter + at.version, WORD))
    return found


@functools.cache
def offsets() -> Offsets | None:
    """Found in a tensor whose fields all have values of their own. None if this torch is laid out another way."""
    shape, strides, start, version = (2, 3, 7, 11, 13), (30011, 9001, 1201, 101, 4), 17, 19
    with torch.inference_mode(False):
        probe = torch.empty(1 << 16, dtype=torch.float32, device="cpu").as_strided(shape, strides, start).data
        twin, other = probe.detach(), probe.data  # only the first shares its version counter
        for _ in range(version):
            torch.autograd.graph.increment_version(probe)
    storage = probe.untyped_storage()
    own, twins, others = (words_at(x._cdata, TENSOR_BYTES) for x in (probe, twin, other))
    held = words_at(storage._cdata, STORAGE_BYTES)
    try:
        first, sizes = own.index(storage._cdata), own.index(shape[0], own.index(storage._cdata))
        [counter] = [place for place in range(first, sizes) if twins[place] == own[place] != others[place]]
        after = own[sizes - 1 : sizes + 12]  # the dtype follows
        keys = own.index(torch._C._dispatch_keys(probe).raw_repr(), sizes + 13)
        counts = [word & 0xFFFFFFFF for word in words_at(own[counter], COUNTER_BYTES)]  # it has 32 bits
        in_storage = [held.index(word) for word in (storage.data_ptr(), storage.nbytes(), id(storage))]
        places = (first, counter, sizes - 1, sizes, sizes + 5, sizes + 10, sizes + 12, keys, counts.index(version))
    except (ValueError, AttributeError):
        return None
    cls, tensor = field_of(probe, id(torch.Tensor)), field_of(probe, probe._cdata)
    is_usual = after == [len(shape), *shape, *strides, start, probe.numel()] and in_storage == sorted(in_storage)
    if not is_usual or cls is None or tensor is None:
        return None
    return Offsets(cls, tensor, *(place * WORD for place in (*places, *in_storage)))
