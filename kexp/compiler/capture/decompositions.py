"""Losses, whole-tensor reductions and a layer norm over several axes, as the plain calls that row kernels fuse.

The tracer records these in place of the model's call, on a large float32 tensor on the CPU. Each holds at any size, and
returns `NotImplemented`, before it computes anything, for options that it does not cover.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kexp.compiler.ir import leaves

MIN_ELEMENTS, MIN_WIDTH = 1 << 16, 32  # under these, torch's one call is as fast


def decomposition_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """Call it with no tracer active, so that the example's sizes choose without becoming guards."""
    if (decomposed := _DECOMPOSITIONS.get(function)) is None or not args or not isinstance(x := args[0], Tensor):
        return None
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if x.is_nested or x.layout is not torch.strided or x.dim() < 2 or x.numel() < MIN_ELEMENTS:
        return None
    if x.shape[-1] < MIN_WIDTH or not all(each.is_cpu for each in tensors):
        return None
    if any(each.dtype is not torch.float32 for each in (tensors[:1] if function is F.cross_entropy else tensors)):
        return None
    given = {name: value for name, value in kwargs.items() if value is not None}
    try:
        inspect.signature(decomposed).bind(*args, **given)
    except TypeError:
        return None
    return functools.partial(decomposed, *args, **given)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 < value < 1e30  # in float32 too, and so is its reciprocal


def _sum(x: Tensor) -> Tensor:
    return x.sum(-1, True).sum()


def _mean(x: Tensor) -> Tensor:
    return _sum(x) / x.numel()


def _norm(x: Tensor, p: Any = "fro", *, keepdim: bool = False) -> Any:
    if keepdim or isinstance(p, Tensor) or p not in ("fro", 1, 2):
        return NotImplemented
    order = 2 if p == "fro" else p
    return torch.linalg.vector_norm(torch.linalg.vector_norm(x, order, -1, True), order)


def _loss(of_difference: Callable[[Tensor], Tensor], x: Tensor, target: Tensor, *, reduction: str) -> Any:
    if reduction not in ("mean", "sum") or x.shape != target.shape:
        return NotImplemented
    return (_mean if reduction == "mean" else _sum)(of_difference(x - target))


def _huber(difference: Tensor, delta: float, divides: bool = False) -> Tensor:
    """Dividing by delta comes first, or the product could overflow or underflow."""
    inner = (size := difference.abs()).clamp(max=delta)
    return (inner / delta if divides else inner) * (size - 0.5 * inner)


def _huber_loss(x: Tensor, target: Tensor, *, reduction: str, delta: float) -> Any:
    if not _is_positive(delta):
        return NotImplemented
    return _loss(lambda difference: _huber(difference, delta), x, target, reduction=reduction)


def _smooth_l1_loss(x: Tensor, target: Tensor, *, reduction: str, beta: float) -> Any:
    if not _is_positive(beta):
        return NotImplemented
    return _loss(lambda difference: _huber(difference, beta, divides=True), x, target, reduction=reduction)


def _kl_div(x: Tensor, target: Tensor, *, reduction: str, log_target: bool) -> Any:
    if reduction not in ("batchmean", "sum") or log_target or x.shape != target.shape:
        return NotImplemented
    total = _sum(torch.xlogy(target, target) - target * x)
    return total / x.shape[0] if reduction == "batchmean" else total


def _triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    margin: float,
    p: float,
    eps: float,
    swap: bool,
    reduction: str,
) -> Any:
    if reduction != "mean" or swap or p != 2 or not (_is_positive(margin) and _is_positive(eps)):
        return NotImplemented
    if not anchor.shape == positive.shape == negative.shape:
        return NotImplemented
    near, far = (torch.linalg.vector_norm(anchor - other + eps, 2, -1, True) for other in (positive, negative))
    return (margin + near - far).clamp(min=0).mean()


def _cross_entropy(x: Tensor, target: Tensor, *, ignore_index: int, reduction: str, label_smoothing: float) -> Any:
    if x.dim() != 2 or target.dim() != 1 or target.dtype is not torch.int64 or label_smoothing:
        return NotImplemented
    return F.nll_loss(x.log_softmax(-1), target, ignore_index=ignore_index, reduction=reduction)


def _layer_norm(x: Tensor, shape: Any, *, eps: float, weight: Tensor | None = None, bias: Tensor | None = None) -> Any:
    if not isinstance(shape, tuple | list) or not 2 <= len(shape) <= x.dim():
        return NotImplemented
    shapes = [x.shape[-len(shape) :], *(each.shape for each in (weight, bias) if each is not None)]
    if any(tuple(each) != tuple(shape) for each in shapes):
        return NotImplemented
    rows, vectors = x.flatten(-len(shape)), [each if each is None else each.flatten() for each in (weight, bias)]
    return F.layer_norm(rows, rows.shape[-1:], vectors[0], vectors[1], eps).view(x.shape)


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.sum, Tensor.sum), _sum),
    **dict.fromkeys((torch.mean, Tensor.mean), _mean),
    **dict.fromkeys((torch.norm, Tensor.norm), _norm),
    F.l1_loss: functools.partial(_loss, Tensor.abs),
    F.mse_loss: functools.partial(_loss, Tensor.square),
    F.huber_loss: _huber_loss,
    F.smooth_l1_loss: _smooth_l1_loss,
    F.kl_div: _kl_div,
    F.triplet_margin_loss: _triplet_margin_loss,
    F.cross_entropy: _cross_entropy,
    F.layer_norm: _layer_norm,
}
