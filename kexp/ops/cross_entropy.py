import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from kexp.ops.cases import softmax_cases
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments, Counts, Op, row_peak
from kexp.records import Case, Shape


def cross_entropy(logits: torch.Tensor, target: torch.Tensor, ignore_index: int) -> torch.Tensor:
    rows = logits.reshape(-1, logits.shape[-1])
    return F.cross_entropy(rows, target.reshape(-1), ignore_index=ignore_index, reduction="none").view(target.shape)


def by_logsumexp(logits: torch.Tensor, target: torch.Tensor, ignore_index: int) -> torch.Tensor:
    ignored, peak = target == ignore_index, logits.amax(-1, keepdim=True).float()
    picked = logits.gather(-1, target.masked_fill(ignored, 0).unsqueeze(-1)) - peak
    return ((logits - peak).exp_().sum(-1).log_() - picked.squeeze(-1)).masked_fill_(ignored, 0).to(logits.dtype)


def reference(logits: np.ndarray, target: np.ndarray, ignore_index: int) -> np.ndarray:
    ignored, shifted = target == ignore_index, logits - logits.max(-1, keepdims=True)
    picked = np.take_along_axis(shifted, np.where(ignored, 0, target)[..., None], -1)[..., 0]
    return np.where(ignored, 0.0, np.log(np.exp(shifted).sum(-1)) - picked)


def scale(arguments: Arguments, outputs: Sequence[np.ndarray], precision: float) -> list[np.ndarray]:
    """A small loss is the logarithm of a sum near 1, or the difference of two terms as large as the top logit."""
    logits, target, ignore_index = arguments
    top = row_peak(logits.max(-1, keepdims=True))[..., 0]
    return [np.where(target == ignore_index, 0.0, np.maximum(np.abs(outputs[0]), precision * (1 + top)))]


def _confident(sampler: Sampler, shape: Shape, target: torch.Tensor) -> torch.Tensor:
    """The target's probability is from 0.8 to 0.9995, as late in training, where 1 - p has few digits of p."""
    lead = math.log(shape[-1]) + torch.linspace(2, 8, target.numel()).view(*target.shape, 1)
    return sampler.normal(shape).scatter_(-1, target[..., None], lead).to(sampler.dtype)


def inputs(sampler: Sampler, shape: Shape, ignore_index: int, ignored_share: float) -> Arguments:
    target = torch.randint(shape[-1], shape[:-1], generator=sampler.generator)
    target.view(-1)[1:2], target.view(-1)[2:3] = 0, shape[-1] - 1
    ignored = sampler.uniform(shape[:-1]) < ignored_share
    ignored.view(-1)[:1] &= ignored_share == 1  # so that a single row has a loss to check
    logits = _confident(sampler, shape, target) if sampler.values == "confident" else sampler.data(shape)
    return logits, target.masked_fill(ignored, ignore_index), ignore_index


def cases(shape: Shape) -> list[Case]:
    width = shape[-1]
    return [
        Case("all_ignored", (5, width), options={"ignored_share": 1.0}),
        Case("half_ignored", (16, 37), options={"ignored_share": 0.5}),
        Case("ignores_a_class", (7, width), options={"ignore_index": 0}),
        Case("confident", (7, width), "confident"),
        *softmax_cases(shape),
    ]


OP = Op(
    formula="log(sum(exp(logits))) - logits[target], and 0 where target is ignore_index",
    baseline=cross_entropy,
    reference=reference,
    inputs=inputs,
    cases=cases,
    counts=lambda shape, **options: Counts(
        4 * math.prod(shape),
        math.prod(shape) + 2 * math.prod(shape[:-1]),
        math.prod(shape[:-1]),
        eager_elements_moved=2 * math.prod(shape),
    ),
    scale=scale,
    careful=lambda logits, *rest: cross_entropy(logits.float(), *rest).to(logits.dtype),  # eager saves rounded logs
    rewrites=(by_logsumexp,),
)
