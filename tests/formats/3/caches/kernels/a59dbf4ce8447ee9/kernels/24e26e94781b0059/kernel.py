# linear: x @ weight.T + bias
# A 6x4 register tile, blocks of 264 rows by 512 along K; threads split the columns.

import ctypes
from pathlib import Path

import torch

from kexp.runtime import abi

_library = abi.load_library(Path(__file__).with_name("gemm.cpp"))
_packed_size = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(("packed_size", _library))
_pack_weight = abi.function(_library, "pack_weight")
_run_linear = abi.function(_library, "run_linear")

DTYPE = torch.float32
BLOCK_ROWS, BLOCK_DEPTH, SPLIT_ROWS = 264, 512, False


def _readable(weight, transposed):
    """The weight and its strides along N and K. It is copied only if neither of them is 1."""
    outer, inner = weight.stride()
    if outer != 1 and inner != 1:
        weight, outer, inner = weight.contiguous(), weight.shape[1], 1
    return (weight, inner, outer) if transposed else (weight, outer, inner)


def _packer(transposed):
    def pack(weight):
        n, k = reversed(weight.shape) if transposed else weight.shape
        weight, n_stride, k_stride = _readable(weight, transposed)
        panels = abi.allocate(_packed_size(n, k))
        _pack_weight(panels.data_ptr(), weight.data_ptr(), n, k, n_stride, k_stride, torch.get_num_threads())
        return panels

    return pack


_linear_weights = abi.PackedWeights(_packer(transposed=False))


def linear(x, weight, bias):
    try:
        n, k = weight.shape
        *leading, depth = x.shape
        shape = (*leading, n)
        if (
            depth != k
            or not (n and k)
            or x.dtype is not DTYPE
            or weight.dtype is not DTYPE
            or (bias is not None and (bias.shape != (n,) or bias.dtype is not DTYPE))
        ):
            return NotImplemented
    except (AttributeError, ValueError):  # no tensor, or one with other axes
        return NotImplemented
    out = x.new_empty(*shape)
    m = x.numel() // k
    if not m:
        return out
    x = x.contiguous()
    if bias is not None:
        bias = bias.contiguous()
    panels, n_stride, k_stride = _linear_weights.get(weight), 0, 0
    if panels is None:
        panels, n_stride, k_stride = _readable(weight, transposed=False)
    _run_linear(
        x.data_ptr(), panels.data_ptr(), m, n, k, n_stride, k_stride,
        BLOCK_ROWS, BLOCK_DEPTH, SPLIT_ROWS, torch.get_num_threads(),
        0 if bias is None else bias.data_ptr(), out.data_ptr(),
    )
    return out


kernel = linear
