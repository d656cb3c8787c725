"""Puts kernels back into a model, and sends the whole model through the gate against eager."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kexp.bench.bench import Bench
from kexp.bench.worker import JobFailed
from kexp.gates import Gate, statistics
from kexp.models import timing
from kexp.models.baselines import baseline
from kexp.models.scenario import Scenario
from kexp.models.selection import Selection
from kexp.models.stages import ModelStages
from kexp.models.timing import ModelSettings
from kexp.models.variants import Choice
from kexp.records import Candidate, Decided, Hypothesis, Note, Proposed, Record, Replicate, ShapeResult, Verdict
from kexp.search.outcome import final_verdict
from kexp.search.search import Steps
from kexp.search.stages import ArmFailed, blame
from kexp.search.study import Study


@dataclass(frozen=True)
class Searched:
    """What `optimize` found for one target."""

    label: str
    shares: Mapping[str, float]  # of the model's eager time, by scenario
    kernel: Candidate | None  # None where no kernel beat eager
    speedup: float = 1.0  # over eager, on its own


@dataclass(frozen=True)
class ModelPlan:
    scenarios: tuple[Scenario, ...]
    searched: Sequence[Searched]
    gate: Gate
    settings: ModelSettings
    baselines: Sequence[str] = ("eager",)
    gating: str = "together"  # of rewrites
    seed: int = 0


class Reintegration:
    def __init__(self, plan: ModelPlan, bench: Bench, study: Study) -> None:
        self.plan, self.bench, self.study = plan, bench, study
        self.stages = ModelStages(bench, plan.gate, plan.settings, random.Random(f"{plan.seed} {study.spent}"))
        self.choice: Choice | None = None  # what was put through the gate, once `run` has ended

    def run(self) -> Iterator[Record]:
        """The consumer must store a `Proposed` candidate under `bench.sources` before it asks for the next record."""
        plan = self.plan
        if plan.gate.caveat:
            yield Note(plan.gate.caveat)
        selection = Selection(self.stages, self.study, plan.scenarios)
        self.choice = yield from selection.run({each.label: each.kernel for each in plan.searched}, plan.gating)
        self.bench.retire()  # what picked the winner must not also confirm it, down to the process
        results = [ShapeResult(each.shape, "rejected", selection.obstacle, self.claim(each)) for each in plan.scenarios]
        try:
            if self.choice:
                results = yield from self.decide(self.choice.candidate)
        except ArmFailed as failed:
            if failed.arm == "candidate":
                yield failed.trial
            self.choice, reason = None, f"the {failed.arm} arm failed while it was timed: {failed}"
            results = [
                ShapeResult(
                    each.shape, "rejected" if failed.arm == "candidate" else "inconclusive", reason, self.claim(each)
                )
                for each in plan.scenarios
            ]
        yield from results
        yield final_verdict(results, plan.gate.threshold)

    def claim(self, scenario: Scenario) -> Hypothesis:
        """Amdahl's law over the promoted kernels. It knows nothing of rewrites, default kernels or saved overhead."""
        promoted = [each for each in self.plan.searched if each.kernel and scenario.name in each.shares]
        share = sum(each.shares[scenario.name] for each in promoted)
        saved = sum(each.shares[scenario.name] * (1 - 1 / each.speedup) for each in promoted)
        statement = f"{len(promoted)} promoted kernels, in {share:.0%} of eager's time, gain here as they did alone."
        return Hypothesis("compute", statement, 1 / (1 - saved), derived=True)

    def decide(self, candidate: Candidate) -> Steps[list[ShapeResult]]:
        """No result is given until all are measured, since a fault at any size voids them all."""
        eager, verdicts, results = baseline("eager"), [], []
        for scenario in self.plan.scenarios:
            yield Proposed(scenario.shape, eager, "baseline")
            arms, attempt = {"candidate": candidate, "incumbent": eager}, self.study.begin(self.plan.gate)
            verdicts.append((yield from self.stages.confirm("confirm", scenario, arms, attempt)))
            yield Decided(scenario.shape, candidate.sha256, eager.sha256, attempt, verdicts[-1])
            if verdicts[-1].decision == "promoted":
                self.study.promote(self.plan.gate, scenario.shape, candidate)
        for scenario, verdict in zip(self.plan.scenarios, verdicts, strict=True):
            results.append((yield from self.report(scenario, {"candidate": candidate, "eager": eager}, verdict)))
        return results

    def report(self, scenario: Scenario, pair: dict[str, Candidate], verdict: Verdict) -> Steps[ShapeResult]:
        others = yield from self.ready_baselines(scenario)
        replicates = yield from self.measure(scenario, pair | others)
        with blame(scenario.shape, pair):
            peaks = self.bench.run(timing.peak_bytes, scenario, pair, self.plan.settings)
        if cause := next(filter(None, map(self.plan.gate.disturbance, replicates)), None):
            yield Note(f"The reported times are doubtful: {cause}.")
        arms, claim = list(replicates[0].timings), self.claim(scenario)
        speedup = {name: statistics.speedup_in_one_sitting(replicates, name) for name in arms if name != "candidate"}
        samples_ns = {arm: np.concatenate([each.timings[arm].samples_ns for each in replicates]) for arm in arms}
        return ShapeResult(
            *(scenario.shape, verdict.decision, verdict.reason, claim, pair["candidate"].sha256, speedup),
            held=speedup["eager"].estimate >= claim.predicted_speedup,
            time_ns={arm: float(np.median(samples)) for arm, samples in samples_ns.items()},
            p95_ns={arm: float(np.percentile(samples, 95)) for arm, samples in samples_ns.items()},
            peak_bytes=peaks,
        )

    def ready_baselines(self, scenario: Scenario) -> Steps[dict[str, Candidate]]:
        ready = {}
        for name in dict.fromkeys(name for name in self.plan.baselines if name != "eager"):
            yield Proposed(scenario.shape, made := baseline(name), "baseline")
            try:
                obstacle = self.bench.run(timing.prepare, scenario, made, self.plan.settings)
            except JobFailed as failed:
                obstacle = failed.reason
            if obstacle:
                yield Note(f"The baseline {name} is left out at {scenario.name}: {obstacle}.")
            else:
                ready[name] = made
        return ready

    def measure(self, scenario: Scenario, arms: dict[str, Candidate]) -> Steps[list[Replicate]]:
        while True:
            try:
                return (yield from self.stages.report(scenario, arms))
            except ArmFailed as failed:
                if failed.arm in ("candidate", "eager"):
                    raise
                yield Note(f"The baseline {failed.arm} is left out at {scenario.name}: {failed}.")
                del arms[failed.arm]
