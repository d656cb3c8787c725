"""Checks a changed model against eager on inputs that tuning never saw, and that its kernels really ran."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import nn

from kexp.bench import settings
from kexp.bench.budget import Wrong
from kexp.bench.station import Station
from kexp.models import inputs
from kexp.models.arm import ModuleArm
from kexp.models.compare import check_outputs, named_values
from kexp.models.conditioning import Conditioning
from kexp.models.loading import load, twin
from kexp.models.scenario import Call, Scenario, copied
from kexp.models.stress import Skipped, StressCase, stress_cases, weights_for
from kexp.models.timing import Terms
from kexp.records import Candidate
from kexp.runtime.kernel import import_entry

UNSEEN_SEED = 1
MAX_CACHED_BYTES = 256 << 20  # of eager's answers, which every variant is compared with


@dataclass(frozen=True)
class Check:
    """One input that was answered within the tolerance, or a stress case that was skipped."""

    name: str
    error: float  # relative L2; in generation, of each step's logits
    fast_calls: int  # of regions
    fallbacks: dict[str, int]  # by reason
    kernel_calls: dict[str, int]  # by target
    tokens: str | None = None  # how the greedy tokens compare
    stress: bool = False
    eager_error: float | None = None  # where a stress case was judged by eager's own error
    skipped: str | None = None  # why


def ordinary_error(checks: Sequence[Check]) -> float:
    return max(check.error for check in checks if not check.stress)


class _Suite:
    """The cases of one model, and eager's answers to them."""

    def __init__(self, eager: nn.Module, scenarios: tuple[Scenario, ...], device: torch.device, tolerance: float):
        _check_repeats(min(scenarios, key=lambda each: math.prod(each.shape)), eager, device, tolerance)
        self.ordinary = [(each.name, each, inputs.draw(each, device, UNSEEN_SEED)) for each in scenarios]
        self.ordinary += inputs.service_calls(scenarios[0], device, UNSEEN_SEED)
        self.stress = stress_cases(scenarios, device, UNSEEN_SEED)
        self._answers: dict[int, tuple[Any, list[int]]] = {}
        self._cached_bytes = 0

    def answer(self, call: Call | StressCase, compute: Callable[[], Any]) -> Any:
        """An answer that has been written to since, as where a model reuses its output buffer, is computed again."""
        if (cached := self._answers.get(id(call))) and _versions(cached[0]) == cached[1]:
            return cached[0]
        answer = compute()
        nbytes = sum(x.numel() * x.itemsize for _, x in named_values(answer) if isinstance(x, torch.Tensor))
        if self._cached_bytes + nbytes <= MAX_CACHED_BYTES:
            self._answers[id(call)] = answer, _versions(answer)
            self._cached_bytes += nbytes
        return answer


_suite = lru_cache(maxsize=1)(_Suite)


def verify(station: Station, candidate: Candidate, scenarios: Sequence[Scenario], terms: Terms) -> list[Check]:
    """First each scenario, then a service's other calls, then the stress cases. Raises `Wrong` at the first miss."""
    device, before, checks = station.device.torch_device, settings.snapshot(), []
    eager = load(scenarios[0].model, device).module
    suite = _suite(eager, tuple(scenarios), device, terms.tolerance)
    with changed_model(station, eager, candidate, terms) as changed:
        for name, scenario, call in suite.ordinary:
            station.mark(name)
            counts = _counts(changed.handle)
            got = _answer(scenario, changed.module, call)
            wanted = suite.answer(call, partial(_answer, scenario, eager, call))
            error, tokens = _judge(scenario, got, wanted, terms.tolerance)
            checks.append(Check(name, error, *_since(counts, changed.handle), tokens))
        eager = twin(eager)  # so that the loaded model caches nothing that it derived from other weights
        for weights, cases in groupby(suite.stress, lambda case: (case.is_perturbed, case.weight_scale)):
            with weights_for(eager, *weights):
                for case in cases:
                    station.mark(case.name)
                    checks.append(_stress(case, changed, eager, suite, terms.tolerance))
    settings.check_unchanged(before)
    return checks


def probe(station: Station, candidate: Candidate, scenarios: Sequence[Scenario], terms: Terms) -> list[Check] | None:
    """As `verify`, but wrong values give None. The worker then lives on, with its traces and eager's answers."""
    try:
        return verify(station, candidate, scenarios, terms)
    except Wrong as fault:
        if fault.kind != "value":
            raise
    return None


