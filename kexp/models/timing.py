"""Times whole models in turn, each replicate on a new placement of their code, packed weights and buffers."""

import gc
import math
import random
import time
import traceback
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any

import torch

from kexp.bench.jobs import SLOW_START_S, Arms, WorkerContext
from kexp.bench.placement import MAX_OFFSET_BYTES
from kexp.bench.timer import schedule
from kexp.devices import host
from kexp.devices.device import Device
from kexp.kernels.family import Unfit
from kexp.models import inputs
from kexp.models.accuracy.compare import check_outputs
from kexp.models.accuracy.conditioning import Conditioning
from kexp.models.arm import Arm, ModuleArm
from kexp.models.baselines import BASELINES
from kexp.models.scenario import ModelCall, Scenario, copied, tensors_in
from kexp.models.sources.loading import load, twin, weights
from kexp.models.sources.source import one_line
from kexp.records import Candidate, DeviceSpec, Replicate, Shape, Timing
from kexp.runtime import precision
from kexp.runtime.kernel import import_entry

TURN_NS = 15_000_000  # the slowest arm's turn; before its turn, each arm runs this long untimed to win back the caches
MOST_CALLS = 32  # in one turn
LONG_RUN_NS = 50_000_000  # what the previous arm left in the caches no longer matters
SLOW_RUN_NS = 250_000_000  # a replicate is then one run of each arm
SLOW_ARM_USES = 5  # replicates, after which an arm that is slow to start is placed anew all the same
BASELINE_LEEWAY = 100  # times the tolerance: a baseline may round more freely, but must be the same model
# Relative L2 against eager. Eager itself rounds after every op in the short types, which a fused kernel does not.
TOLERANCES = {"float32": 1e-5, "bfloat16": 3e-2, "float16": 4e-3}

ArmKey = tuple[str, Scenario | None]  # a candidate's hash, and for a baseline the scenario that it was made for


@dataclass(frozen=True)
class ModelSettings:
    """What every changed model is held to."""

    tolerance: float
    pack: bool


def tolerance_of(dtype: str, device: DeviceSpec) -> float:
    """TF32 keeps ten bits of a GEMM's operands, as float16 does."""
    return TOLERANCES["float16" if dtype == "float32" and device.tf32 and device.kind == "cuda" else dtype]


@dataclass
class _Held:
    """An arm that the worker keeps between jobs."""

    arm: Any
    start_s: float
    run_ns: dict[Scenario, float] = field(default_factory=dict)  # of one whole run, in the scenarios that are warm
    uses: int = 0
    first_output: dict[Scenario, Any] = field(default_factory=dict)  # kept only in lower precision


