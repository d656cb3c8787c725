"""Puts kernels back into a model, and sends the whole model through the gate against eager."""

from collections.abc import Iterator

import numpy as np

from kexp.bench.bench import Bench
from kexp.bench.worker import JobFailed
from kexp.models.baselines import baseline
from kexp.models.plan import ModelPlan
from kexp.models.precision.mixes import Mixes
from kexp.models.scenario import Scenario
from kexp.models.selection import Choice, Selection
from kexp.models.timing import ModelSubject
from kexp.records import Candidate, Decision, Hypothesis, Note, Proposed, Record, ShapeResult, Verdict
from kexp.search.outcome import final_verdict
from kexp.search.stages import ArmFailed, Steps
from kexp.search.study import Study


class Reintegration:
    def __init__(self, plan: ModelPlan, bench: Bench, study: Study) -> None:
        self.plan, self.bench, self.study = plan, bench, study
        self.selection = Selection(plan, bench, study)
        self.choice: Choice | None = None  # what was put through the gate, once `run` has ended

    def run(self) -> Iterator[Record]:
        """The consumer must store a `Proposed` candidate under `bench.sources` before it asks for the next record."""
        plan, selection = self.plan, self.selection
        if plan.gate.caveat:
            yield Note(plan.gate.caveat)
        self.choice = yield from selection.run()
        if self.choice and plan.accuracy:
            self.choice = yield from Mixes(selection, self.choice, *plan.accuracy).run()
        elif self.choice:
            self.choice = yield from selection.with_gated_rewrites(self.choice)
        self.bench.retire()  # it holds the traces, and whatever the losing variants left behind
        results = [ShapeResult(each.shape, "rejected", selection.obstacle, self.claim(each)) for each in plan.scenarios]
        try:
            if self.choice:
                results = yield from self.decide(self.choice.candidate)
        except ArmFailed as failed:
            if failed.arm == "candidate":
                yield failed.trial
            self.choice, reason = None, f"the {failed.arm} arm failed while it was timed: {failed}"
            decision: Decision = "rejected" if failed.arm == "candidate" else "inconclusive"
            results = [ShapeResult(each.shape, decision, reason, self.claim(each)) for each in plan.scenarios]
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
            stages = self.selection.stages(scenario)
            verdicts.append((yield from stages.decide(self.study, {"candidate": candidate, "incumbent": eager})))
            if verdicts[-1].decision == "promoted":
                self.study.promote(self.plan.gate, scenario.shape, candidate)
        for scenario, verdict in zip(self.plan.scenarios, verdicts, strict=True):
            results.append((yield from self.report(scenario, {"candidate": candidate, "eager": eager}, verdict)))
        return results

    def report(self, scenario: Scenario, pair: dict[str, Candidate], verdict: Verdict) -> Steps[ShapeResult]:
        stages, others = self.selection.stages(scenario), (yield from self.ready_baselines(scenario))
        replicates, speedup = yield from stages.report(pair | others)
        with stages.blame(pair):
            peaks = self.bench.run(ModelSubject(scenario, self.plan.settings).peak_bytes, pair)
        arms, claim, disturbance = list(replicates[0].timings), self.claim(scenario), stages.disturbance(replicates)
        timings = [each.timings for each in replicates if len(each.timings) == len(arms)]  # so that the times compare
        samples_ns = {arm: np.concatenate([each[arm].samples_ns for each in timings]) for arm in arms}
        return ShapeResult(
            *(scenario.shape, verdict.decision, verdict.reason, claim, pair["candidate"].sha256, speedup),
            held=None if disturbance else speedup["eager"].estimate >= claim.predicted_speedup,
            disturbance=disturbance,
            time_ns={arm: float(np.median(samples)) for arm, samples in samples_ns.items()},
            p95_ns={arm: float(np.percentile(samples, 95)) for arm, samples in samples_ns.items()},
            peak_bytes=peaks,
        )

    def ready_baselines(self, scenario: Scenario) -> Steps[dict[str, Candidate]]:
        ready = {}
        for name in dict.fromkeys(name for name in self.plan.baselines if name != "eager"):
            yield Proposed(scenario.shape, made := baseline(name), "baseline")
            try:
                obstacle = self.bench.run(ModelSubject(scenario, self.plan.settings).prepare, made)
            except JobFailed as failed:
                obstacle = failed.reason
            if obstacle:
                yield Note(f"The baseline {name} is left out at {scenario.name}: {obstacle}.")
            else:
                ready[name] = made
        return ready
