"""Moves weights to a mapped file, so that they take memory only where they are read."""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import IO

import torch

from kexp.runtime import packed
from kexp.runtime.flat import advise

PAGE_OUT = 21  # Linux's MADV_PAGEOUT, which loses no data


def offload(
    weights: Sequence[torch.Tensor],
    tables: Sequence[torch.Tensor],
    folder: str | os.PathLike[str],
    check_guards: Callable[[], None],
) -> None:
    """Move those of `weights` that can, and keep their packed copies. `tables` are read a row at a time.

    A fault maps all the cached pages around it, and the guards read samples of each weight on every call. So the file
    leaves the page cache, and those samples come back with no read-ahead.
    """
    if not (movable := list(filter(_is_movable, weights))):
        check_guards()
        return
    with tempfile.TemporaryFile(dir=folder) as file:
        with packed.kept_through_a_move(weights):
            mapping = _move(movable, file)
        mapping.madvise(mmap.MADV_DONTNEED)
        if hasattr(os, "posix_fadvise"):
            os.fdatasync(file.fileno())  # a page stays in the cache until it has been written
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    mapping.madvise(mmap.MADV_RANDOM)
    check_guards()
    for weight in set(movable).difference(tables):  # a fallback reads all of it
        advise(weight.data_ptr(), weight.nbytes, mmap.MADV_NORMAL)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc would keep what was freed
        trim(0)


def _move(weights: Sequence[torch.Tensor], file: IO[bytes]) -> mmap.mmap:
    """The mapping is private: a later write makes a page ordinary memory again, and no other process sees it."""
    starts = []
    for weight in weights:
        starts.append(file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR))
        file.write((ctypes.c_char * weight.nbytes).from_address(weight.data_ptr()))
    file.flush()
    mapping = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE)
    with torch.inference_mode(False):
        for weight, start in zip(weights, starts, strict=True):
            values = torch.frombuffer(mapping, dtype=weight.dtype, count=weight.numel(), offset=start)
            advise(weight.data_ptr(), weight.nbytes, PAGE_OUT)  # it may lie in a checkpoint that stays mapped
            weight.data = values.view(weight.shape)
    return mapping


def _is_movable(weight: torch.Tensor) -> bool:
    """Another tensor on the same storage, or another process, would stop seeing its updates."""
    storage = weight.untyped_storage()
    is_alone = torch._C._storage_Use_Count(storage._cdata) <= 2  # the weight, and this Python object
    return weight.is_cpu and weight.is_contiguous() and is_alone and not storage.is_shared()
