"""Distinguishes a bug from rounding where a model is ill-conditioned, by measuring eager's own error there."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from kexp.bench.tolerance import EAGER_ERRORS, Wrong
from kexp.models.accuracy.compare import is_special, named_values, reject, relative_error
from kexp.models.accuracy.stress import Skipped
from kexp.models.sources.loading import twin
from kexp.runtime.modes import all_keywords
from kexp.user.problem.reference import Float64Mode

NOISY_RUNS = 8  # one near tie can decide a whole error, and then a single run of eager may be lucky
MAX_EAGER_ERROR = 0.1  # beyond this, a multiple of it would let a missing branch through

Tensors = dict[str, torch.Tensor]


class Suspect(Wrong):
    """A mismatch where the model magnifies rounding. Eager's own error there can vary a hundredfold between runs."""


class _Rounding(TorchFunctionMode):
    """Perturbs each new tensor's values by up to one ulp, as a different summation order would."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x = func(*args, **all_keywords(func, kwargs))
        if type(x) is not torch.Tensor or not x.is_floating_point() or x.layout is not torch.strided or x.is_nested:
            return x
        given = {id(arg.untyped_storage()) for arg in args if torch.is_tensor(arg) and arg.layout is torch.strided}
        if x._is_view() or id(x.untyped_storage()) in given:
            return x
        noise = torch.rand(x.shape, generator=self._generator).to(x.device).sub_(0.5) * torch.finfo(x.dtype).eps
        # Integers are exact in any order, and among them are masks and positions.
        return torch.empty_like(x).copy_(x.where(x == x.round(), x + x * noise))


class Conditioning:
    """Eager's own error on the one input that `play` runs. The extra runs are made lazily, only after a mismatch."""

    def __init__(self, play: Callable[[nn.Module], Any], eager: nn.Module) -> None:
        self._play, self._eager = play, eager
        self._noisy: dict[int, Tensors] = {}
        self.eager_error: float | None = None  # the largest that has excused a mismatch

    def insist(self, name: str, got: torch.Tensor, eager: torch.Tensor, limit: float) -> float:
        """Return the error of `got` on an ordinary input, against float64 if the model runs in it. Raises `Wrong`.

        As for an op, eager's own error excuses a multiple of itself, but never more than half of the dtype's digits.
        """
        exact = self._exact.get(name) if eager.is_floating_point() else None
        if exact is None or exact.shape != eager.shape:
            return reject(name, got, eager, limit)
        ours, own = (relative_error(values, exact.to(eager)) for values in (got, eager))
        if not ours <= max(limit, min(EAGER_ERRORS * own, math.sqrt(torch.finfo(eager.dtype).eps))):
            allowed = f"eager's own is {own:.2g}, and the tolerance is {limit:g}"
            raise Wrong("value", f"{name} has a relative error of {ours:.2g} against float64; {allowed}")
        self.eager_error = max(self.eager_error or 0.0, own)
        return ours

    def confirm(self, name: str, got: torch.Tensor, eager: torch.Tensor, limit: float) -> float:
        """The same for a stress case, where eager's own error varies from run to run. May also raise `Skipped`."""
        exact = self._exact.get(name)
        if exact is None or exact.shape != eager.shape:
            reference, overflowed = eager, is_special(eager)
        else:
            reference = exact.to(eager)
            overflowed = is_special(eager) & ~eager.isclose(reference, equal_nan=True)

        def error(values: torch.Tensor) -> float:
            if values.shape != eager.shape:
                return math.inf
            return relative_error(values.masked_fill(overflowed, 0), reference.masked_fill(overflowed, 0))

        ours, own = error(got), error(eager)
        if ours > limit and own > MAX_EAGER_ERROR and eager.dtype is torch.float32:
            reference = eager  # in float64 it may be another model, with other random numbers or another eps
            ours, own = error(got), 0.0
        for noisy_error in chain([own], map(error, self._noisy_values(name))):
            own = max(own, noisy_error)
            if ours > limit and own > MAX_EAGER_ERROR:
                raise Skipped(f"rounding alone moves eager's {name} by {own:.2g} of its size")
            if ours <= max(limit, EAGER_ERRORS * own):
                self.eager_error = max(self.eager_error or 0.0, own)
                return ours
        against = "eager" if reference is eager else "float64"
        allowed = f"eager's own is {own:.2g}, and the tolerance is {limit:g}"
        verdict = Suspect if EAGER_ERRORS * own > limit else Wrong
        raise verdict("value", f"{name} has a relative error of {ours:.2g} against {against}; {allowed}")

    @cached_property
    def _exact(self) -> Tensors:
        """Weights are widened one call at a time, so there is never a float64 copy of the model."""
        return self._run(Float64Mode())

    def _noisy_values(self, name: str) -> Iterator[torch.Tensor]:
        for seed in range(NOISY_RUNS):
            if seed not in self._noisy:
                self._noisy[seed] = self._run(_Rounding(seed))
            if name in self._noisy[seed]:
                yield self._noisy[seed][name]

    def _run(self, mode: TorchFunctionMode) -> Tensors:
        """Return the outputs under `mode`, or none if that fails. Runs a `twin`, so the model caches nothing."""
        module = twin(self._eager)
        try:
            with mode:
                output = self._play(module)
        except Exception:
            return {}
        return {name: value for name, value in named_values(output) if isinstance(value, torch.Tensor)}
