from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from kexp.ops.cases import norm_cases
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Op, row_counts, row_peak
from kexp.records import Shape


def layernorm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> torch.Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def centred_in_place(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> torch.Tensor:
    centred = x - x.mean(-1, keepdim=True, dtype=torch.float32)
    variance = centred.square().mean(-1, keepdim=True)
    return torch.addcmul(bias, centred.mul_(variance.add_(eps).rsqrt_()), weight).to(x.dtype)


def careful(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> torch.Tensor:
    """On a CPU, eager sums the gradients of the weight and the bias in their own dtype."""
    return layernorm(x.float(), weight.float(), bias.float(), eps).to(x.dtype)


def reference(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float) -> np.ndarray:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


def scale(arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> list[np.ndarray]:
    """The mean cancels against x, so its rounding error reaches the output magnified by 1 / deviation."""
    x, weight, bias, eps = arguments
    cancelled = np.abs(x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * row_peak(weight)
    return [np.maximum(row_peak(outputs[0]), row_peak(bias)) + precision * row_peak(cancelled)]


def inputs(sampler: Sampler, shape: Shape, eps: float) -> Arguments:
    return sampler.data(shape), sampler.weight(shape[-1:]), sampler.weight(shape[-1:]), eps


OP = Op(
    formula="(x - mean(x)) / sqrt(var(x) + eps) * weight + bias",
    baseline=layernorm,
    reference=reference,
    inputs=inputs,
    cases=lambda shape: norm_cases(shape, ("weight", "bias")),
    counts=row_counts(flops=7, vectors=2),
    scale=scale,
    careful=careful,
    rewrites=(centred_in_place,),
)
