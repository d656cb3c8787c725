"""Memory for packed weights, on huge pages where the system has them. Streaming a weight otherwise waits on the TLB."""

import contextlib
import mmap
import weakref

import torch

HUGE_PAGE = 2 << 20
CHUNK = 16 * HUGE_PAGE  # which layers share. It is freed with the last of them, and only what they touch is resident
SMALLEST, LARGEST_SHARING = 32 << 10, 2 * HUGE_PAGE  # a smaller weight has few pages, and a larger fills its own

_unused: list[tuple[weakref.ref[mmap.mmap], int, int]] = []  # chunks, with where their free part starts and ends


def allocate(nbytes: int) -> torch.Tensor:
    """Uninitialised bytes. Threads need no lock, since one that takes a chunk off the list has it alone."""
    if nbytes < SMALLEST or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    if nbytes > LARGEST_SHARING:
        mapping, start, _ = _mapped(nbytes)
    else:
        mapping, start, end = _room_for(nbytes) or _mapped(CHUNK)
        _unused.append((weakref.ref(mapping), start + nbytes + -nbytes % mmap.PAGESIZE, end))
    return torch.frombuffer(mapping, dtype=torch.uint8, offset=start, count=nbytes)


def _room_for(nbytes: int) -> tuple[mmap.mmap, int, int] | None:
    try:
        chunk, start, end = _unused.pop()
    except IndexError:
        return None
    mapping = chunk()
    return (mapping, start, end) if mapping is not None and start + nbytes <= end else None


def _mapped(nbytes: int) -> tuple[mmap.mmap, int, int]:
    """A mapping, and the range in it that starts on a huge page. A last page is huge if three quarters are used."""
    mapping = mmap.mmap(-1, nbytes + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -torch.frombuffer(mapping, dtype=torch.uint8).data_ptr() % HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE, start, (nbytes + HUGE_PAGE // 4) // HUGE_PAGE * HUGE_PAGE)
    return mapping, start, start + nbytes
