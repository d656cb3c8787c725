"""The usual rule: time one, time the other, compare. It is here so that calibration can show what is wrong with it."""

from collections.abc import Sequence
from dataclasses import dataclass

from kexp.gates.gate import Gate
from kexp.gates.statistics import time_ns
from kexp.records import Replicate, Verdict


@dataclass(frozen=True)
class BlockGate(Gate):
    name = "block"
    interleaved = False
    caveat = "gate=block bounds no error and often promotes noise; use gate=sequential for a verdict to rely on."

    def admit(self, attempt: int) -> None:
        """This gate has no alpha budget."""

    def decide(self, replicates: Sequence[Replicate], attempt: int) -> Verdict:
        gain = time_ns(replicates[:1], "incumbent") / time_ns(replicates[:1], "candidate") - 1
        return Verdict("promoted" if gain > self.threshold else "rejected", f"one block showed {gain:+.1%}", 1)
