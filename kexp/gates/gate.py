"""What all gates share: the improvement threshold and the stability gate."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import ClassVar

from kexp.errors import KexpError
from kexp.gates.statistics import INTERVAL_VALUES, log_speedup, median_interval, time_ns
from kexp.records import Replicate, Verdict

PATIENCE = 12  # disturbed replicates that are always measured again: enough to outlast a short burst
DRIFT_REPLICATES = 9  # with fewer, a third of them is too few for a median
REMEMBERING = 1.2  # a slowdown on new values that suggests caching; above single calls' usual noise on a busy machine

CONTENDED = (
    "a core was contended, and kernels then time the scheduler; stop the other work, or lower `threads` to the "
    "number of idle cores"
)


@dataclass(frozen=True)
class Gate(ABC):
    threshold: float
    max_waiting_share: float
    max_drift: float

    name: ClassVar[str]
    interleaved: ClassVar[bool] = True  # whether the arms take turns within a replicate
    refunds: ClassVar[bool] = False  # whether a promotion refunds its attempt to the study's alpha budget
    caveat: ClassVar[str | None] = None  # what every run that uses the gate must say

    def __post_init__(self) -> None:
        if not 0 <= self.threshold < math.inf:
            raise KexpError(f"gate.threshold is {self.threshold}; give a gain of 0 or more, such as 0.01 for 1%.")
        if not (0 < self.max_waiting_share <= 1 and self.max_drift > 0):
            raise KexpError("gate.max_waiting_share must be above 0 and at most 1, and gate.max_drift above 0.")
        self.admit(1)

    @abstractmethod
    def admit(self, attempt: int) -> None:
        """Raise if no possible samples could lead to a promotion on this attempt."""

    @abstractmethod
    def decide(self, replicates: Sequence[Replicate], attempt: int) -> Verdict | None:
        """The verdict on undisturbed replicates, or None to ask for another."""

    def judge(self, replicates: Sequence[Replicate], attempt: int) -> Verdict | None:
        """The verdict on all replicates so far, or None to ask for another.

        A replicate is excluded only for a disturbance that the device reported, never for its times, to avoid bias.
        """
        steady = [replicate for replicate in replicates if not self.disturbance(replicate)]
        causes = [cause for cause in map(self.disturbance, replicates) if cause]
        if len(causes) > max(PATIENCE, len(steady)):
            reason = f"in {len(causes)} of {len(replicates)} replicates {max(causes, key=causes.count)}"
            return Verdict("inconclusive", reason, len(replicates), unstable=True)
        verdict = self.decide(steady, attempt) if steady else None
        if verdict and (drift := self.drift(steady)):
            return Verdict("inconclusive", drift, len(replicates), unstable=True)
        if verdict and verdict.decision == "promoted" and (memory := remembers(steady)):
            return Verdict("rejected", memory, len(replicates))
        return verdict

    def disturbance(self, replicate: Replicate) -> str | None:
        return disturbance(replicate.waiting_share, replicate.disturbances, self.max_waiting_share)

    def drift(self, replicates: Sequence[Replicate]) -> str | None:
        """Report a trend in the incumbent's time across all thirds of the replicates, if the thirds' verdicts differ.

        Pairing already cancels the machine's speed itself, which on a shared host steps up and down all day.
        """
        if len(replicates) < DRIFT_REPLICATES:
            return None
        third = len(replicates) // 3
        parts = (replicates[:third], replicates[third:-third], replicates[-third:])
        early, middle, late = (time_ns(part, "incumbent") for part in parts)
        steps, least = (math.log(middle / early), math.log(late / middle)), math.log1p(self.max_drift) / 2
        answers = {median(map(log_speedup, part)) > math.log1p(self.threshold) for part in parts}
        if len(answers) == 1 or not (min(steps) > least or max(steps) < -least):
            return None
        return (
            f"the incumbent's own time drifted by {late / early - 1:+.0%} during the decision, and the gain with it; "
            "let the machine settle, or fix its power settings, and run again"
        )


def disturbance(waiting_share: float, reported: Sequence[str], max_waiting_share: float) -> str | None:
    """Why a stretch of timing does not count, with the remedy, or None."""
    if reported:
        return reported[0]
    return CONTENDED if waiting_share > max_waiting_share else None


def remembers(replicates: Sequence[Replicate]) -> str | None:
    """Return a reason to reject a candidate that, unlike the incumbent, is clearly slower on unseen values."""
    pairs = [[each.timings[arm].new_values_slowdown for arm in ("candidate", "incumbent")] for each in replicates]
    slowdowns = [ours / theirs for ours, theirs in pairs if ours and theirs]
    if len(slowdowns) < INTERVAL_VALUES or (slowdown := median_interval(slowdowns)).low < REMEMBERING:
        return None
    return f"it is fast only on values that it has seen, and takes {slowdown.estimate:.1f} times as long on new ones"


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise KexpError(f"gate.alpha is {alpha}; give a probability above 0 and below 1.")
