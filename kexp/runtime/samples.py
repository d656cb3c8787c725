"""Samples a few cache lines of a weight, to detect dense updates that bypass torch's version counter.

Fused optimizers, `.data`, NumPy and other processes all write without bumping it. `b"".join(lines)` reads the lines of
any number of weights in one call into C. The lines are raw memory: read them only while the tensor is known to have the
address and the storage size that it had when they were chosen.
"""

import ctypes
import random

import torch

LINE_BYTES = 64
LINES = 12  # per weight. An update of a fraction s of its lines is missed with probability about (1 - s) ** LINES
WHOLE_BYTES = 2048  # up to this size, reading all of a tensor in order takes no longer than reading scattered lines

_random = random.Random(0)  # not the program's own generator, whose sequence must not change


def span_bytes(tensor: torch.Tensor) -> int:
    """From the first element to the end of the last."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def has_memory(tensor: torch.Tensor) -> bool:
    """False after `storage.resize_(0)`, with which sharding and offloading libraries free a weight."""
    span = span_bytes(tensor)
    return not span or tensor.storage_offset() * tensor.itemsize + span <= tensor.untyped_storage().nbytes()


def sample_lines(tensor: torch.Tensor) -> list[memoryview]:
    """A Latin hypercube: one line at a random place in each of LINES equal bands of every axis.

    So a block of rows or columns that is two bands wide is always seen, and no periodic pattern aliases with the
    sample. Zeros survive scaling and masked training, so for each all-zero line a nonzero one is added.
    """
    if not tensor.is_cpu or not (span := span_bytes(tensor)):
        return []
    address, strides = tensor.data_ptr(), [stride * tensor.itemsize for stride in tensor.stride()]
    memory = memoryview((ctypes.c_char * span).from_address(address)).cast("B")
    if span <= WHOLE_BYTES:
        return [memory]

    def line(index: tuple[int, ...]) -> memoryview:
        offset = sum(place * stride for place, stride in zip(index, strides, strict=True))
        start = offset - (address + offset) % LINE_BYTES
        return memory[max(start, 0) : start + LINE_BYTES]

    lines = list(map(line, zip(*(_spread(size, LINES) for size in tensor.shape), strict=True)))
    blank = sum(not bytes(one).strip(b"\x00\x80") for one in lines)  # 0x80 is the sign of -0.0
    return lines + list(map(line, _nonzero_indices(tensor, blank)))


def _spread(size: int, count: int) -> list[int]:
    """Pick one index below `size` from each of `count` equal bands, in random order."""
    return [(band * size + _random.randrange(size)) // count for band in _random.sample(range(count), count)]


def _nonzero_indices(tensor: torch.Tensor, count: int) -> list[tuple[int, ...]]:
    """Goes one axis at a time, since `nonzero` of a whole weight would take four times its memory."""
    if not count or not tensor.dim():
        return [()] * count
    live = (tensor.any(tuple(range(1, tensor.dim()))) if tensor.dim() > 1 else tensor).nonzero()[:, 0]
    if not len(live):
        return []
    rows = live[_spread(len(live), count)].tolist()
    return [(row, *rest) for row in rows for rest in _nonzero_indices(tensor[row], 1)]
