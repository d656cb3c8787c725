"""Rules for activations, norms and losses. Each is written in simpler PyTorch, which is traced in turn."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kexp.kernels.rowir.nodes import NotARowProgram
from kexp.kernels.rowir.tracer import RULES, Traced, apply, convert, count, index, rule

LOG2_E = 1 / math.log(2)
SELU = 1.6732632423543772, 1.0507009873554805  # its alpha and its scale
NO_REDUCTION, MEAN = 0, 1  # ATen's codes for a loss's `reduction`

# Activations

RULES.update(
    sigmoid=lambda x: (1 + (-x).exp()).reciprocal(),
    silu=lambda x: x / (1 + (-x).exp()),
    relu=lambda x: x.clamp_min(0),
    glu=lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
    relu6=lambda x: x.clamp(0, 6),
    hardtanh=lambda x, low=-1, high=1: x.clamp(low, high),
    hardsigmoid=lambda x: (x + 3).clamp(0, 6) * (1 / 6),
    hardswish=lambda x: x * ((x + 3).clamp(0, 6) * (1 / 6)),
    leaky_relu=lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    prelu=lambda x, slope: torch.where(x > 0, x, x * _per_channel(slope, x)),
    threshold=lambda x, limit, value: x.masked_fill(x <= limit, value),
    hardshrink=lambda x, limit=0.5: x.masked_fill(x.abs() <= limit, 0),
    softshrink=lambda x, limit=0.5: x - x.clamp(-limit, limit),
    selu=lambda x: elu(x, *SELU),
    celu=lambda x, alpha=1.0: elu(x, alpha, 1, 1 / alpha),
    log_sigmoid=lambda x: x.clamp_max(0) - (-x.abs()).exp().log1p(),
    special_ndtr=lambda x: apply("normal_cdf", x),
    xlogy=lambda x, y: torch.where((x == 0) & (y == y), 0, x * y.log()),
)


@rule()
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return x * apply("normal_cdf", x)
    slope = -2 * math.sqrt(2 / math.pi) * LOG2_E  # (1 + tanh(u)) / 2 is 1 / (1 + exp(-2 u))
    return x / (1 + (x * (x * x * (0.044715 * slope) + slope)).exp2())


@rule()
def rrelu(x: Tensor, low: float = 1 / 8, high: float = 1 / 3, train: bool = False, *_: Any) -> Tensor:
    if train:
        raise NotARowProgram("aten.rrelu is random in training mode")
    return torch.nn.functional.leaky_relu(x, (low + high) / 2)


@rule()
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    gap = torch.where(a == b, 0, (a - b).abs())  # equal infinities would give NaN
    return torch.maximum(a, b) + (-gap).exp().log1p()


@rule()
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, _times(x, scale), _times(_times(x, input_scale).expm1(), alpha * scale))


@rule()
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    scaled = _times(x, beta)
    return torch.where(scaled > threshold, x, _times(scaled.exp().log1p(), 1 / beta))


@rule()
def mish(x: Tensor) -> Tensor:
    """tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2), and rounds to 1 long before x is 20."""
    grown = x.clamp_max(20).exp()
    n = grown * (grown + 2)
    return x * (n / (n + 2))


@rule("dropout", "feature_dropout", "alpha_dropout")
def dropout(x: Tensor, share: float, train: bool) -> Tensor:
    if train and share:
        raise NotARowProgram("aten.dropout is random in training mode")
    return x.view(x.shape)


# Softmaxes and norms


@rule()
def softmax(x: Traced, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = convert(x, dtype, rounds=True)
    weights = _weights(x - x.amax(dim, True))
    return weights * weights.sum(dim, True).reciprocal()


@rule()
def log_softmax(x: Traced, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = convert(x, dtype, rounds=True)
    shifted = x - x.amax(dim, True)
    return shifted - _weights(shifted).sum(dim, True).log()


@rule()
def logsumexp(x: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
    peak = x.amax(dims, True)
    peak = peak.masked_fill(peak.isinf(), 0)
    result = _weights(x - peak).sum(dims, keepdim).log()
    return result + peak.view(result.shape)


@rule()
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    return affine(_standardised(x, _last_axes(x, shape, weight, bias), eps), weight, bias, x.dtype)


@rule()
def rms_norm(x: Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Tensor:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return affine(_over_rms(x, _last_axes(x, shape, weight), eps), weight, None, x.dtype)


@rule()
def group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    if x.shape[1] % groups:
        raise NotARowProgram(f"aten.group_norm cannot split {x.shape[1]} channels into {groups} groups")
    normal = _standardised(x.view(x.shape[0], groups, -1), [-1], eps).view(x.shape)
    return affine(normal, _per_channel(weight, x), _per_channel(bias, x), x.dtype)


def _channel_norm(
    dims: list[int], x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, measure: bool, _: float, eps: float
) -> Tensor:
    if measure and mean is not None:
        raise NotARowProgram("a batch or instance norm in training mode updates its running statistics")
    if measure:
        normal = _standardised(x, dims, eps)
    else:
        normal = (x - _per_channel(mean, x)) * _per_channel((variance + eps).rsqrt(), x)
    return affine(normal, _per_channel(weight, x), _per_channel(bias, x), x.dtype)


RULES.update(
    batch_norm=lambda x, *rest: _channel_norm([0, *range(2, x.dim())], x, *rest[:-1]),
    instance_norm=lambda x, *rest: _channel_norm([*range(2, x.dim())], x, *rest[:-1]),
)


@rule("linalg_vector_norm")
def vector_norm(x: Traced, order: float = 2, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x = convert(x, dtype, rounds=True)
    if order == 2:
        return x.square().sum(dims, keepdim).sqrt()
    if order == 1:
        return x.abs().sum(dims, keepdim)
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dims or (), keepdim)
    return (x.abs() ** order).sum(dims, keepdim) ** (1 / order)


RULES.update(
    norm=lambda x, order=2, *rest, **options: vector_norm(x, 2 if order is None else order, *rest, **options),
    frobenius_norm=lambda x, dims, keepdim=False: vector_norm(x, 2, dims, keepdim),
    dist=lambda a, b, order=2: vector_norm(a - b, order),
    pairwise_distance=lambda a, b, order=2, eps=1e-6, keepdim=False: vector_norm(a - b + eps, order, -1, keepdim),
)


@rule()
def cosine_similarity(a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Each side is normalised first, since the plain dot product leaves float32's range long before the result."""
    a, b = (x * x.norm(2, dim, True).clamp_min(eps).reciprocal() for x in torch.broadcast_tensors(a, b))
    return (a * b).sum(dim)