@contextmanager
def changed_model(station: Station, eager: nn.Module, candidate: Candidate, terms: Terms) -> Iterator[ModuleArm]:
    """Its packed weights are freed at the end, so that variants do not pile up."""
    module = twin(eager)
    handle = import_entry(station.sources / candidate.sha256, candidate.entry)(module, pack=terms.pack)
    try:
        yield ModuleArm(module, handle)
    finally:
        handle.undo()


def _stress(case: StressCase, changed: ModuleArm, eager: nn.Module, suite: _Suite, tolerance: float) -> Check:
    counts, conditioning = _counts(changed.handle), Conditioning(case, eager)
    try:
        wanted = suite.answer(case, partial(case.eager_answer, eager))
        error = check_outputs(case.play(changed.module), wanted, tolerance, conditioning.confirm)
    except Skipped as reason:
        return Check(case.name, 0.0, 0, {}, {}, stress=True, skipped=str(reason))
    return Check(case.name, error, *_since(counts, changed.handle), stress=True, eager_error=conditioning.eager_error)


def _check_repeats(scenario: Scenario, eager: nn.Module, device: torch.device, tolerance: float) -> None:
    try:
        _compare(scenario, eager, eager, inputs.draw(scenario, device), tolerance)
    except Wrong as fault:
        cause = "the model as loaded answers the same inputs differently each time, as if it kept state between calls"
        raise Wrong(fault.kind, f"{cause}, so there is nothing to compare with") from None


def _versions(answer: Any) -> list[int]:
    return [x._version for _, x in named_values(answer) if isinstance(x, torch.Tensor) and not x.is_inference()]


def _counts(handle: Any) -> list[dict[str, int]]:
    return [dict(handle.calls), dict(handle.fallbacks), dict(handle.kernel_calls)]


def _since(counts: list[dict[str, int]], handle: Any) -> tuple[int, dict[str, int], dict[str, int]]:
    fast, fallbacks, kernels = map(_added, _counts(handle), counts)
    return sum(fast.values()), fallbacks, kernels


def _added(now: dict[str, int], before: dict[str, int]) -> dict[str, int]:
    return {key: count - before.get(key, 0) for key, count in now.items() if count != before.get(key, 0)}


def _compare(
    scenario: Scenario, changed: nn.Module, eager: nn.Module, call: Call, tolerance: float
) -> tuple[float, str | None]:
    return _judge(scenario, _answer(scenario, changed, call), _answer(scenario, eager, call), tolerance)


def _answer(scenario: Scenario, module: nn.Module, call: Call) -> Any:
    """The output and the inputs as the call left them; in generation, each step's logits."""
    if scenario.phase != "forward":
        return _step_logits(scenario, module, call)
    given = copied(call)
    return scenario.play(module, given), given


def _judge(scenario: Scenario, ours: Any, theirs: Any, tolerance: float) -> tuple[float, str | None]:
    if scenario.phase != "forward":
        return _judge_generation(ours, theirs, tolerance)
    (got, our_inputs), (wanted, their_inputs) = ours, theirs
    try:
        check_outputs(our_inputs, their_inputs, tolerance)
    except Wrong:
        raise Wrong("mutation", "it left the inputs otherwise than eager leaves them") from None
    return check_outputs(got, wanted, tolerance), None


def _judge_generation(ours: list[torch.Tensor], theirs: list[torch.Tensor], tolerance: float) -> tuple[float, str]:
    """Logits must agree up to the first token that differs, which can then only be a near tie."""
    steps = enumerate(zip(ours, theirs, strict=False), 1)
    first = next((step for step, (got, wanted) in steps if not got.argmax(-1).equal(wanted.argmax(-1))), None)
    try:
        error = check_outputs(ours[:first], theirs[:first], tolerance)
    except Wrong as fault:
        raise Wrong(fault.kind, f"among the steps' logits, {fault.message}") from None
    return error, f"token {first} of {len(theirs)} is the first to differ, at a near tie" if first else "the same"


def _step_logits(scenario: Scenario, module: nn.Module, call: Call) -> list[torch.Tensor]:
    """Taken where `generate` picks each token, since it may never call the model's own `forward`."""
    logits = []

    def keep(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        logits.append(scores.clone())
        return scores

    scenario.play(module, Call(call.args, call.kwargs | {"logits_processor": [keep]}))
    if not logits:
        raise Wrong("type", "its `generate` ignores `logits_processor`, so no step's logits can be compared")
    return logits
