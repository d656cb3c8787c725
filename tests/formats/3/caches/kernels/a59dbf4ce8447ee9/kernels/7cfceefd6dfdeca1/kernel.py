"""softmax(q @ k.T * scale + mask) @ v in float32.

A 6x4 register tile; the online softmax takes 256 keys at a time.
"""

from pathlib import Path

import torch

from kexp.runtime import abi

_library = abi.load_library(Path(__file__).with_name("attention.cpp"))
_run = abi.function(_library, "run_attention")

DTYPE = torch.float32
KEY_BLOCK = 256
NO_MASK = (0, False, 0, 0, 0)


def _dense_rows(tensor):
    """The tensor and its outer strides. It is copied only if its last axis is not contiguous."""
    batch, head, token, last = tensor.stride()
    if last != 1:
        tensor = tensor.contiguous()
        batch, head, token, _ = tensor.stride()
    return tensor, batch, head, token


def kernel(q, k, v, mask, is_causal, scale, token_major=False):
    """The result lies in memory as (B, S, H, D) where q does, as in PyTorch, or if `token_major` asks for it."""
    try:
        batch, heads, queries, size = q.shape
        _, shared_heads, keys, value_size = v.shape
        if (
            k.shape != (batch, shared_heads, keys, size)
            or v.shape[0] != batch
            or not (heads and shared_heads and keys and size and value_size)
            or heads % shared_heads
            or not (q.dtype is k.dtype is v.dtype is DTYPE)
        ):
            return NotImplemented
        mask_arguments = NO_MASK
        if mask is not None:
            if is_causal or mask.dim() < 2 or mask.dtype not in (torch.bool, DTYPE):
                return NotImplemented
            if mask.shape[-1] != keys or mask.stride(-1) != 1:
                mask = mask.expand(*mask.shape[:-1], keys).contiguous()
            mask = mask.expand(batch, heads, queries, keys)
            mask_arguments = (mask.data_ptr(), mask.dtype is torch.bool, *mask.stride()[:3])
    except (AttributeError, ValueError, RuntimeError):  # no tensor, other axes, or a mask that does not broadcast
        return NotImplemented
    q, q_batch, q_head, q_token = _dense_rows(q)
    k, k_batch, k_head, k_token = _dense_rows(k)
    v, v_batch, v_head, v_token = _dense_rows(v)
    if token_major or 0 < q_head < q_token:
        out_head, out_token = value_size, heads * value_size
    else:
        out_head, out_token = queries * value_size, value_size
    out_batch = heads * queries * value_size
    out = q.new_empty_strided((batch, heads, queries, value_size), (out_batch, out_head, out_token, 1))
    if batch and queries:
        _run(
            q.data_ptr(), q_batch, q_head, q_token,
            k.data_ptr(), k_batch, k_head, k_token,
            v.data_ptr(), v_batch, v_head, v_token,
            out.data_ptr(), out_batch, out_head, out_token,
            *mask_arguments,
            batch, heads, heads // shared_heads, queries, keys, size, value_size,
            is_causal, size**-0.5 if scale is None else scale, KEY_BLOCK, torch.get_num_threads(),
        )
    return out
