"""The stages of timing, for ops and models alike. Each yields its replicates as records and returns what it found."""

import math
import random
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

from kexp.bench.bench import Bench, Subject
from kexp.bench.jobs import Arms
from kexp.bench.worker import JobFailed
from kexp.gates import Gate, statistics
from kexp.gates.gate import PATIENCE
from kexp.notation import doubt
from kexp.records import (
    Candidate,
    Decided,
    Interval,
    Measured,
    Note,
    Record,
    Replicate,
    Stage,
    Trial,
    Verdict,
    shape_text,
)
from kexp.search.study import Study

T = TypeVar("T")
Steps = Generator[Record, None, T]

SCREEN_REPLICATES = 3  # per halving, so that one unlucky memory placement cannot eliminate the best
FEWEST_REPLICATES = statistics.INTERVAL_VALUES  # a slow subject's report gets no more
REPORT_REPLICATES = 11  # about twice the six independent ones that bound a median
REPORT_WORKERS, REPORTS_PER_WORKER = statistics.INTERVAL_VALUES, 2
MAX_MEASUREMENTS = 3  # on a disturbed machine, try up to this multiple of the wanted number of replicates


class ArmFailed(Exception):
    """An arm crashed, hung or went wrong while it was timed."""

    def __init__(self, arm: str, trial: Trial) -> None:
        super().__init__(trial.reason)
        self.arm, self.trial = arm, trial


