import numpy as np
import torch
import torch.nn.functional as F

from kexp.ops import rmsnorm
from kexp.ops.cases import norm_cases
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Op, row_counts
from kexp.records import Shape


def add_rmsnorm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + residual
    return F.rms_norm(total, total.shape[-1:], weight, eps), total


def by_vector_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + residual
    norm = torch.linalg.vector_norm(total, dim=-1, keepdim=True, dtype=torch.float32)
    return (total * norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()).mul_(weight).to(x.dtype), total


def reference(x: np.ndarray, residual: np.ndarray, weight: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray]:
    return rmsnorm.reference(x + residual, weight, eps), x + residual


def inputs(sampler: Sampler, shape: Shape, eps: float) -> Arguments:
    return sampler.data(shape), *rmsnorm.inputs(sampler, shape, eps)


OP = Op(
    formula="rmsnorm(x + residual), x + residual",
    baseline=add_rmsnorm,
    reference=reference,
    inputs=inputs,
    cases=lambda shape: norm_cases(shape, ("weight",), ("residual",)),
    counts=row_counts(flops=5, read=2, written=2, vectors=1, eager=10),
    rewrites=(by_vector_norm,),
)
