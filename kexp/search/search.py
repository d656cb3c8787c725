"""The search of one shape."""

import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kexp import devices, ops
from kexp.bench import jobs
from kexp.bench.bench import Bench
from kexp.bench.roofline.cost import CostModel
from kexp.gates import Gate, statistics
from kexp.kernels import BASELINES, FAMILIES
from kexp.kernels.family import Family, Request, Unfit
from kexp.records import (
    Candidate,
    Ceilings,
    DeviceSpec,
    Hypothesis,
    Note,
    Proposed,
    Record,
    Shape,
    ShapeResult,
    Verdict,
    Workload,
)
from kexp.search import checking, context, hypothesis
from kexp.search.stages import ArmFailed, Stages, Steps
from kexp.search.study import Study

# A shared host's load changes within seconds, which an interval must include. Within these bounds a report takes a
# second for each candidate, so that it stays in proportion to the search.
REPORT_S = (5, 12)


@dataclass(frozen=True)
class SearchPlan:
    """All that a search is asked to do."""

    workloads: Sequence[Workload]
    device: DeviceSpec
    gate: Gate
    families: Mapping[str, int]  # each with its budget
    baselines: Sequence[str] = ("eager",)
    seed: int = 0
    hypothesis: Mapping[str, Any] = field(default_factory=dict)  # the parts that the user gave
    ceilings: Ceilings | None = None  # `search` fills them in
    own: Mapping[Shape, Sequence[Candidate]] = field(default_factory=dict)  # the `file` family, read before the run
    max_memory_rise: float | None = None  # over eager's peak
    defaults: Mapping[Shape, Candidate] = field(default_factory=dict)  # replace eager as a study's first incumbent
    rivals: Mapping[Shape, Sequence[Candidate]] = field(default_factory=dict)  # baselines from the user's files
    proposers: Mapping[str, Family] = field(default_factory=dict)  # replace a family's own, as the compiler does


