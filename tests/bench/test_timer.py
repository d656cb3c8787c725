import collections
import itertools
import random

import pytest
import torch

from kexp.bench.timer import Timer
from kexp.devices.cpu import Cpu
from kexp.devices.device import Block
from kexp.records import DeviceSpec, OpSpec, Workload

WORKLOAD = Workload(OpSpec("softmax"), (4, 64))


class FixedClock(Cpu):
    """Every call takes 100 us, and the cache holds four inputs."""

    def time_block(self, kernel, calls, count):
        return Block(100_000, super().time_block(kernel, calls, count).output)

    def cache_bytes(self):
        return 4096


def calls_of(seed, cache="hot", interleaved=True):
    """Each call's arm, input address and input values, and the order in which the arms were loaded."""
    calls, loaded = [], []

    def loader(arm):
        def kernel(x):
            calls.append((arm, x.data_ptr(), x.clone()))
            return torch.softmax(x, -1)

        return lambda: loaded.append(arm) or kernel

    timer = Timer(WORKLOAD, FixedClock(DeviceSpec(cache=cache)), 0)
    timer.replicate({arm: loader(arm) for arm in "ab"}, seed, interleaved)
    return calls, loaded


def turns(calls):
    return sum(this[0] != following[0] for this, following in itertools.pairwise(calls))


def test_arms_take_turns_unless_the_gate_asks_for_blocks():
    assert turns(calls_of(0)[0]) >= 16
    assert turns(calls_of(0, interleaved=False)[0]) <= 5


@pytest.mark.full
def test_the_order_of_loading_is_drawn():
    assert {calls_of(seed)[1][0] for seed in range(8)} == {"a", "b"}


def test_the_last_calls_have_other_values_than_the_timed_ones():
    values = [x for _, _, x in calls_of(0)[0]]
    assert not values[0].eq(values[-1]).any()


def test_a_wary_replicate_shows_what_remembering_saves():
    class Work(FixedClock):
        """A call takes as long as the results that it computes."""

        def time_block(self, kernel, calls, count):
            before = len(computed)
            output = super().time_block(kernel, calls, count).output
            return Block(100_000 * (1 + 9 * (len(computed) - before) / count), output)

    def honest(x):
        computed.append(x)
        return torch.softmax(x, -1)

    def remembering(x):
        if (key := float(x.norm())) not in seen:
            seen[key] = honest(x)
        return seen[key].clone()

    computed, seen = [], {}
    loaders = {"honest": lambda: honest, "remembering": lambda: remembering}
    timings = Timer(WORKLOAD, Work(DeviceSpec()), 0).replicate(loaders, 5, wary=True).timings
    assert {arm: timing.new_values_slowdown for arm, timing in timings.items()} == {"honest": 1, "remembering": 10}


def test_placement_is_drawn_from_the_seed():
    timer = Timer(WORKLOAD, Cpu(DeviceSpec()), 0)
    offsets = [timer.inputs(random.Random(seed)).last[0].storage_offset() for seed in (1, 2, 3, 1)]
    assert len(set(offsets)) == 3
    assert offsets[0] == offsets[-1]


def test_a_cold_cache_rotates_through_twice_its_size():
    addresses = collections.Counter(address for _, address, _ in calls_of(0, "cold")[0])
    assert len(addresses) * 4 * 64 * 4 > 2 * 4096
    assert len({address for _, address, _ in calls_of(0)[0]}) == 1


def test_no_arm_is_timed_while_the_cache_is_still_taking_in_its_data():
    class SlowToWarm(FixedClock):
        """An arm's first four calls after another's take twice as long."""

        def time_block(self, kernel, calls, count):
            output = super().time_block(kernel, calls, count).output
            return Block(100_000 if called[-5:] == [called[-1]] * 5 else 200_000, output)

    called = []
    loaders = {arm: lambda arm=arm: lambda x: called.append(arm) or torch.softmax(x, -1) for arm in "ab"}
    replicate = Timer(WORKLOAD, SlowToWarm(DeviceSpec()), 0).replicate(loaders, 0)
    assert {ns for timing in replicate.timings.values() for ns in timing.samples_ns} == {100_000}
