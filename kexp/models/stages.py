"""The stages of a model's timing. Each yields its replicates as records and returns what it found."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from kexp.bench.bench import Bench
from kexp.gates import Gate
from kexp.gates.statistics import log_speedup
from kexp.models import timing
from kexp.models.scenario import Scenario
from kexp.models.timing import SLOW_RUN_NS, Arms, ModelSettings
from kexp.records import Candidate, Measured, Replicate, Stage, Verdict
from kexp.search.stages import MAX_MEASUREMENTS, REPORT_REPLICATES, SCREEN_REPLICATES, Stream, blame

FEWEST_REPLICATES = 6  # that bound a median at 95%; a slow model's report gets no more


@dataclass(frozen=True)
class ModelStages:
    bench: Bench
    gate: Gate
    settings: ModelSettings
    rng: random.Random

    def screen(self, scenarios: Sequence[Scenario], challenger: Candidate, holder: Candidate) -> Stream[float]:
        """The challenger's mean log speedup. It picks between two candidates and decides nothing else."""
        arms, gains = {"challenger": challenger, "holder": holder}, []
        for scenario in scenarios:
            replicates = yield from self._steady("screen", scenario, arms, SCREEN_REPLICATES)
            gains.append(median(log_speedup(replicate, "holder", "challenger") for replicate in replicates))
        return fmean(gains)

    def confirm(self, stage: Stage, scenario: Scenario, arms: Arms, attempt: int) -> Stream[Verdict]:
        replicates: list[Replicate] = []
        while (verdict := self.gate.judge(replicates, attempt)) is None:
            replicates.append((yield from self._replicate(stage, scenario, arms)))
        return verdict

    def report(self, scenario: Scenario, arms: Arms) -> Stream[list[Replicate]]:
        """New replicates, since those that won the decision are biased toward the winner."""
        replicates = yield from self._steady("report", scenario, arms, FEWEST_REPLICATES)
        if replicates[0].timings["eager"].samples_ns[0] * scenario.steps < SLOW_RUN_NS:
            replicates += yield from self._steady("report", scenario, arms, REPORT_REPLICATES - FEWEST_REPLICATES)
        return replicates

    def _steady(self, stage: Stage, scenario: Scenario, arms: Arms, count: int) -> Stream[list[Replicate]]:
        steady: list[Replicate] = []
        disturbed: list[Replicate] = []
        while len(steady) < count and len(disturbed) < (MAX_MEASUREMENTS - 1) * count:
            replicate = yield from self._replicate(stage, scenario, arms)
            (disturbed if self.gate.disturbance(replicate) else steady).append(replicate)
        return (steady + disturbed)[:count]

    def _replicate(self, stage: Stage, scenario: Scenario, arms: Arms) -> Stream[Replicate]:
        with blame(scenario.shape, arms):
            seed = self.rng.getrandbits(32)
            replicate = self.bench.run(timing.replicate, scenario, arms, self.settings, seed, self.gate.interleaved)
        yield Measured(scenario.shape, stage, {name: arms[name].sha256 for name in arms}, replicate)
        return replicate
