"""Further inputs for a problem, inside the domain that its own inputs and its model reveal."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from kexp.ops.inputs import Sampler

Variation = Callable[[torch.Tensor], torch.Tensor]

MAX_LEVELS = 3  # a tensor with no more distinct values is a mask or a set of labels
SAMPLE = 4096  # elements sampled for a first count of distinct values
MAX_SPIKE = 1e6  # its fourth power fits float32
OUTLIER = 3e19  # its square does not


def _signed(x: torch.Tensor) -> torch.Tensor:
    """Standardise the nonzero values. It is elementwise and keeps zeros, so a matrix keeps its structure."""
    free = x.isfinite() & (x != 0)
    count = int(free.count_nonzero())
    if count < 2:
        return -x
    centred = x - x.where(free, 0).sum() / count  # selecting the values would take ten times as long
    return torch.where(free, centred / (centred.where(free, 0).norm(dtype=torch.float64) / (count - 1) ** 0.5), x)


def _row_scales(x: torch.Tensor) -> torch.Tensor:
    """Give each sample its own scale, from 0.03 to 30."""
    if x.dim() < 2 or _is_symmetric(x):
        return 3 * x
    return x * torch.logspace(-1.5, 1.5, len(x)).view(-1, *[1] * (x.dim() - 1))


def _very_negative(x: torch.Tensor) -> torch.Tensor:
    """Shift values far below zero, and every second sample twice as far, so that their exponentials underflow."""
    depth = 1 if x.dim() < 2 or _is_symmetric(x) else 1 + torch.arange(len(x)).view(-1, *[1] * (x.dim() - 1)) % 2
    return _signed(x) - 200 * depth * (x != 0)


def _spiked(x: torch.Tensor, sign: int, power: float, signed: bool) -> torch.Tensor:
    """Make the first and last elements dominate, so that a sum or a maximum over any axes shows if one is dropped."""
    values = (_signed(x) if signed else x).flatten().clone()
    ends = values[[0, -1]]
    spikes = sign * min(x.numel() ** power, MAX_SPIKE) * (1 + ends.abs())
    values[[0, -1]] = torch.where(ends.isfinite() & (ends != 0), spikes, ends)
    return values.view(x.shape)


def _outlier(x: torch.Tensor) -> torch.Tensor:
    """Set one element only: sums of many such values would cancel, and a saturating op would amplify the rounding."""
    values = x.flatten().clone()
    values[0] = OUTLIER if values[0].isfinite() and values[0] != 0 else values[0]
    return values.view(x.shape)


def _spikes(sign: int) -> tuple[Variation, ...]:
    return tuple(partial(_spiked, sign=sign, power=power, signed=kind) for kind in (True, False) for power in (1, 0.4))


# Each kind of values, as its variations in order of preference. An input takes the first that the model accepts.
VARIATIONS: dict[str, tuple[Variation, ...]] = {
    "signed": (_signed, lambda x: _signed(x) / 4),
    "row_scales": (lambda x: _row_scales(_signed(x)), _row_scales),
    "heavy_tailed": (lambda x: _signed(x) ** 5, lambda x: x**5),
    "small": (lambda x: _signed(x) / 300, lambda x: x / 300),
    "large": (lambda x: _signed(x) * 100, lambda x: x * 100, lambda x: _signed(x) * 8),
    "negative": (lambda x: -x.abs() - 3 * (x != 0),),
    "offset": (lambda x: _signed(x) + 1000 * (x != 0),),
    "very_negative": (_very_negative,),
    "spikes": _spikes(1),
    "negative_spikes": _spikes(-1),
    "outlier": (_outlier,),
}


def _is_symmetric(x: torch.Tensor) -> bool:
    return x.shape[-1] == x.shape[-2] and x.equal(x.mT)


def is_continuous(value: Any) -> bool:
    """Whether a value may be varied. Labels, indices, masks and scalars may not: only the problem samples those."""
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim()):
        return False
    sample = value.flatten()[:: value.numel() // SAMPLE | 1]
    few_levels = len(sample) > 2 * MAX_LEVELS and len(sample.unique()) <= MAX_LEVELS
    # A sample can miss all of a sparse matrix's entries, so confirm on the whole tensor.
    return not (few_levels and len(value.unique()) <= MAX_LEVELS) and not value.equal(value.round())


def _distribution_axis(x: torch.Tensor) -> int | None:
    """The axis along which the values are probabilities."""
    axes = [axis for axis in range(x.dim()) if x.shape[axis] > 1] if x.min() >= 0 else []
    return next((axis for axis in axes if (x.sum(axis) - 1).abs().max() < 1e-2), None)


def survives_cutting(value: Any) -> bool:
    """Whether a value stays in its domain when columns are dropped. Probabilities and symmetric matrices do not."""
    if not is_continuous(value):
        return True
    return _distribution_axis(value) is None and not (value.dim() > 1 and _is_symmetric(value))


def _options(x: torch.Tensor, sampler: Sampler) -> Sequence[Variation]:
    if (axis := _distribution_axis(x)) is not None:
        sharpness = 1 + 4 * sampler.uniform(())  # differs per input, or swapping two of them would go unnoticed
        return (lambda p: torch.softmax(sharpness * p.log(), axis),)
    return VARIATIONS[sampler.values]


def varied_inputs(own: Sequence[Any], sampler: Sampler, accepts: Callable[[Sequence[Any]], bool]) -> list[Any]:
    """All inputs varied at once if the model accepts that, and otherwise one after another as far as it does."""
    options = {index: _options(value.float(), sampler) for index, value in enumerate(own) if is_continuous(value)}
    boldest = [options[index][0](value.float()) if index in options else value for index, value in enumerate(own)]
    if accepts(boldest):
        return boldest
    inputs = list(own)
    for index, variations in options.items():
        tried = ([*inputs[:index], variation(own[index].float()), *inputs[index + 1 :]] for variation in variations)
        inputs = next(filter(accepts, tried), inputs)
    return inputs
