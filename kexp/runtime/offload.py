"""Moves weights to a mapped file, so that they take memory only where they are read."""

import contextlib
import ctypes
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence

import torch

from kexp.runtime.flat import advise

PAGE_OUT = 21  # Linux's MADV_PAGEOUT, which loses no data


@contextlib.contextmanager
def offloaded(weights: Sequence[torch.Tensor], folder: str | os.PathLike[str]) -> Iterator[None]:
    """The pages that the block reads are given back at its end, so it must not write to the weights.

    The mapping is private: a later write makes a page ordinary memory again, and no other process sees it.
    """
    movable, starts = list(filter(_is_movable, weights)), []
    if not movable:
        yield
        return
    with tempfile.TemporaryFile(dir=folder) as file:
        for weight in movable:
            starts.append(file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR))
            file.write((ctypes.c_char * weight.nbytes).from_address(weight.data_ptr()))
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE)
    with torch.inference_mode(False):
        for weight, start in zip(movable, starts, strict=True):
            values = torch.frombuffer(mapping, dtype=weight.dtype, count=weight.numel(), offset=start)
            advise(weight.data_ptr(), weight.nbytes, PAGE_OUT)  # it may lie in a checkpoint that stays mapped
            weight.data = values.view(weight.shape)
    yield
    mapping.madvise(mmap.MADV_DONTNEED)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc would keep what was freed
        trim(0)


def _is_movable(weight: torch.Tensor) -> bool:
    """Another tensor on the same storage, or another process, would stop seeing its updates."""
    storage = weight.untyped_storage()
    is_alone = torch._C._storage_Use_Count(storage._cdata) <= 2  # the weight, and this Python object
    return weight.is_cpu and weight.is_contiguous() and is_alone and not storage.is_shared()
