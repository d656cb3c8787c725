import dataclasses

import numpy as np
import torch

from kexp.ops import rope
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments
from kexp.records import Shape


def rope_interleaved(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def reference(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    columns = np.arange(x.shape[-1])
    return x * cos + x[..., columns ^ 1] * np.where(columns % 2, 1.0, -1.0) * sin


def inputs(sampler: Sampler, shape: Shape, *, per_sample: bool = False) -> Arguments:
    table = rope.angles(sampler, shape, per_sample).repeat_interleave(2, -1)
    return sampler.data(shape), table.cos().to(sampler.dtype), table.sin().to(sampler.dtype)


OP = dataclasses.replace(
    rope.OP,
    formula="x * cos + (-x[1], x[0], -x[3], x[2], ...) * sin",
    baseline=rope_interleaved,
    reference=reference,
    inputs=inputs,
    rewrites=(),
)
