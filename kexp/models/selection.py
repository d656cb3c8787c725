"""Chooses which kernels and rewrites go into a model, by a few comparisons of the whole model."""

import dataclasses
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from kexp.bench.bench import Bench
from kexp.bench.tolerance import EAGER_ERRORS
from kexp.bench.worker import JobFailed
from kexp.compiler.passes.precision import EXACT
from kexp.kernels.spec import Gemm, KernelSpec, RowOp
from kexp.models import variants
from kexp.models.accuracy.verify import Check, verify
from kexp.models.bisection import Bisection, Part
from kexp.models.plan import ModelPlan
from kexp.models.scenario import Scenario
from kexp.models.timing import ModelSubject
from kexp.models.variants import Compiled, Variant
from kexp.records import Candidate, Note, Proposed, Trial
from kexp.runtime import native
from kexp.search.stages import ArmFailed, Stages, Steps
from kexp.search.study import Study

NOTHING_TO_REPLACE = "none of its work has a kernel on this device"
VALIDATED_ROWS = 37  # of a default kernel's timed cases; the op's other cases have sizes of their own
MAX_VALIDATED_WEIGHT = 1 << 20  # elements. K is cut to fit, since it is no part of a kernel's source


@dataclass(frozen=True)
class Choice(Compiled):
    """A variant whose kernels have passed the op validator, and which has passed verification."""

    checks: Sequence[Check]


