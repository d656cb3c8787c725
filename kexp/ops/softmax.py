import numpy as np
import torch

from kexp.ops.cases import softmax_cases
from kexp.ops.op import Op, row_counts


def softmax(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, -1)


def exp_in_place(x: torch.Tensor) -> torch.Tensor:
    weights = (x - x.amax(-1, keepdim=True).float()).exp_()
    return weights.div_(weights.sum(-1, keepdim=True)).to(x.dtype)


def reference(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


OP = Op(
    formula="exp(x - max(x)) / sum(exp(x - max(x)))",
    baseline=softmax,
    reference=reference,
    inputs=lambda sampler, shape: (sampler.data(shape),),
    cases=softmax_cases,
    counts=row_counts(flops=5),
    rewrites=(exp_in_place,),
)
