import numpy as np
import torch
import torch.nn.functional as F

from kexp.ops.cases import norm_cases
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Op, row_counts
from kexp.records import Shape


def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def by_vector_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return (x * norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()).mul_(weight).to(x.dtype)


def reference(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def inputs(sampler: Sampler, shape: Shape, eps: float) -> Arguments:
    return sampler.data(shape), sampler.weight(shape[-1:]), eps


OP = Op(
    formula="x / sqrt(mean(x^2) + eps) * weight",
    baseline=rmsnorm,
    reference=reference,
    inputs=inputs,
    cases=lambda shape: norm_cases(shape, ("weight",)),
    counts=row_counts(flops=4, vectors=1, eager=7),
    rewrites=(by_vector_norm,),
)