@dataclass(frozen=True)
class ModelSubject:
    """A model at one size, as the stages time it. The methods that take a context are jobs."""

    scenario: Scenario
    settings: ModelSettings
    is_quick_to_start = False

    @property
    def shape(self) -> Shape:
        return self.scenario.shape

    def is_slow(self, replicate: Replicate) -> bool:
        return replicate.timings["eager"].samples_ns[0] * self.scenario.steps >= SLOW_RUN_NS

    def prepare(self, context: WorkerContext, baseline: Candidate) -> str | None:
        """Makes a baseline ready, or returns why it cannot run."""
        scenario, device = self.scenario, context.device.torch_device
        model, call = load(scenario.model, device).module, inputs.sample(scenario, device)
        try:
            arm: Arm = self._hold(context, baseline).arm
            output = arm.take_turn(scenario, call, context.device, 1)[1]
            if output is not None and scenario.phase == "forward":
                wanted = tensors_in(scenario.play(model, call))
                check_outputs(tensors_in(output), wanted, BASELINE_LEEWAY * self.settings.tolerance)
        except Unfit as unfit:
            return str(unfit)
        except Exception as error:
            traceback.print_exc()
            return getattr(error, "message", None) or one_line(error)
        return None

    def replicate(self, context: WorkerContext, arms: Arms, seed: int, interleaved: bool) -> Replicate:
        """Each sample is one run. The arms share the weights, and each changed model has packed copies of its own."""
        scenario, device, rng = self.scenario, context.device, random.Random(seed)
        release_arms(context, [_key(candidate, scenario) for candidate in arms.values()])
        slack, held = [_slack(rng)], {}
        call = copied(inputs.sample(scenario, device.torch_device))
        for name in rng.sample(list(arms), len(arms)):
            context.mark(name)
            slack.append(_slack(rng))
            held[name] = each = self._hold(context, arms[name])
            if scenario not in each.run_ns:
                output = _warm_up(each, scenario, call, device)
                each.first_output[scenario] = output if precision.FILE in arms[name].sources else None
            each.uses += 1

        run_ns = max(each.run_ns[scenario] for each in held.values())
        count = min(math.ceil(TURN_NS / run_ns), MOST_CALLS)
        samples_ns: dict[str, list[float]] = {name: [] for name in arms}
        outputs: dict[str, Any] = {}
        faults = dict.fromkeys(arms, 0)
        gc.disable()
        with device.watch() as conditions:
            for name in schedule(list(arms), 1 if run_ns > SLOW_RUN_NS else 2, interleaved, rng):
                context.mark(name)
                outputs.pop(name, None)
                own_ns = held[name].run_ns[scenario]
                lead_in = min(math.ceil(TURN_NS / own_ns), MOST_CALLS) if own_ns < LONG_RUN_NS else 0
                faults[name] -= host.page_faults()
                times_ns, outputs[name] = held[name].arm.take_turn(scenario, call, device, lead_in + count)
                faults[name] += host.page_faults()
                samples_ns[name] += times_ns[lead_in:]
        gc.enable()

        eager = next((name for name, candidate in arms.items() if candidate.name == "eager"), None)
        if eager and scenario.phase == "forward":
            context.mark("candidate")
            if precision.FILE in arms["candidate"].sources:  # the accuracy gate has judged how far it is from eager
                check_outputs(outputs["candidate"], held["candidate"].first_output[scenario], self.settings.tolerance)
            else:
                conditioning = _conditioning(context, scenario)
                check_outputs(outputs["candidate"], outputs[eager], self.settings.tolerance, conditioning.insist)
        timings = {name: Timing(tuple(samples_ns[name]), 1, faults[name]) for name in arms}
        return Replicate(seed, timings, waiting_share=conditions.waiting_share, disturbances=conditions.disturbances)

    def peak_bytes(self, context: WorkerContext, arms: Arms) -> dict[str, int]:
        """The weights, what kexp keeps beside them, and the most that one run takes from torch's allocator."""
        scenario, device, peaks = self.scenario, context.device, {}
        call = inputs.sample(scenario, device.torch_device)
        for name, candidate in arms.items():
            context.mark(name)
            arm = self._hold(context, candidate).arm
            transient = device.peak_bytes(partial(scenario.play, arm.module, call))
            kept = arm.handle.packed_bytes + arm.handle.scratch_bytes if arm.handle else 0
            peaks[name] = sum(tensor.nbytes for tensor in weights(arm.module)) + kept + transient
        return peaks

    def _hold(self, context: WorkerContext, candidate: Candidate) -> _Held:
        scenario, device = self.scenario, context.device
        held, key = _held(context), _key(candidate, scenario)
        if key not in held:
            model, began = load(scenario.model, device.torch_device).module, time.monotonic()
            if candidate.family == "baseline":
                arm = BASELINES[candidate.name](model, scenario, inputs.sample(scenario, device.torch_device), device)
            else:
                module, apply = twin(model), import_entry(context.sources / candidate.sha256, candidate.entry)
                arm = ModuleArm(module, apply(module, pack=self.settings.pack))
            held[key] = _Held(arm, time.monotonic() - began)
        return held[key]


@cache
def _held(context: WorkerContext) -> dict[ArmKey, _Held]:
    return {}


def _key(candidate: Candidate, scenario: Scenario) -> ArmKey:
    """A baseline is made for one input, and a changed model serves all."""
    return candidate.sha256, scenario if candidate.family == "baseline" else None


def release_arms(context: WorkerContext, wanted: Collection[ArmKey] = ()) -> None:
    """Frees the arms that are not `wanted`, and the changed models that are due for new code and packed weights."""
    held = _held(context)
    for key, each in list(held.items()):
        is_baseline, most_uses = key[1] is not None, 1 if each.start_s < SLOW_START_S else SLOW_ARM_USES
        if key not in wanted or (not is_baseline and each.uses >= most_uses):
            del held[key]
            if handle := getattr(each.arm, "handle", None):
                handle.undo()


@lru_cache(maxsize=1)
def _conditioning(context: WorkerContext, scenario: Scenario) -> Conditioning:
    device = context.device.torch_device
    eager = load(scenario.model, device).module
    return Conditioning(lambda module: scenario.play(module, inputs.sample(scenario, device)), eager)


def _warm_up(held: _Held, scenario: Scenario, call: ModelCall, device: Device) -> Any:
    """Returns the first run's output. That run packs weights, so it is part of the start. A slow model gets no second.

    On a GPU it always does, since starting cuBLAS and loading kernels can make any model look slow.
    """
    [first_ns], output = held.arm.take_turn(scenario, call, device, 1)
    held.start_s += 0 if held.run_ns else first_ns * scenario.steps / 1e9
    if first_ns * scenario.steps < 2 * SLOW_RUN_NS or device.spec.kind != "cpu":
        [first_ns], _ = held.arm.take_turn(scenario, call, device, 1)
    held.run_ns[scenario] = first_ns * scenario.steps
    return output


def _slack(rng: random.Random) -> torch.Tensor:
    """While it is held, it moves whatever the heap hands out next."""
    return torch.empty(rng.randrange(MAX_OFFSET_BYTES), dtype=torch.uint8)
