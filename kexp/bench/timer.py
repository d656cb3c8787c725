"""Times several arms in turn, on one fresh placement of their buffers and code."""

import dataclasses
import gc
import itertools
import math
import random
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kexp import ops
from kexp.bench import in_place, settings
from kexp.bench.calls import check_values, read_outputs, scrub, tensors
from kexp.bench.gradient_tolerance import gradient_answers
from kexp.bench.placement import Inputs
from kexp.bench.tolerance import Answer, Wrong, answers
from kexp.devices import host
from kexp.devices.device import Block, Device
from kexp.ops import gradients
from kexp.ops.op import Arguments
from kexp.records import Case, Replicate, Timing, Workload
from kexp.runtime.kernel import Kernel

BLOCK_NS = 100_000  # a thousand times the cost of reading the clock; the closer two samples, the more noise they share
GPU_BLOCK_NS = 2_000_000  # there, starting and ending a block takes tens of microseconds
ARM_NS = 16_000_000  # per arm and replicate: about the cost of setting up a random placement
ROUNDS = range(4, 65, 2)  # even, so that every order also runs reversed
LONG_CALL_NS = 20_000_000  # what the previous arm left in the caches no longer matters to a call of this length
# A CPU's last-level cache takes in an arm's data over several passes: a second call may take twice as long as a fifth.
WARMING_CALLS, SHORT_CALL_NS = 4, 1_000_000
STEADY, STEADY_BLOCKS = 1.15, 3  # warm-up ends when this many blocks in a row are this close
STRAY_FAULTS = 8  # the interpreter's own; a growing heap makes hundreds
MAX_WARM_UP_BLOCKS = 16


