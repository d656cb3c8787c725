"""The three stages of timing. Each yields its replicates as records and returns what it found."""

import math
import random
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

from kexp.bench.bench import Bench
from kexp.bench.worker import JobFailed
from kexp.gates import Gate
from kexp.gates.statistics import log_speedup
from kexp.records import Candidate, Measured, Replicate, Shape, Stage, Trial, Verdict, Workload

T = TypeVar("T")
Arms = Mapping[str, Candidate]
Stream = Generator[Measured, None, T]

SCREEN_REPLICATES = 3  # per halving, so that one unlucky memory placement cannot eliminate the best
REPORT_REPLICATES = 11  # about twice the six independent ones that bound a median
REPORT_SPAN_S = 5.0  # load on a shared host changes within seconds, and the interval must include that
MAX_MEASUREMENTS = 3  # on a disturbed machine, try up to this multiple of the wanted number of replicates


class ArmFailed(Exception):
    """An arm crashed, hung or went wrong while it was timed."""

    def __init__(self, arm: str, trial: Trial) -> None:
        super().__init__(trial.reason)
        self.arm, self.trial = arm, trial


@contextmanager
def blame(shape: Shape, arms: Arms) -> Iterator[None]:
    """Turns a job that failed during an arm's turn into that arm's failure."""
    try:
        yield
    except JobFailed as failed:
        if failed.mark not in arms:
            raise
        trial = Trial(shape, arms[failed.mark].sha256, failed.status, failed.reason, failed.failure)
        raise ArmFailed(failed.mark, trial) from None


@dataclass(frozen=True)
class Stages:
    bench: Bench
    gate: Gate
    workload: Workload
    rng: random.Random

    def screen(self, candidates: Sequence[Candidate]) -> Stream[Candidate]:
        """Successive halving. Its samples pick one candidate and decide nothing else."""
        arms = {candidate.sha256[:12]: candidate for candidate in candidates}
        while len(arms) > 1:
            replicates = yield from self.measure("screen", arms, SCREEN_REPLICATES)
            pace = next(iter(arms))
            gains = {arm: median(log_speedup(replicate, pace, arm) for replicate in replicates) for arm in arms}
            arms = {arm: arms[arm] for arm in sorted(arms, key=lambda arm: -gains[arm])[: math.ceil(len(arms) / 2)]}
        return next(iter(arms.values()))

    def confirm(self, arms: Arms, attempt: int) -> Stream[Verdict]:
        """Fresh replicates until the gate has a verdict on `candidate` against `incumbent`."""
        replicates: list[Replicate] = []
        with (
            self.blame(arms),
            closing(self.bench.replicates(self.workload, arms, self.rng, self.gate.interleaved)) as new,
        ):
            while (verdict := self.gate.judge(replicates, attempt)) is None:
                replicates.append(next(new))
                yield self._record("confirm", arms, replicates[-1])
        return verdict

    def report(self, arms: Arms) -> Stream[list[Replicate]]:
        """New replicates, since those that won the decision are biased toward the winner."""
        return (yield from self.measure("report", arms, REPORT_REPLICATES, REPORT_SPAN_S))

    def blame(self, arms: Arms) -> AbstractContextManager[None]:
        return blame(self.workload.shape, arms)

    def measure(self, stage: Stage, arms: Arms, count: int, span_s: float = 0) -> Stream[list[Replicate]]:
        """Return `count` undisturbed replicates from the warm worker, topped up with disturbed ones if necessary."""
        steady: list[Replicate] = []
        disturbed: list[Replicate] = []
        with self.blame(arms):
            while len(steady) < count and len(disturbed) < (MAX_MEASUREMENTS - 1) * count:
                with self.bench.lasting(span_s / count):
                    replicate = self.bench.warm_replicate(self.workload, arms, self.rng.getrandbits(32))
                (disturbed if self.gate.disturbance(replicate) else steady).append(replicate)
                yield self._record(stage, arms, replicate)
        return (steady + disturbed)[:count]

    def _record(self, stage: Stage, arms: Arms, replicate: Replicate) -> Measured:
        return Measured(self.workload.shape, stage, {arm: arms[arm].sha256 for arm in arms}, replicate)
