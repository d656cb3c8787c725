"""Chooses which kernels and rewrites go into a model, by a few comparisons of the whole model."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kexp import compiler
from kexp.bench.worker import JobFailed
from kexp.models import variants
from kexp.models.accuracy.verify import Check, ordinary_error, verify
from kexp.models.bisection import Bisection
from kexp.models.scenario import Scenario
from kexp.models.stages import ModelStages
from kexp.models.variants import Choice, Variant
from kexp.records import Candidate, Note, Proposed, Trial
from kexp.search.search import Steps
from kexp.search.stages import ArmFailed
from kexp.search.study import Study

GATINGS = ("together", "each", "none")
NOTHING_TO_REPLACE = "none of its work has a kernel on this device"


@dataclass
class Selection:
    stages: ModelStages
    study: Study
    scenarios: tuple[Scenario, ...]
    obstacle: str = ""  # why the latest variant could not be used
    rejected: list[Candidate] = field(default_factory=list)

    def run(self, kernels: Mapping[str, Candidate | None], gating: str) -> Steps[Choice | None]:
        """`kernels` holds what was searched: each promoted kernel, and None where eager won."""
        tuned = {label: kernel for label, kernel in kernels.items() if kernel}
        on_cuda = self.stages.bench.device.kind == "cuda"
        rewrites = tuple(name for name in compiler.REWRITES if gating != "none" and (on_cuda or name != "cuda_graphs"))
        choice = yield from self.first_valid(Variant("tuned kernels" if tuned else "default kernels", tuned, rewrites))
        if choice and tuned:  # each was tuned alone, at one size, with its weights in the cache
            faulty = {label: None for label, kernel in choice.variant.kernels.items() if kernel is None}
            choice = yield from self.challenge(choice, "default kernels", faulty)
        if choice and (lost := {label: None for label in kernels if label not in tuned}):
            name = f"{choice.variant.name}, no {', '.join(lost)}"
            choice = yield from self.challenge(choice, name, {**choice.variant.kernels, **lost})
        for group in [(name,) for name in rewrites] if gating == "each" else [rewrites]:
            if choice and (sound := [name for name in group if name in choice.variant.rewrites]):
                choice = yield from self.gate_rewrites(choice, sound)
        return choice

    def first_valid(self, whole: Variant) -> Steps[Choice | None]:
        """Where the boldest variant is wrong, only the faulty parts are left out. Smaller regions are a last resort."""
        smaller = [
            dataclasses.replace(whole, name=f"{whole.name}, by {size}", largest=size) for size in ("layer", "leaf")
        ]
        for variant in (whole, *smaller):
            choice = yield from self.validated(variant)
            if choice or self.obstacle == NOTHING_TO_REPLACE:
                return choice
            if choice := (yield from self.without_faults(variant)):
                return choice
        return None

    def without_faults(self, wrong: Variant) -> Steps[Choice | None]:
        bisection = Bisection(self.stages.bench, self.scenarios, self.stages.settings, wrong, self.rejected)
        found = yield from bisection.run()
        if found is None or not self.is_served(found.checks):
            return None
        yield Proposed(self.scenarios[0].shape, found.candidate)
        yield self.valid_trial(found.candidate, found.checks)
        yield Note(f"Left out as faulty: {'; '.join(found.variant.left_out)}. The fault: {self.obstacle}.")
        return found

    def is_served(self, checks: Sequence[Check]) -> bool:
        return any(check.fast_calls for check in checks[: len(self.scenarios)])

    def valid_trial(self, candidate: Candidate, checks: Sequence[Check]) -> Trial:
        judged, shape = [check for check in checks if not check.skipped], self.scenarios[0].shape
        used = ordinary_error(checks) / self.stages.settings.tolerance
        missed = tuple(check.name for check in judged if not check.fast_calls)
        return Trial(shape, candidate.sha256, "valid", passed=len(judged), not_covered=missed, budget_used=used)

    def validated(self, variant: Variant, unless: Choice | None = None) -> Steps[Choice | None]:
        """Gives back `unless` where the variant comes to the same code."""
        bench, shape = self.stages.bench, self.scenarios[0].shape
        try:
            candidate = bench.run(variants.generate, self.scenarios, variant)
        except JobFailed as failed:
            self.obstacle = f"no forward could be written: {failed.reason}"
            yield Note(f"With {variant.name}, {self.obstacle}")
            return None
        if unless and candidate.sha256 == unless.candidate.sha256:
            return unless
        yield Proposed(shape, candidate)
        bench.build([candidate])
        try:
            checks = bench.run(verify, candidate, self.scenarios, self.stages.settings)
        except JobFailed as failed:
            self.obstacle = f"at {failed.mark}, {failed.reason}" if failed.mark else failed.reason
            self.rejected.append(candidate)
            yield Trial(shape, candidate.sha256, failed.status, self.obstacle, failed.failure)
            return None
        if not self.is_served(checks):
            self.obstacle = NOTHING_TO_REPLACE
            yield Trial(shape, candidate.sha256, "not_covered", self.obstacle)
            return None
        yield self.valid_trial(candidate, checks)
        return Choice(variant, candidate, checks)

    def challenge(self, holder: Choice, name: str, kernels: Mapping[str, Candidate | None]) -> Steps[Choice]:
        challenger = yield from self.validated(dataclasses.replace(holder.variant, name=name, kernels=kernels), holder)
        if challenger is None or challenger is holder:
            return holder
        try:
            gain = yield from self.stages.screen(self.scenarios, challenger.candidate, holder.candidate)
        except ArmFailed as failed:
            yield failed.trial
            return holder if failed.arm == "challenger" else challenger
        winner = challenger if gain > math.log1p(self.stages.gate.threshold) else holder
        yield Note(
            f"With {name} the model ran at {math.exp(gain):.2f}x its speed with {holder.variant.name}, in a short "
            f"screen. It goes on with {winner.variant.name}."
        )
        return winner

    def gate_rewrites(self, rewritten: Choice, group: Sequence[str]) -> Steps[Choice]:
        """In a decode or else at the smallest size, where overhead counts most. The final gate sees every size."""
        plain = yield from self.validated(rewritten.variant.without(*group), rewritten)
        if plain is None or plain is rewritten:
            return rewritten
        scenario = min(self.scenarios, key=lambda each: (each.phase != "decode", math.prod(each.shape)))
        arms, gate = {"candidate": rewritten.candidate, "incumbent": plain.candidate}, self.stages.gate
        try:
            verdict = yield from self.stages.confirm("rewrite", scenario, arms, self.study.begin(gate))
        except ArmFailed as failed:
            yield failed.trial
            return plain if failed.arm == "candidate" else rewritten
        kept = verdict.decision == "promoted"
        yield Note(f"{'Kept' if kept else 'Left out'}: {', '.join(group)}. At {scenario.name}, {verdict.reason}.")
        if kept:
            self.study.promote(gate, scenario.shape, rewritten.candidate)
        return rewritten if kept else plain