class ShapeSearch:
    def __init__(self, plan: SearchPlan, bench: Bench, study: Study, workload: Workload) -> None:
        self.plan, self.bench, self.study, self.workload = plan, bench, study, workload
        self.shape = workload.shape
        self.model: CostModel | None = None  # once there is a hypothesis
        self.default = None if self.shape in study.incumbents else plan.defaults.get(self.shape)
        # Each attempt in a study gets its own seeds.
        history = (study.spent, sorted(incumbent.sha256 for incumbent in study.incumbents.values()))
        rng = random.Random(f"{plan.seed} {self.shape} {history}")
        self.stages = Stages(bench, plan.gate, jobs.OpSubject(workload), rng)

    def run(self) -> Iterator[Record]:
        baselines = yield from self.propose_baselines()
        claim = self.hypothesise(baselines["eager"])
        candidates = yield from self.propose()
        yield from checking.blind_spots(self.bench, self.workload, self.plan.seed)
        valid = yield from self.validate(candidates)
        if valid and (refusal := devices.timing_refusal(self.plan.device)):
            yield ShapeResult(self.shape, "inconclusive", refusal, claim)
            return
        if valid and (limit := self.plan.max_memory_rise) is not None:
            valid = yield from checking.within_memory(self.bench, self.workload, valid, limit)
            if not valid:
                yield ShapeResult(self.shape, "rejected", "no valid candidate kept within max_memory_rise", claim)
                return
        while valid:
            try:
                yield (yield from self.decide(valid, baselines, claim))
                return
            except ArmFailed as failed:
                if failed.arm in ("eager", "incumbent"):
                    yield ShapeResult(self.shape, "inconclusive", f"the {failed.arm} arm failed: {failed}", claim)
                    return
                yield failed.trial
                valid = [candidate for candidate in valid if candidate.sha256 != failed.trial.sha256]
        yield ShapeResult(self.shape, "rejected", "no candidate was valid" if candidates else "no family fits", claim)

    def hypothesise(self, eager: Candidate) -> Hypothesis:
        eager_ns = None
        if self.plan.ceilings and not self.workload.backward:  # the model does not know what autograd costs
            ceilings, limit = self.plan.ceilings, self.plan.gate.max_waiting_share
            budget = sum(self.plan.families.values())
            self.model, eager_ns = context.prediction(self.bench, self.workload, eager, ceilings, limit, budget)
        given = self.plan.hypothesis
        derived = hypothesis.derive(self.workload, self.plan.gate.threshold, self.model, eager_ns)
        if "predicted_speedup" in given:
            derived = dataclasses.replace(derived, predicted_range=None)
        return dataclasses.replace(derived, **given, derived=not given.keys() & {"statement", "predicted_speedup"})

    def propose_baselines(self) -> Steps[dict[str, Candidate]]:
        baselines = {}
        for name in dict.fromkeys(("eager", *filter(BASELINES.__contains__, self.plan.baselines))):
            try:
                baselines[name] = BASELINES[name](Request(self.workload, self.plan.device, 1))
                yield Proposed(self.shape, baselines[name], "baseline")
            except Unfit as unfit:
                yield Note(f"The baseline {name} is left out: {unfit}")
        for rival in self.plan.rivals.get(self.shape, ()):
            yield Proposed(self.shape, rival, "baseline")
            trial = self.bench.validate(self.workload, rival, self.plan.seed)
            if trial.status == "valid":
                baselines[rival.name] = rival
            else:
                yield Note(f"The baseline {rival.name} is left out, with the status {trial.status}: {trial.reason}")
        yield Proposed(self.shape, ops.reference_source(self.workload.op), "reference")
        if incumbent := self.study.incumbents.get(self.shape, self.default):
            yield Proposed(self.shape, incumbent, "incumbent")
        return baselines

    def propose(self) -> Steps[list[Candidate]]:
        candidates: dict[str, Candidate] = {}
        for family, budget in self.plan.families.items():
            try:
                proposed = (yield from self.sample_own(budget)) if family == "file" else self.generate(family, budget)
                candidates |= {candidate.sha256: candidate for candidate in proposed}
            except Unfit as unfit:
                yield Note(f"The {family} family is left out: {unfit}")
        for candidate in candidates.values():
            yield Proposed(self.shape, candidate)
        return list(candidates.values())

    def generate(self, family: str, budget: int) -> list[Candidate]:
        """The family's likeliest candidates, with the threads and stores that the cost model expects to win."""
        model = self.model if family == "cpp" else None  # the model knows no other family's parameters
        propose = self.plan.proposers.get(family) or FAMILIES[family][0]
        pool = propose(Request(self.workload, self.plan.device, budget * (hypothesis.POOL if model else 1)))
        return (hypothesis.worth_trying(pool, model) if model else pool)[:budget]

    def sample_own(self, budget: int) -> Steps[list[Candidate]]:
        own = list(self.plan.own[self.shape])
        if len(own) <= budget:
            return own
        yield Note(f"A seeded sample of {budget} of your {len(own)} candidates is tried; raise family.budget for more.")
        return random.Random(self.plan.seed).sample(own, budget)

    def validate(self, candidates: Sequence[Candidate]) -> Steps[list[Candidate]]:
        self.bench.build(candidates)
        valid = []
        for candidate in candidates:
            trial = self.bench.validate(self.workload, candidate, self.plan.seed)
            yield trial
            if trial.status == "valid":
                valid.append(candidate)
                yield from checking.write_back_notes(self.bench, self.workload, candidate)
        return valid

    def decide(
        self, valid: Sequence[Candidate], baselines: Mapping[str, Candidate], claim: Hypothesis
    ) -> Steps[ShapeResult]:
        best = yield from self.stages.screen(valid)
        verdict = yield from self.confirm(best, baselines["eager"])
        if self.default and verdict.decision != "promoted":  # the model keeps it, so the loser's speed is of no use
            return ShapeResult(self.shape, verdict.decision, verdict.reason, claim, best.sha256)

        rivals = {"default": self.default} if self.default else {}
        arms = {"candidate": best, **baselines, **rivals}
        replicates, speedup = yield from self.stages.report(arms, min(max(len(valid), REPORT_S[0]), REPORT_S[1]))
        arms = {name: arms[name] for name in replicates[0].timings}
        with self.stages.blame(arms):
            peaks = self.bench.run(jobs.peak_bytes, self.workload, arms)
            packs = ops.load(self.workload.op).constants and best.family != "compile" and not self.workload.backward
            saved = self.bench.run(jobs.saved_bytes, self.workload, arms) if self.workload.backward else {}
            packing = self.bench.run(jobs.packing, self.workload, best) if packs else None
        if checking.memory_rise(peaks["candidate"], peaks["eager"]):
            yield Note(f"{checking.memory_note(self.workload, best, peaks['candidate'], peaks['eager'])}.")
        if verdict.decision == "promoted":  # only now, since a fault in the report's outputs would void it
            self.study.promote(self.plan.gate, self.shape, best)
        disturbance = self.stages.disturbance(replicates)  # such times test no hypothesis and meet no ceiling
        result = ShapeResult(
            self.shape,
            verdict.decision,
            verdict.reason,
            claim,
            best.sha256,
            speedup,
            held=None if disturbance else hypothesis.holds(claim, speedup["eager"].estimate),
            disturbance=disturbance,
            time_ns={arm: statistics.time_ns(replicates, arm) for arm in arms},
            peak_bytes=peaks,
            saved_bytes=saved,
            packed_bytes=packing.nbytes if packing else 0,
            packing_ns=packing.elapsed_ns if packing else 0,
            timer_overhead_ns=self.bench.run(jobs.timer_overhead_ns, self.workload),
            other_clocks_ns=(yield from context.other_clocks(self.bench, self.workload, arms, replicates)),
        )
        limit, faults = self.plan.gate.max_waiting_share, statistics.faults_per_call(replicates, "candidate")
        ceilings = None if disturbance else self.plan.ceilings
        return (yield from context.under_the_roof(self.bench, result, self.workload, ceilings, limit, faults))

    def confirm(self, best: Candidate, eager: Candidate) -> Steps[Verdict]:
        incumbent = self.study.incumbents.get(self.shape, self.default or eager)
        if best.sha256 == incumbent.sha256:
            which = "the default kernel was the fastest" if self.default else "it is the incumbent itself"
            return Verdict("rejected", which, 0)
        also = {} if incumbent is eager or self.default else {"eager": eager}
        arms = {"candidate": best, "incumbent": incumbent} | also
        return (yield from self.stages.decide(self.study, arms))


def search(
    plan: SearchPlan, bench: Bench, study: Study, kind: Callable[..., ShapeSearch] = ShapeSearch
) -> Iterator[Record]:
    """The consumer must store a `Proposed` candidate under `bench.sources` before it asks for the next record."""
    if plan.gate.caveat:
        yield Note(plan.gate.caveat)
    if refusal := devices.timing_refusal(plan.device):
        yield Note(f"This run measures nothing: {refusal}.")
    plan.gate.admit(study.spent + len(plan.workloads))  # now, and not after the first shapes' work
    plan = dataclasses.replace(plan, ceilings=(yield from context.measure_ceilings(bench, plan.gate.max_waiting_share)))
    for workload in plan.workloads:
        shipped = dataclasses.replace(workload, dispatched=len(plan.workloads) > 1)
        yield from kind(plan, bench, study, shipped).run()
        bench.retire()