@dataclass(frozen=True)
class Stages:
    bench: Bench
    gate: Gate
    subject: Subject
    rng: random.Random

    def screen(self, candidates: Sequence[Candidate]) -> Steps[Candidate]:
        """Successive halving. Its samples pick one candidate and decide nothing else."""
        arms = {candidate.sha256[:12]: candidate for candidate in candidates}
        while len(arms) > 1:
            gains = yield from self.gains(arms)
            arms = {arm: arms[arm] for arm in sorted(arms, key=lambda arm: -gains[arm])[: math.ceil(len(arms) / 2)]}
        return next(iter(arms.values()))

    def gains(self, arms: Arms) -> Steps[dict[str, float]]:
        """Each arm's log speedup over the first, in a short screen."""
        replicates, pace = (yield from self.measure("screen", arms, SCREEN_REPLICATES)), next(iter(arms))
        return {arm: median(statistics.log_speedup(each, pace, arm) for each in replicates) for arm in arms}

    def decide(self, study: Study, arms: Arms) -> Steps[Verdict]:
        """Confirm at the cost of one attempt of the study's alpha budget."""
        attempt = study.begin(self.gate)
        verdict = yield from self.confirm(arms, attempt)
        yield Decided(self.subject.shape, arms["candidate"].sha256, arms["incumbent"].sha256, attempt, verdict)
        return verdict

    def confirm(self, arms: Arms, attempt: int, stage: Stage = "confirm") -> Steps[Verdict]:
        """Replicates from fresh processes, until the gate has a verdict on `candidate` against `incumbent`."""
        replicates: list[Replicate] = []
        fresh = self.bench.replicates(self.subject, arms, self.rng, self.gate.interleaved)
        with self.blame(arms), closing(fresh):
            while (verdict := self.gate.judge(replicates, attempt)) is None:
                replicates.append(next(fresh))
                yield self._record(stage, arms, replicates[-1])
        return verdict

    def confirm_together(self, pairs: Sequence[Arms]) -> Iterator[tuple[list[Measured], Verdict]]:
        """Confirm several pairs as first attempts, in one series of processes. Each has replicates of its own."""
        pending, taken = dict(enumerate(pairs)), {place: list[Replicate]() for place in range(len(pairs))}
        rounds = self.bench.rounds(self.subject, pending, self.rng, self.gate.interleaved)
        with self.blame(pairs[0]), closing(rounds):
            while pending:
                for place, replicate in next(rounds).items():
                    taken[place].append(replicate)
                    if verdict := self.gate.judge(taken[place], 1):
                        arms = pending.pop(place)
                        yield [self._record("confirm", arms, each) for each in taken[place]], verdict

    def report(self, arms: Arms, span_s: float = 0) -> Steps[tuple[list[Replicate], dict[str, Interval]]]:
        """New replicates, since those that won the decision are biased, and the speedup over each baseline.

        They take `span_s` or longer. The first has every arm. A baseline that fails, other than eager, is left out.
        """
        try:
            replicates = yield from self._reported(arms, span_s)
        except ArmFailed as failed:
            if failed.arm in ("candidate", "eager"):
                raise
            yield Note(f"The baseline {failed.arm} is left out at {shape_text(self.subject.shape)}, since {failed}")
            return (yield from self.report({name: arms[name] for name in arms if name != failed.arm}, span_s))
        if cause := self.disturbance(replicates):
            yield Note(doubt(cause))
        baselines, is_brief = [name for name in arms if name != "candidate"], self.subject.is_quick_to_start
        return replicates, {name: statistics.speedup_in_one_sitting(replicates, name, is_brief) for name in baselines}

    def disturbance(self, replicates: Sequence[Replicate]) -> str | None:
        return next(filter(None, map(self.gate.disturbance, replicates)), None)

    def _reported(self, arms: Arms, span_s: float) -> Steps[list[Replicate]]:
        """A process has a bias of its own, so six take part. That is too slow on a GPU, or for torch.compile."""
        if self.bench.device.kind != "cpu" or arms["candidate"].family == "compile":
            return (yield from self._from_warm_worker(arms, span_s))
        confirmed = {name: arm for name, arm in arms.items() if name in ("candidate", "eager", "default")}
        replicates: list[Replicate] = []
        if not self.subject.is_quick_to_start:
            replicates += yield from self._from_warm_worker(arms, span_s)
            for _ in range(REPORT_WORKERS - 1):
                replicates += yield from self._from_new_worker(confirmed, 1, replicates)
            return replicates
        for _ in range(REPORT_WORKERS):
            with self.bench.lasting(span_s / REPORT_WORKERS):
                if confirmed != arms:  # the other baselines take seconds to load
                    replicates += yield from self._extending(replicates, arms, REPORTS_PER_WORKER, self._warm(arms))
                replicates += yield from self._from_new_worker(confirmed, REPORTS_PER_WORKER, replicates)
        return replicates

    def _from_warm_worker(self, arms: Arms, span_s: float) -> Steps[list[Replicate]]:
        warm = self._warm(arms, span_s / REPORT_REPLICATES)
        replicates = yield from self._extending([], arms, FEWEST_REPLICATES, warm)
        if not self.subject.is_slow(replicates[0]):
            replicates += yield from self._extending(replicates, arms, REPORT_REPLICATES - FEWEST_REPLICATES, warm)
        return replicates

    def _from_new_worker(self, arms: Arms, count: int, earlier: Sequence[Replicate]) -> Steps[list[Replicate]]:
        with closing(self.bench.replicates(self.subject, arms, self.rng)) as fresh:
            return (yield from self._extending(earlier, arms, count, fresh))

    def _extending(
        self, earlier: Sequence[Replicate], arms: Arms, count: int, source: Iterator[Replicate]
    ) -> Steps[list[Replicate]]:
        """One disturbed replicate makes a whole report doubtful, so wait as long as the gate would, until it is."""
        return self._undisturbed("report", arms, count, source, 0 if self.disturbance(earlier) else PATIENCE)

    def measure(self, stage: Stage, arms: Arms, count: int) -> Steps[list[Replicate]]:
        return self._undisturbed(stage, arms, count, self._warm(arms))

    def _warm(self, arms: Arms, each_s: float = 0) -> Iterator[Replicate]:
        while True:
            with self.bench.lasting(each_s):
                replicate = self.bench.warm_replicate(self.subject, arms, self.rng.getrandbits(32))
            yield replicate

    def _undisturbed(
        self, stage: Stage, arms: Arms, count: int, source: Iterator[Replicate], patience: int = 0
    ) -> Steps[list[Replicate]]:
        """Return `count` undisturbed replicates, topped up with disturbed ones if necessary."""
        steady: list[Replicate] = []
        disturbed: list[Replicate] = []
        with self.blame(arms):
            while len(steady) < count and len(disturbed) < max((MAX_MEASUREMENTS - 1) * count, patience):
                replicate = next(source)
                (disturbed if self.gate.disturbance(replicate) else steady).append(replicate)
                yield self._record(stage, arms, replicate)
        return (steady + disturbed)[:count]

    @contextmanager
    def blame(self, arms: Arms) -> Iterator[None]:
        """Turns a job that failed during an arm's turn into that arm's failure."""
        try:
            yield
        except JobFailed as failed:
            if failed.mark not in arms:
                raise
            trial = Trial(self.subject.shape, arms[failed.mark].sha256, failed.status, failed.reason, failed.failure)
            raise ArmFailed(failed.mark, trial) from None

    def _record(self, stage: Stage, arms: Arms, replicate: Replicate) -> Measured:
        return Measured(self.subject.shape, stage, {arm: arms[arm].sha256 for arm in arms}, replicate)
