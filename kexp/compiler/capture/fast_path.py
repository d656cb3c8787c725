"""`nn.MultiheadAttention` leaves its fast path while it is traced, and its slow path has other strides."""

import traceback

from torch import Tensor, nn


def as_fast_path(output: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Restride the slow path's output to be batch-outermost, if the module would have taken the fast path."""
    code = nn.MultiheadAttention.forward.__code__
    caller = next((frame for frame, _ in traceback.walk_stack(None) if frame.f_code is code), None)
    if caller is None or "has_torch_function" not in caller.f_locals.get("why_not_fast_path", ""):
        return output, weights
    return output.transpose(0, 1).contiguous().transpose(0, 1), weights