# Losses. PyTorch itself writes the others, such as the triplet loss and kl_div, in terms of the rules here.

RULES.update(
    mse_loss=lambda x, target, reduction=MEAN: reduced((x - target).square(), reduction),
    soft_margin_loss=lambda x, target, reduction=MEAN: reduced((-x * target).exp().log1p(), reduction),
)


@rule()
def huber_loss(x: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1.0) -> Tensor:
    gap = (x - target).abs()
    return reduced(torch.where(gap < delta, 0.5 * gap * gap, _times(gap - 0.5 * delta, delta)), reduction)


@rule()
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = MEAN, beta: float = 1.0) -> Tensor:
    gap = (x - target).abs()
    return reduced(torch.where(gap < beta, 0.5 / beta * gap * gap, gap - 0.5 * beta) if beta else gap, reduction)


@rule()
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Any = None, reduction: int = MEAN) -> Tensor:
    loss = (target - 1) * (-x).log1p().clamp_min(-100) - target * x.log().clamp_min(-100)
    return reduced(affine(loss, weight, None, x.dtype), reduction)


@rule()
def binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Any = None, positive: Any = None, reduction: int = MEAN
) -> Tensor:
    log_odds = torch.nn.functional.logsigmoid(x)
    loss = (1 - target) * x - (log_odds if positive is None else log_odds * ((positive - 1) * target + 1))
    return reduced(affine(loss, weight, None, x.dtype), reduction)


