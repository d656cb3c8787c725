import numpy as np
import torch
import torch.nn.functional as F

from kexp.ops.cases import mixed_cases, row_cases
from kexp.ops.op import Op, row_counts


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


def product_in_place(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate).mul_(up)


def reference(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    return gate / (1 + np.exp(-gate)) * up


OP = Op(
    formula="gate / (1 + exp(-gate)) * up",
    baseline=swiglu,
    reference=reference,
    inputs=lambda sampler, shape: (sampler.data(shape), sampler.data(shape)),
    cases=lambda shape: [*row_cases(shape), *mixed_cases((5, shape[-1]), ("up",))],
    counts=row_counts(flops=5, read=2, eager=5),
    summed=lambda shape: 1,
    rewrites=(product_in_place,),
)
