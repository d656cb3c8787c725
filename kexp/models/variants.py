"""Ways to put kernels into a model, and the job that compiles each as a candidate."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

import torch

from kexp import compiler
from kexp.bench.jobs import WorkerContext
from kexp.compiler.passes.precision import EXACT, Mix
from kexp.compiler.pipeline import MIN_PLAIN_STEPS, PATTERNS
from kexp.kernels.defaults import has_defaults
from kexp.kernels.spec import KernelSpec
from kexp.models import inputs
from kexp.models.scenario import Scenario, copied
from kexp.models.service_calls import service_calls
from kexp.models.sources.loading import load
from kexp.records import Candidate

TRACED_STEPS = 2  # of a decode; the steps after these differ only in the length of the cache


@dataclass(frozen=True)
class Variant:
    name: str
    kernels: Mapping[KernelSpec, Candidate | None]  # None keeps torch's ops, and a spec not named gets the default
    rewrites: tuple[str, ...]
    largest: str = "model"  # region: the model, a layer or a leaf
    patterns: tuple[str, ...] = tuple(PATTERNS)
    min_plain_steps: int = MIN_PLAIN_STEPS  # of a region that calls no kernel
    left_out: tuple[str, ...] = ()  # the parts that were found wrong
    mix: Mix = EXACT

    def without(self, *rewrites: str) -> "Variant":
        kept = tuple(name for name in self.rewrites if name not in rewrites)
        return dataclasses.replace(self, name=f"{self.name}, no {rewrites[0] if kept else 'rewrites'}", rewrites=kept)


@dataclass(frozen=True)
class Compiled:
    variant: Variant
    candidate: Candidate
    kernels: Mapping[KernelSpec, Candidate]  # that it calls
    tuned: Mapping[str, str]  # as in `compiler.Kernels`
    linears: tuple[tuple[str, ...], ...]  # likewise


def default_variant(device: str, rewrites: bool = True) -> Variant:
    names = [name for name in compiler.REWRITES if rewrites and (device == "cuda" or name != "cuda_graphs")]
    return Variant("default kernels", {}, tuple(names))


def generate(context: WorkerContext, scenarios: tuple[Scenario, ...], variant: Variant) -> Compiled:
    found = traced(scenarios, context.device.torch_device)
    kind = context.device.spec.kind
    kernels = compiler.Kernels(variant.kernels, defaults_on=kind if has_defaults(kind) else None)
    options = (variant.rewrites, variant.largest, variant.patterns, variant.min_plain_steps, variant.mix)
    candidate = compiler.generate(found, kernels, *options)
    candidate = dataclasses.replace(candidate, name=variant.name)
    return Compiled(variant, candidate, kernels.used, kernels.tuned, tuple(kernels.linears))


def graph_breaks(context: WorkerContext, scenarios: tuple[Scenario, ...]) -> dict[str, str]:
    """Why and where a module could not be traced on the calls that are timed, by its path. The model's own is ""."""
    found = traced(scenarios, context.device.torch_device)
    return {path: reason for path, reason in found.refused.items() if found.refused_at[path] < len(scenarios)}


@lru_cache(maxsize=1)
def traced(scenarios: tuple[Scenario, ...], device: torch.device) -> compiler.Regions:
    """A forward is written for each kind of call that is seen, so a service's usual kinds follow the scenarios."""
    short = [dataclasses.replace(each, new_tokens=min(each.new_tokens, TRACED_STEPS)) for each in scenarios]
    plays = [partial(each.play, call=inputs.sample(each, device)) for each in short]
    usual = service_calls(scenarios[0], device, inputs.TUNING_SEED)
    plays += [partial(sized.play, call=copied(call)) for _, sized, call in usual]
    return compiler.find_regions(load(scenarios[0].model, device).module, plays)