@rule()
def nll_loss_nd(x: Tensor, target: Tensor, weight: Any = None, reduction: int = MEAN, ignore: int = -100) -> Tensor:
    return _labelled(-_pick(x, target), x, target, weight, reduction, ignore)


@rule()
def cross_entropy_loss(
    x: Tensor, target: Tensor, weight: Any = None, reduction: int = MEAN, ignore: int = -100, smoothing: float = 0.0
) -> Tensor:
    dim = min(x.dim() - 1, 1)
    if weight is not None and (smoothing or target.is_floating_point()):
        raise NotARowProgram("aten.cross_entropy_loss has both class weights and soft labels")
    if target.is_floating_point():
        target = target * (1 - smoothing) + smoothing / count(x, dim) if smoothing else target
        return reduced(-(x.log_softmax(dim) * target).sum(dim), reduction)
    peak = x.amax(dim, True)
    log_total = _weights(x - peak).sum(dim).log()
    loss = log_total - (_pick(x, target) - peak.squeeze(dim))
    if smoothing:
        loss = (1 - smoothing) * loss + smoothing * (log_total - (x - peak).mean(dim))
    return _labelled(loss, x, target, weight, reduction, ignore)


@rule()
def multi_margin_loss(
    x: Tensor, target: Tensor, power: int = 1, margin: float = 1, weight: Any = None, reduction: int = MEAN
) -> Tensor:
    if weight is not None or x.dim() != 2:
        raise NotARowProgram("aten.multi_margin_loss has class weights, or no batch")
    losses = (margin - _pick(x, target)[:, None] + x).relu() ** power
    return reduced(losses.masked_fill(index(x, 1) == target[:, None], 0).mean(1), reduction)


def _weights(below_peak: Tensor) -> Tensor:
    """Compute exp with the cheaper exp2. The multiplication rounds no more than subtracting the maximum did."""
    return (below_peak * LOG2_E).exp2()


def _pick(x: Tensor, target: Tensor) -> Tensor:
    dim = min(x.dim() - 1, 1)
    return x.gather(dim, target.unsqueeze(dim)).squeeze(dim)


def _labelled(loss: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignore: int) -> Tensor:
    ignored = target == ignore
    share = torch.ones_like(loss) if weight is None else _pick(_per_channel(weight, x).expand(x.shape), target)
    loss = (loss if weight is None else loss * share).masked_fill(ignored, 0)
    return loss.sum() / share.masked_fill(ignored, 0).sum() if reduction == MEAN else reduced(loss, reduction)


def reduced(loss: Tensor, reduction: int) -> Tensor:
    return loss if reduction == NO_REDUCTION else loss.mean() if reduction == MEAN else loss.sum()


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _last_axes(x: Tensor, shape: Sequence[int], *weights: Tensor | None) -> list[int]:
    shapes = [x.shape[-len(shape) :], *(weight.shape for weight in weights if weight is not None)]
    if any(other != tuple(shape) for other in shapes):
        raise NotARowProgram(f"a norm over {tuple(shape)} does not fit its input or its weights")
    return list(range(-len(shape), 0))


def _over_rms(x: Tensor, dims: list[int], eps: float) -> Tensor:
    return x * (x.square().mean(dims, True) + eps).rsqrt()


def _standardised(x: Tensor, dims: list[int], eps: float) -> Tensor:
    return _over_rms(x - torch.ops.aten.mean(x, dims, True), dims, eps)


def _per_channel(weight: Any, x: Tensor) -> Any:
    return None if weight is None else weight.view(-1, *[1] * (x.dim() - 2))


def affine(x: Any, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    x = x if weight is None else x * weight
    return convert(x if bias is None else x + bias, dtype)