class Selection:
    def __init__(self, plan: ModelPlan, bench: Bench, study: Study) -> None:
        self.plan, self.bench, self.study = plan, bench, study
        self.obstacle = ""  # why the latest variant could not be used
        self.trials: dict[str, Trial] = {}  # of default kernels, by hash
        self._wrong: list[Compiled] = []
        self._rng = random.Random(f"{plan.seed} {study.spent}")

    def stages(self, scenario: Scenario) -> Stages:
        return Stages(self.bench, self.plan.gate, ModelSubject(scenario, self.plan.settings), self._rng)

    def run(self) -> Steps[Choice | None]:
        if self.bench.device.kind == "cpu" and native.compiler() is None:
            yield Note(f"There are no default kernels. {native.NO_COMPILER}")
        whole = variants.default_variant(self.bench.device.kind, rewrites=self.plan.gating != "none")
        if tuned := {each.spec: each.kernel for each in self.plan.searched if each.kernel}:
            whole = dataclasses.replace(whole, name="tuned kernels", kernels=tuned)
        choice = yield from self.first_valid(whole)
        if choice and tuned:  # each was tuned alone, at one size
            faulty = {spec: None for spec, kernel in choice.variant.kernels.items() if kernel is None}
            choice = yield from self.challenge(choice, "default kernels", faulty)
        if choice and (lost := {each.spec: None for each in self.plan.searched if each.spec not in tuned}):
            name = f"{choice.variant.name}, no {'; '.join(spec.label for spec in lost)}"
            choice = yield from self.challenge(choice, name, {**choice.variant.kernels, **lost})
        return choice

    def with_gated_rewrites(self, choice: Choice) -> Steps[Choice]:
        rewrites = choice.variant.rewrites
        for group in [(name,) for name in rewrites] if self.plan.gating == "each" else [rewrites]:
            if group:
                choice = yield from self.gate_rewrites(choice, group)
        return choice

    def first_valid(self, whole: Variant) -> Steps[Choice | None]:
        """Where the boldest variant is wrong, only the faulty parts are left out. Smaller regions are a last resort."""
        smaller = [
            dataclasses.replace(whole, name=f"{whole.name}, by {size}", largest=size) for size in ("layer", "leaf")
        ]
        for variant in (whole, *smaller):
            choice = yield from self.verified((yield from self.compiled(variant)))
            if choice or self.obstacle == NOTHING_TO_REPLACE:
                return choice
            fault, sound = self.obstacle, (yield from Bisection(self.bench, self.plan, variant, self._wrong).run())
            if sound and (choice := (yield from self.verified((yield from self.compiled(sound))))):
                yield Note(f"Left out as faulty: {'; '.join(sound.left_out)}. The fault: {fault}.")
                return choice
            self.obstacle = fault
        return None

    def compiled(self, variant: Variant) -> Steps[Compiled | None]:
        try:
            compiled = self.bench.run(variants.generate, self.plan.scenarios, variant)
        except JobFailed as failed:
            self.obstacle = f"no forward could be written: {failed.reason}"
            yield Note(f"With {variant.name}, {self.obstacle}")
            return None
        yield Proposed(self.plan.scenarios[0].shape, compiled.candidate)
        self.bench.build([compiled.candidate])
        return compiled

    def verified(self, compiled: Compiled | None) -> Steps[Choice | None]:
        """Validate its default kernels as ops, and go on without those that fail. Then verify the whole model."""
        if compiled and compiled.variant.mix.precisions:
            return (yield from self._verified_as_exact(compiled))
        while compiled and (invalid := (yield from self.invalid_kernels(compiled))):
            variant, parts = compiled.variant, [str(Part("kernel", spec)) for spec in invalid]
            kernels, left_out = {**variant.kernels, **dict.fromkeys(invalid)}, (*variant.left_out, *parts)
            compiled = yield from self.compiled(dataclasses.replace(variant, kernels=kernels, left_out=left_out))
        if compiled is None:
            return None
        scenarios, sha256 = self.plan.scenarios, compiled.candidate.sha256
        try:
            checks = self.bench.run(verify, compiled.candidate, scenarios, self.plan.settings)
        except JobFailed as failed:
            self.obstacle = f"at {failed.mark}, {failed.reason}" if failed.mark else failed.reason
            self._wrong.append(compiled)
            yield Trial(scenarios[0].shape, sha256, failed.status, self.obstacle, failed.failure)
            return None
        if not any(check.fast_calls for check in checks[: len(scenarios)]):
            self.obstacle = NOTHING_TO_REPLACE
            yield Trial(scenarios[0].shape, sha256, "not_covered", self.obstacle)
            return None
        judged, tolerance = [check for check in checks if not check.skipped], self.plan.settings.tolerance
        used = max(x.error / max(tolerance, EAGER_ERRORS * (x.eager_error or 0)) for x in checks if not x.stress)
        missed = tuple(check.name for check in judged if not check.fast_calls)
        yield Trial(scenarios[0].shape, sha256, "valid", passed=len(judged), not_covered=missed, budget_used=used)
        return Choice(**vars(compiled), checks=checks)

    def _verified_as_exact(self, mixed: Compiled) -> Steps[Choice | None]:
        """Rounding would hide a fault, so a mix's forwards are verified with exact GEMMs in place of its own."""
        variant = dataclasses.replace(mixed.variant, name=f"{mixed.variant.name}, as exact", mix=EXACT)
        exact = yield from self.verified((yield from self.compiled(variant)))
        if exact is None or exact.variant != variant or (yield from self.invalid_kernels(mixed)):
            return None
        return Choice(**vars(mixed), checks=exact.checks)

    def invalid_kernels(self, compiled: Compiled) -> Steps[list[KernelSpec]]:
        """A promoted kernel was validated by its search."""
        defaults = {spec: kernel for spec, kernel in compiled.kernels.items() if spec not in compiled.variant.kernels}
        for spec, kernel in defaults.items():
            if kernel.sha256 not in self.trials and not isinstance(spec, RowOp):
                cut = {"k": min(spec.k, max(MAX_VALIDATED_WEIGHT // spec.n, 45))} if isinstance(spec, Gemm) else {}
                workload = dataclasses.replace(spec, **cut).workload(VALIDATED_ROWS)  # type: ignore[arg-type]
                yield Proposed(workload.shape, kernel, "kernel")
                trial = self.trials[kernel.sha256] = self.bench.validate(workload, kernel, self.plan.seed)
                yield trial
                if trial.status != "valid":
                    yield Note(f"Left out as invalid: {Part('kernel', spec)}. The fault: {trial.reason}.")
        return [spec for spec, kernel in defaults.items() if self.trials[kernel.sha256].status != "valid"]

    def challenge(self, holder: Choice, name: str, kernels: Mapping[KernelSpec, Candidate | None]) -> Steps[Choice]:
        """Like any rival, the challenger is verified only if it wins."""
        challenger = yield from self.compiled(dataclasses.replace(holder.variant, name=name, kernels=kernels))
        if challenger is None or challenger.candidate.sha256 == holder.candidate.sha256:
            return holder
        arms, gains = {"holder": holder.candidate, "challenger": challenger.candidate}, []
        try:
            for scenario in self.plan.scenarios:
                gains.append((yield from self.stages(scenario).gains(arms))["challenger"])
        except ArmFailed as failed:
            yield failed.trial
            return holder if failed.arm == "challenger" else (yield from self.verified(challenger)) or holder
        speedup = math.exp(fmean(gains))
        winner = (speedup > 1 + self.plan.gate.threshold and (yield from self.verified(challenger))) or holder
        yield Note(
            f"With {name} the model ran at {speedup:.2f}x its speed with {holder.variant.name}, in a short "
            f"screen. It goes on with {winner.variant.name}."
        )
        return winner

    def gate_rewrites(self, rewritten: Choice, group: Sequence[str]) -> Steps[Choice]:
        """In a decode or else at the smallest size, where overhead counts most. The final gate sees every size."""
        plain = yield from self.compiled(rewritten.variant.without(*group))
        if plain is None or plain.candidate.sha256 == rewritten.candidate.sha256:
            return rewritten
        scenario = min(self.plan.scenarios, key=lambda each: (each.phase != "decode", math.prod(each.shape)))
        arms, gate = {"candidate": rewritten.candidate, "incumbent": plain.candidate}, self.plan.gate
        try:
            verdict = yield from self.stages(scenario).confirm(arms, self.study.begin(gate), "rewrite")
        except ArmFailed as failed:
            yield failed.trial
            return (failed.arm == "candidate" and (yield from self.verified(plain))) or rewritten
        if verdict.decision == "promoted":
            self.study.promote(gate, scenario.shape, rewritten.candidate)
        winner = (verdict.decision != "promoted" and (yield from self.verified(plain))) or rewritten
        outcome = "Kept" if winner is rewritten else "Left out"
        yield Note(f"{outcome}: {', '.join(group)}. At {scenario.name}, {verdict.reason}.")
        return winner
