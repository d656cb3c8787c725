"""Packs a weight for a C++ GEMM or convolution, with the functions that the kernel's own library exports."""

import array
import ctypes
from collections.abc import Sequence

import torch

from kexp.runtime import native, packed


def pack_panels(
    library: ctypes.CDLL, matrix: torch.Tensor, precision: str = "exact", smoothing: torch.Tensor | None = None
) -> torch.Tensor:
    """`matrix` is NxK. In int8 it is divided by `smoothing`, which has K float32 factors."""
    matrix = matrix.bfloat16() if precision == "bfloat16" else matrix
    if precision == "int8" or 1 not in matrix.stride():
        matrix = matrix.contiguous()
    described, last = (matrix.data_ptr(), *matrix.shape, *matrix.stride(), torch.get_num_threads()), []
    if smoothing is not None:
        smoothing = smoothing.contiguous()
        last = [smoothing.data_ptr()]
    elif hasattr(library, "storage_of"):  # kexp 0.1 packed a weight only in its own type
        last = [_call(library, "storage_of", *described)]
    panels = packed.allocate(_call(library, "packed_size", *matrix.shape, *last))
    native.function(library, "pack_weight")(panels.data_ptr(), *described, *last)
    return panels


def pack_filters(
    library: ctypes.CDLL,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    is_transposed: bool,
    weight: torch.Tensor,
) -> torch.Tensor:
    """A convolution's weight, with its geometry. `padding` is that at the start of each axis."""
    sides, axes = (len(weight), weight.shape[1] * groups), zip(weight.shape[2:], stride, padding, dilation, strict=True)
    geometry = array.array("q", (*(sides if is_transposed else sides[::-1]), groups))  # as in filters.h
    for axis in (*[(1, 1, 0, 1)] * (3 - len(stride)), *axes):
        geometry.extend((*axis, is_transposed))
    weight, described = weight.contiguous(), geometry.buffer_info()[0]
    panels = packed.allocate(_call(library, "packed_size", described))
    native.function(library, "pack_weight")(panels.data_ptr(), weight.data_ptr(), described, torch.get_num_threads())
    return panels


def layout_of(library: ctypes.CDLL) -> int:
    """The packed size of a 1x1 weight, which tells the layouts of one tile on different instruction sets apart."""
    return _call(library, "packed_size", 1, 1, 0)


def _call(library: ctypes.CDLL, name: str, *integers: int) -> int:
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(integers)))((name, library))(*integers)
