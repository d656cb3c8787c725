"""Other weights for a problem, which show the faults that its own would hide."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kexp.ops.inputs import Sampler
from kexp.user.problem.variations import is_continuous

SMALL_VARIANCE = 1e-4  # small enough for a norm's eps to matter


def varied_weights(
    own: Sequence[torch.Tensor], sampler: Sampler, accepts: Callable[[Sequence[Any]], bool], names: Sequence[str]
) -> list[torch.Tensor]:
    """Sample weights of similar magnitude, with random signs if the model accepts that. Variances stay positive."""
    for signed, variance in ((True, 1 if sampler.values == "normal" else SMALL_VARIANCE), (True, 1), (False, 1)):
        weights = [
            _weight(weight, sampler, signed and "var" not in name) for weight, name in zip(own, names, strict=True)
        ]
        weights = [x * variance if name.endswith("running_var") else x for x, name in zip(weights, names, strict=True)]
        if accepts(weights):
            return weights
    return list(own)


def amplified_weights(
    own: Sequence[torch.Tensor],
    sampler: Sampler,
    accepts: Callable[[Sequence[Any]], bool],
    names: Sequence[str],
    layers: Sequence[int],
) -> list[torch.Tensor]:
    """Sample weights that carry a signal through a deep network, so that a fault in its first layers shows.

    The weights at `layers` are raised to He's scale. A batch norm gets a small variance, and a weight that offsets it.
    """
    weights = {name: _weight(x, sampler, "var" not in name) for name, x in zip(names, own, strict=True)}
    for name in (names[place] for place in layers):
        gain = float(weights[name].float().norm()) / len(weights[name]) ** 0.5  # of an average output
        if 0 < gain < 2**0.5:
            weights[name] = weights[name] * (2**0.5 / gain)
    for name in names:
        if name.endswith("running_var") and (scale := f"{name.removesuffix('running_var')}weight") in weights:
            weights[name], weights[scale] = weights[name] * SMALL_VARIANCE, weights[scale] * SMALL_VARIANCE**0.5
    return list(weights.values()) if accepts(list(weights.values())) else list(own)


def _weight(own: torch.Tensor, sampler: Sampler, signed: bool) -> torch.Tensor:
    if not (own.is_floating_point() and own.numel()):
        return own
    if (own == own.flatten()[0]).all():  # the ones and zeros that a norm starts with hide a kernel that ignores them
        noise = sampler.normal(own.shape) if signed else sampler.uniform(own.shape)
        return own + noise * (float(own.flatten()[0].abs()) or 1)
    return own * (0.5 + sampler.uniform(own.shape)) if is_continuous(own) else own
