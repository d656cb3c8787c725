"""Tells a fault from rounding where a model is ill-conditioned, by measuring eager's own error there."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from kexp.bench.budget import EAGER_ERRORS, Wrong
from kexp.models.compare import is_special, named_values, relative_error
from kexp.models.loading import twin
from kexp.models.stress import Skipped, StressCase
from kexp.ops.problem.reference import in_float64

NOISY_RUNS = 4  # one near tie can decide a whole error, and then a single run of eager may be lucky
MAX_EAGER_ERROR = 0.1  # beyond this, a multiple of it would let a missing branch through

Tensors = dict[str, torch.Tensor]


class _Rounding(TorchFunctionMode):
    """Moves each new tensor's values by up to one unit in the last place, as another order of sums would."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x = func(*args, **kwargs or {})
        if type(x) is not torch.Tensor or not x.is_floating_point() or x.layout is not torch.strided or x.is_nested:
            return x
        given = {id(arg.untyped_storage()) for arg in args if torch.is_tensor(arg) and arg.layout is torch.strided}
        if x._is_view() or id(x.untyped_storage()) in given:
            return x
        noise = torch.rand(x.shape, generator=self._generator).to(x.device).sub_(0.5) * torch.finfo(x.dtype).eps
        # Integers are exact in any order, and among them are masks and positions.
        return torch.empty_like(x).copy_(x.where(x == x.round(), x + x * noise))


class Conditioning:
    """Eager's own error on one case. Each further run is made only once a mismatch asks for it."""

    def __init__(self, case: StressCase, eager: nn.Module) -> None:
        self._case, self._eager = case, eager
        self._noisy: dict[int, Tensors] = {}
        self.eager_error: float | None = None  # the largest that has excused a mismatch

    def confirm(self, name: str, got: torch.Tensor, eager: torch.Tensor, limit: float) -> float:
        """The error of `got`, against float64 if it can be had. Raises `Wrong` or `Skipped`."""
        exact = self._exact.get(name)
        reference = eager if exact is None or exact.shape != eager.shape else exact.to(eager)
        sound = ~is_special(eager) | (is_special(reference) & (reference is not eager))  # where eager did not overflow
        reference = eager.where(is_special(eager), reference)

        def error(values: torch.Tensor | None, against: torch.Tensor) -> float:
            if values is None or values.shape != eager.shape:
                return math.inf
            return relative_error(values[sound], against[sound])

        own = error(eager, reference)
        if own > MAX_EAGER_ERROR and error(got, reference) > limit and eager.dtype is torch.float32:
            reference, own = eager, 0.0  # in float64 it may be another model, with other random numbers or another eps
        ours, runs = error(got, reference), self._noisy_runs()
        while ours > max(limit, EAGER_ERRORS * own) or (ours > limit and own > MAX_EAGER_ERROR):
            if own > MAX_EAGER_ERROR:
                raise Skipped(f"rounding alone moves eager's {name} by {own:.2g} of its size")
            if (run := next(runs, None)) is None:
                against = "eager" if reference is eager else "float64"
                allowed = f"eager's own is {own:.2g}, and the tolerance is {limit:g}"
                raise Wrong("value", f"{name} has a relative error of {ours:.2g} against {against}; {allowed}")
            own = max(own, error(run.get(name), reference))
        self.eager_error = max(self.eager_error or 0.0, own)
        return ours

    @cached_property
    def _exact(self) -> Tensors:
        """Weights are widened one call at a time, so there is never a float64 copy of the model."""
        module, found = twin(self._eager), Tensors()

        def run() -> tuple[torch.Tensor, ...]:
            found.update(_tensors(self._case.play(module)))
            return (torch.zeros(()),)

        try:
            in_float64(run)
        except Exception:
            return {}
        return found

    def _noisy_runs(self) -> Iterator[Tensors]:
        for seed in range(NOISY_RUNS):
            if seed not in self._noisy:
                module = twin(self._eager)
                try:
                    with _Rounding(seed):
                        self._noisy[seed] = _tensors(self._case.play(module))
                except Exception:
                    continue
            yield self._noisy[seed]


def _tensors(output: Any) -> Tensors:
    return {name: value for name, value in named_values(output) if isinstance(value, torch.Tensor)}
