import itertools
import random
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from kexp.gates import SequentialGate
from kexp.gates.gate import PATIENCE
from kexp.records import Candidate, DeviceSpec, Measured, Note, Replicate, Timing
from kexp.search.context import steady_times_ns
from kexp.search.stages import Stages

GATE = SequentialGate(0.01, 0.15, 0.5, alpha=0.001, give_up=0.03, max_replicates=150)
ARMS = {name: Candidate("torch", name, {"kernel.py": name}) for name in ("candidate", "eager", "compile")}


class BusyBench:
    """Other work runs during the replicates whose numbers are in `burst`."""

    device, lasting = DeviceSpec(), nullcontext

    def __init__(self, burst):
        self.burst, self.numbers = burst, itertools.count()

    def warm_replicate(self, subject, arms, seed):
        timings = dict.fromkeys(arms, Timing((100.0, 100.0), 1))
        return Replicate(seed, timings, waiting_share=float(next(self.numbers) in self.burst))

    def replicates(self, subject, arms, rng):
        while True:
            yield self.warm_replicate(subject, arms, 0)


def report(burst, is_quick_to_start):
    """The number of replicates that were measured, and whether the times were called doubtful."""
    subject = SimpleNamespace(shape=(8,), is_quick_to_start=is_quick_to_start, is_slow=lambda replicate: False)
    records = list(Stages(BusyBench(burst), GATE, subject, random.Random(0)).report(ARMS))
    return sum(isinstance(each, Measured) for each in records), any(isinstance(each, Note) for each in records)


@pytest.mark.parametrize("is_quick_to_start", [True, False], ids=["an op", "a model"])
def test_a_report_outlasts_a_short_burst_wherever_it_falls_and_gives_up_on_a_long_one(is_quick_to_start):
    wanted, _ = report((), is_quick_to_start)
    for start in range(wanted):
        assert report(range(start, start + PATIENCE - 1), is_quick_to_start) == (wanted + PATIENCE - 1, False)
    measured, is_doubtful = report(range(1000), is_quick_to_start)
    assert is_doubtful and measured <= 2 * wanted + PATIENCE


def test_the_time_behind_a_prediction_outlasts_a_short_burst_too():
    assert steady_times_ns(BusyBench(range(PATIENCE - 1)), None, ARMS, 0.15) == dict.fromkeys(ARMS, 100)
    assert steady_times_ns(BusyBench(range(1000)), None, ARMS, 0.15) is None