class Timer:
    def __init__(
        self, workload: Workload, device: Device, seed: int, mark: Callable[[str], Any] = lambda arm: None
    ) -> None:
        """`mark` is told which arm is about to run, so that a crash can be traced to it."""
        self.workload, self.device, self._mark = workload, device, mark
        self.block_ns = BLOCK_NS if device.spec.kind == "cpu" else GPU_BLOCK_NS
        self.op = ops.load(workload.op)
        self._constants = [place for place, name in enumerate(self.op.parameters) if name in self.op.constants]
        self.case = ops.timed_case(workload, seed)
        self.values = self._sample(self.case)
        self._other_values = self._changing_values(seed + 1)

    def _sample(self, case: Case) -> Arguments:
        """The op's arguments, and with `backward` the upstream gradients after them."""
        arguments = ops.sample_arguments(self.workload, case)
        if not self.workload.backward:
            return arguments
        with torch.no_grad():
            return *arguments, *gradients.sample_upstreams(case, ops.as_tuple(self.op.baseline(*arguments)))

    def as_timed(self, kernel: Kernel) -> Kernel:
        """The function of `values` whose time counts."""
        if not self.workload.backward:
            return kernel
        count = len(self.op.parameters)
        return gradients.training_step(kernel, count, gradients.trained(self.op, self.values[:count]))

    def inputs(self, rng: random.Random) -> Inputs:
        return Inputs(self.values, self.device, rng, self._constants, self.workload.model_bytes)

    def replicate(
        self, loaders: Mapping[str, Callable[[], Kernel]], seed: int, interleaved: bool = True, wary: bool = False
    ) -> Replicate:
        """Time one replicate. Arms load and run in random order, so that no arm benefits from its position.

        `wary` is for code that kexp did not write, and adds the test for cached results.
        """
        rng, before = random.Random(seed), settings.snapshot()
        inputs = self.inputs(rng)
        kernels, calls, call_ns = {}, {}, {}
        for arm in rng.sample(list(loaders), len(loaders)):
            self._mark(arm)
            kernels[arm] = inputs.rotating(loaders[arm]())
            self.device.time_block(kernels[arm], iter(inputs), len(inputs.sets))  # compiles, or packs the weights
            settings.check_unchanged(before)
        for arm in rng.sample(list(loaders), len(loaders)):
            self._mark(arm)
            call_ns[arm] = self._warm_up(kernels[arm], inputs)
            calls[arm] = math.ceil(self.block_ns / call_ns[arm])

        blocks: dict[str, list[Block]] = {arm: [] for arm in kernels}
        faults = dict.fromkeys(kernels, 0)
        longest_ns = max(self.block_ns, *call_ns.values())
        rounds = max(count for count in ROUNDS if count == ROUNDS[0] or count * longest_ns <= ARM_NS)
        turns = schedule(list(kernels), rounds, interleaved, rng)
        warming = self._warming_calls(min(call_ns.values()))
        gc.disable()
        with self.device.watch() as conditions:
            for previous, arm in itertools.pairwise(["", *turns]):
                self._mark(arm)
                if arm != previous and call_ns[arm] < LONG_CALL_NS:
                    self.device.time_block(kernels[arm], iter(inputs), warming)
                faults[arm] -= host.page_faults()
                block = self.device.time_block(kernels[arm], iter(inputs), calls[arm])
                faults[arm] += host.page_faults()
                blocks[arm].append(Block(block.call_ns, None, block.other_clocks_ns))
                del block
        gc.enable()

        slowdowns = self._slowdowns_on_new_values(kernels, inputs, seed) if wary else {}
        self._check_outputs(kernels, calls, inputs)
        timings = {arm: _timing(blocks[arm], calls[arm], faults[arm], slowdowns.get(arm)) for arm in loaders}
        return Replicate(seed, timings, waiting_share=conditions.waiting_share, disturbances=conditions.disturbances)

    def overhead_ns(self) -> float:
        """What the timing loop itself adds to each call."""
        calls = iter(self.inputs(random.Random(0)))
        return min(self.device.time_block(lambda *arguments: None, calls, 1000).call_ns for _ in range(5))

    def _warming_calls(self, shortest_ns: float) -> int:
        """The untimed calls that start a turn. Warmed arms share one number, so that none is warmer than another."""
        spec = self.device.spec
        return WARMING_CALLS if (spec.kind, spec.cache) == ("cpu", "hot") and shortest_ns < SHORT_CALL_NS else 1

    def _warm_up(self, kernel: Kernel, inputs: Inputs) -> float:
        """Runs blocks until their time settles and the heap stops growing, and returns the time per call."""
        count, times_ns = 1, []
        for _ in range(MAX_WARM_UP_BLOCKS):
            faults = host.page_faults()
            times_ns.append(self.device.time_block(kernel, iter(inputs), count).call_ns)
            count, recent = math.ceil(self.block_ns / times_ns[-1]), times_ns[-STEADY_BLOCKS:]
            steady = len(recent) == STEADY_BLOCKS and max(recent) < STEADY * min(recent)
            if (steady or times_ns[-1] > LONG_CALL_NS) and host.page_faults() - faults <= STRAY_FAULTS:
                break
        return min(recent)

    def _changing_values(self, seed: int) -> dict[int, torch.Tensor]:
        """Sample new values for the non-constant tensors, by position. Saved inputs are rolled instead."""
        saved = self.case.values == "saved"
        sampled = self.values if saved else self._sample(dataclasses.replace(self.case, seed=seed))
        return {
            index: value.roll(1 + seed % 7) if saved else value
            for index, value in enumerate(sampled)
            if torch.is_tensor(value) and index not in self._constants
        }

    def _slowdowns_on_new_values(self, kernels: Mapping[str, Kernel], inputs: Inputs, seed: int) -> dict[str, float]:
        """Return each arm's slowdown on new values. Timing repeats its values, which favours a kernel that caches."""
        new = self._changing_values(seed + 2)
        usual, slowdowns = {index: self.values[index] for index in new}, {}
        for arm, kernel in kernels.items():
            self._mark(arm)
            times_ns = []
            for values in (usual, usual, new):
                inputs.refill(values)
                times_ns.append(self.device.time_block(kernel, iter([inputs.last]), 1).call_ns)
            slowdowns[arm] = times_ns[2] / times_ns[1]
        return slowdowns

    def _check_outputs(self, kernels: Mapping[str, Kernel], calls: Mapping[str, int], inputs: Inputs) -> None:
        """Run each arm on other values and compare with eager; on a mismatch, confirm against float64."""
        self._mark("")
        inputs.refill(self._other_values)
        eager = [output.clone() for output in ops.as_tuple(self.as_timed(self.op.baseline)(*inputs.last))]
        for arm, kernel in kernels.items():
            self._mark(arm)
            scrub([torch.empty_like(output) for output in eager * 3])  # freed blocks hold the last arm's answer
            checked = in_place.as_function(self.op, kernel)
            result = self.device.time_block(checked, itertools.repeat(inputs.last), calls[arm]).output
            outputs = [output.clone() if torch.is_tensor(output) else None for output in ops.as_tuple(result)]
            if len(outputs) != len(eager) or not all(map(_near, outputs, eager)):
                expected = self._answers(inputs.last)
                try:
                    read_outputs(result, expected, self.device.torch_device)
                    check_values([output.cpu() for output in tensors(outputs)], expected)
                except Wrong as fault:
                    raise Wrong("timed_output", f"while it was timed, {fault.message}") from None
            del result, outputs

    def _answers(self, values: Arguments) -> list[Answer]:
        arguments, upstreams = values[: len(self.op.parameters)], values[len(self.op.parameters) :]
        found = answers(self.op, self.case, arguments, ops.DTYPES[self.workload.dtype])
        if not self.workload.backward:
            return found
        found += gradient_answers(self.workload, self.op, self.case, arguments, upstreams)
        return [dataclasses.replace(answer, is_bare=False) for answer in found]


def _near(output: torch.Tensor | None, eager: torch.Tensor) -> bool:
    if output is None or (output.shape, output.dtype, output.device) != (eager.shape, eager.dtype, eager.device):
        return False
    if not eager.is_floating_point():
        return output.equal(eager)
    tolerance = max(2 * torch.finfo(eager.dtype).eps, 4e-6)
    return bool((output - eager).abs_().max() <= tolerance * max(eager.max(), -eager.min()))


def schedule(arms: list[str], rounds: int, interleaved: bool, rng: random.Random) -> list[str]:
    """Give each arm `rounds` turns. Each random order is followed by its reverse, which cancels a steady drift."""
    if rounds == 1 or not interleaved:
        return [arm for arm in rng.sample(arms, len(arms)) for _ in range(rounds)]
    orders = [rng.sample(arms, len(arms)) for _ in range(rounds // 2)]
    return [arm for order in orders for arm in order + order[::-1]]


def _timing(blocks: list[Block], calls: int, page_faults: int, slowdown: float | None) -> Timing:
    others = {clock: tuple(block.other_clocks_ns[clock] for block in blocks) for clock in blocks[0].other_clocks_ns}
    return Timing(tuple(block.call_ns for block in blocks), calls, page_faults, others, slowdown)
