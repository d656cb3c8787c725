"""Ways to put kernels into a model, and the job that writes each as a candidate."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import torch

from kexp import compiler
from kexp.bench.jobs import WorkerContext
from kexp.compiler.pipeline import MIN_PLAIN_STEPS, PATTERNS
from kexp.models import inputs
from kexp.models.accuracy.verify import Check
from kexp.models.extraction import traced_form
from kexp.models.scenario import Scenario
from kexp.models.sources.loading import load
from kexp.records import Candidate


@dataclass(frozen=True)
class Variant:
    name: str
    kernels: Mapping[str, Candidate | None]  # by target: None keeps torch's op, and one not named gets the default
    rewrites: tuple[str, ...]
    largest: str = "model"  # region: the model, a layer or a leaf
    patterns: tuple[str, ...] = tuple(PATTERNS)
    min_plain_steps: int = MIN_PLAIN_STEPS  # of a region that calls no kernel
    left_out: tuple[str, ...] = ()  # the parts with which the model was wrong

    def without(self, *rewrites: str) -> "Variant":
        kept = tuple(name for name in self.rewrites if name not in rewrites)
        return dataclasses.replace(self, name=f"{self.name}, no {rewrites[0] if kept else 'rewrites'}", rewrites=kept)


@dataclass(frozen=True)
class Choice:
    """A variant that has passed verification."""

    variant: Variant
    candidate: Candidate
    checks: Sequence[Check]


def generate(context: WorkerContext, scenarios: tuple[Scenario, ...], variant: Variant) -> Candidate:
    found = _traced(scenarios, context.device.torch_device)
    candidate = compiler.generate(
        found, variant.kernels, variant.rewrites, variant.largest, variant.patterns, variant.min_plain_steps
    )
    return dataclasses.replace(candidate, name=variant.name)


def graph_breaks(context: WorkerContext, scenarios: tuple[Scenario, ...]) -> dict[str, str]:
    """Why a module could not be traced on the calls that are timed, by its path. The model's own path is ""."""
    device = context.device.torch_device
    plays = [partial(traced_form(each).play, call=inputs.sample(each, device)) for each in scenarios]
    return compiler.find_regions(load(scenarios[0].model, device).module, plays).refused


@lru_cache(maxsize=1)
def _traced(scenarios: tuple[Scenario, ...], device: torch.device) -> compiler.Regions:
    """A forward is written for each kind of call that is seen, so a service's usual kinds are shown too."""
    calls = [(traced_form(scenario), inputs.sample(scenario, device)) for scenario in scenarios]
    calls += [(sized, call) for _, sized, call in inputs.service_calls(scenarios[0], device, inputs.TUNING_SEED)]
    model = load(scenarios[0].model, device).module
    return compiler.find_regions(model, [partial(scenario.play, call=call) for scenario, call in calls])
