import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from kexp.ops import layernorm
from kexp.ops.cases import norm_cases
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Counts, Op, row_peak
from kexp.records import Shape


def add_layernorm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + residual
    return F.layer_norm(total, total.shape[-1:], weight, bias, eps), total


def reference(
    x: np.ndarray, residual: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float
) -> tuple[np.ndarray, np.ndarray]:
    return layernorm.reference(x + residual, weight, bias, eps), x + residual


def scale(arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> list[np.ndarray]:
    return [*layernorm.scale((outputs[1], *arguments[2:]), outputs, precision), row_peak(outputs[1])]


def inputs(sampler: Sampler, shape: Shape, eps: float) -> Arguments:
    return sampler.data(shape), *layernorm.inputs(sampler, shape, eps)


def counts(shape: Shape, eps: float) -> Counts:
    size = math.prod(shape)
    return Counts(8 * size, 4 * size + 2 * shape[-1], 2 * size, eager_elements_moved=5 * size + 2 * shape[-1])


OP = Op(
    formula="layernorm(x + residual), x + residual",
    baseline=add_layernorm,
    reference=reference,
    inputs=inputs,
    cases=lambda shape: norm_cases(shape, ("weight", "bias"), ("residual", "weight", "bias")),
    counts=counts,
    scale=scale,
    careful=lambda x, residual, *rest: (layernorm.careful(x + residual, *rest), x + residual),
)
