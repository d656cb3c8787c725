"""The default gate: a betting test on the sign of each replicate. It bounds false promotions over any study."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from kexp.errors import KexpError
from kexp.gates.gate import Gate, check_alpha
from kexp.gates.statistics import log_speedup
from kexp.records import Replicate, Verdict

STAKES = (0.2, 0.4, 0.6, 0.8, 0.94)  # low ones pay on a slight edge and high ones on a clear gain
MOST_REPLICATES = 1000  # beyond this the evidence can overflow a float


def evidence(wins: int, losses: int) -> float:
    """The e-value: wealth from 1, split over the stakes. A supermartingale if wins are no likelier than losses."""
    return fmean((1 + stake) ** wins * (1 - stake) ** losses for stake in STAKES)


@dataclass(frozen=True)
class SequentialGate(Gate):
    """Attempt k promotes at evidence k (k + 1) / alpha.

    By Ville's inequality a candidate that does not clear the threshold gets there with chance alpha / (k (k + 1)) at
    most, and these sum to alpha. A promotion is refunded: it was either true, or the one false event that is bounded.
    """

    alpha: float
    give_up: float
    max_replicates: int

    name = "sequential"
    refunds = True

    def needed(self, attempt: int) -> float:
        return attempt * (attempt + 1) / self.alpha

    def admit(self, attempt: int) -> None:
        check_alpha(self.alpha)
        if not (0 <= self.give_up < 1 and 1 <= self.max_replicates <= MOST_REPLICATES):
            raise KexpError(f"gate.give_up must be from 0 to below 1, and gate.max_replicates 1 to {MOST_REPLICATES}.")
        if evidence(self.max_replicates, 0) < self.needed(attempt):
            raise KexpError(
                f"Nothing could pass: {self.max_replicates} wins in a row fall short of alpha {self.alpha} on attempt "
                f"{attempt}. Raise gate.max_replicates."
            )

    def decide(self, replicates: Sequence[Replicate], attempt: int) -> Verdict | None:
        count = len(replicates)
        wins = sum(log_speedup(replicate) > math.log1p(self.threshold) for replicate in replicates)
        wealth = evidence(wins, count - wins)
        tally = f"it beat the incumbent by more than {100 * self.threshold:g}% in {wins} of {count} replicates"
        if wealth >= self.needed(attempt):
            return Verdict("promoted", tally, count)
        if wealth < self.give_up:
            return Verdict("rejected", tally, count)
        if count >= self.max_replicates:
            return Verdict("inconclusive", f"{tally}, so its gain is too near the threshold to tell", count)
        return None
