"""A worker's context, and the jobs that run in it. No other process imports a candidate."""

import mmap
import os
import random
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import filelock
import torch

from kexp import devices, ops
from kexp.bench import mutants, settings
from kexp.bench.calls import tensors
from kexp.bench.errors import INTERPRETED_BFLOAT16, fault_of, library_traceback
from kexp.bench.timer import Timer
from kexp.bench.tolerance import Wrong
from kexp.bench.validate import Validator
from kexp.devices import preflight
from kexp.ops.gradients import frozen_places
from kexp.records import Candidate, DeviceSpec, Failure, Replicate, Shape, Trial, Workload
from kexp.runtime import native, packed
from kexp.runtime.imports import located
from kexp.runtime.kernel import Kernel, import_entry
from kexp.runtime.op import by_shape, guard, with_fallback

MARK_BYTES = 256
MAX_BUILD_MESSAGE = 4000  # characters; a compiler's first error comes after its command line
SLOW_START_S = 0.5  # a kernel that takes longer to load and make its first call is loaded once per worker

Arms = Mapping[str, Candidate]

_load_order: dict[str, int] = {}  # of the users' kernels in this process, by hash


class WorkerContext:
    def __init__(self, spec: DeviceSpec, sources: Path, mark_file: Path) -> None:
        self.sources = sources
        with mark_file.open("r+b") as file:
            self._mark = mmap.mmap(file.fileno(), MARK_BYTES)
        self.device = devices.make(spec)
        self.device.configure()
        torch.set_grad_enabled(False)
        self._validator: Validator | None = None
        self._timer: Timer | None = None
        self._kept: dict[str, Kernel] = {}

    def mark(self, text: str) -> None:
        """Record what is running in shared memory, which the parent can read after a crash. Does not wake it."""
        self._mark[:] = text.encode()[:MARK_BYTES].ljust(MARK_BYTES)

    def validator(self, workload: Workload, seed: int) -> Validator:
        if self._validator is None or self._validator.workload != workload:
            self._validator = Validator(workload, self.device, seed)
        return self._validator

    def timer(self, workload: Workload, seed: int) -> Timer:
        if self._timer is None or self._timer.workload != workload:
            self._timer = Timer(workload, self.device, seed, self.mark)
        return self._timer

    def load(self, workload: Workload, candidate: Candidate, guarded: bool = True) -> Kernel:
        """Load a fresh copy, guarded as in an op's bundle, unless it is a baseline or a model's fused kernel."""
        with _own_extensions(candidate):
            kernel = import_entry(self.sources / candidate.sha256, candidate.entry)
        if not guarded or candidate.family == "baseline" or workload.op.name == "fused":
            return kernel
        frozen = frozen_places(ops.load(workload.op)) if workload.backward else None
        return guard(kernel, ops.DTYPES[workload.dtype], self.device.spec.kind, frozen)

    def load_for_timing(self, timer: Timer, candidate: Candidate, arm: str) -> Kernel:
        key = f"{arm} {candidate.sha256} {timer.workload}"
        if key in self._kept:
            return self._kept[key]
        arguments = tuple(
            value.to(self.device.torch_device, copy=bool(timer.op.updates)).detach()
            if torch.is_tensor(value)
            else value
            for value in timer.values
        )
        start = time.monotonic()
        kernel = self.load(timer.workload, candidate)
        if candidate.family != "baseline":
            if timer.workload.dispatched:
                kernel = by_shape(
                    {tuple(tensor.shape for tensor in tensors(arguments[: len(timer.op.parameters)])): kernel}
                )
            is_generated = timer.workload.op.problem and candidate.family == "cpp"
            kernel = with_fallback(kernel, _declined if is_generated else timer.op.baseline)
        kernel = timer.as_timed(kernel)
        kernel(*arguments)
        if time.monotonic() - start > SLOW_START_S:
            self._kept[key] = kernel
        return kernel


def _declined(*arguments: object) -> None:
    """A compiled problem's guards may depend on values, and eager's time must not pass for its own."""
    raise Wrong("state", "it declined a call while it was timed")


@contextmanager
def _own_extensions(candidate: Candidate) -> Iterator[None]:
    """torch keys its extensions by name alone, and a killed build leaves a lock file that hangs every later one."""
    if candidate.family != "file":
        yield
        return
    # torch builds the second extension of a name as name_v1, so each position in the load order has its own build.
    place = _load_order.setdefault(candidate.sha256, len(_load_order))
    folder = native.cache_folder() / "extensions" / f"{candidate.sha256}-{place}"
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    with filelock.FileLock(folder.with_suffix(".lock")):
        for stale in folder.glob("*/lock"):
            stale.unlink()
        yield


def validate(
    context: WorkerContext, workload: Workload, candidate: Candidate, seed: int, case: str | None = None
) -> Trial:
    validator, before = context.validator(workload, seed), settings.snapshot()
    is_users = candidate.family == "file"
    context.mark("loading")
    try:
        # Its author also calls a kernel outside any bundle, so it meets the mixed dtypes that the guard would decline.
        kernel = context.load(workload, candidate, guarded=not is_users)
        settings.check_unchanged(before)
    except Wrong as fault:
        failure = Failure(fault.kind, fault.message)
        return Trial(workload.shape, candidate.sha256, "wrong", f"on loading, {fault.message}", failure)
    except Exception as error:
        traceback.print_exc()
        if (cause := fault_of(error)).kind == "environment":
            return _unchecked(workload, candidate, cause.message)
        reason = located(error, MAX_BUILD_MESSAGE) + library_traceback(error)
        return Trial(workload.shape, candidate.sha256, "build_error", reason)
    trial = validator.validate(kernel, candidate.sha256, context.mark, case, resized=is_users)
    is_interpreted = devices.interprets_triton() and any("triton" in text for text in candidate.sources.values())
    if trial.status == "wrong" and is_interpreted and workload.dtype == "bfloat16":
        return _unchecked(workload, candidate, INTERPRETED_BFLOAT16)
    return trial


def _unchecked(workload: Workload, candidate: Candidate, reason: str) -> Trial:
    return Trial(workload.shape, candidate.sha256, "build_error", reason, Failure("environment", reason))


def prepare_cases(context: WorkerContext, workload: Workload, seed: int, case: str | None) -> None:
    context.validator(workload, seed).validate(lambda *arguments: NotImplemented, mark=context.mark, only=case)


def blind_spots(context: WorkerContext, workload: Workload, seed: int) -> list[str]:
    return list(mutants.blind_spots(context.validator(workload, seed)))


@dataclass(frozen=True)
class OpSubject:
    """An op at one shape, as the stages time it."""

    workload: Workload
    is_quick_to_start = True

    @property
    def shape(self) -> Shape:
        return self.workload.shape

    def is_slow(self, replicate: Replicate) -> bool:
        return False

    def replicate(self, context: WorkerContext, arms: Arms, seed: int, interleaved: bool) -> Replicate:
        timer = context.timer(self.workload, seed)
        loaders = {arm: partial(context.load_for_timing, timer, candidate, arm) for arm, candidate in arms.items()}
        wary = any(candidate.family == "file" for candidate in arms.values())
        return timer.replicate(loaders, seed, interleaved, wary)


def peak_bytes(context: WorkerContext, workload: Workload, arms: Arms) -> dict[str, int]:
    timer, peaks = context.timer(workload, 0), {}
    arguments = timer.inputs(random.Random(0)).last
    for arm, candidate in arms.items():
        context.mark(arm)
        call = partial(context.load_for_timing(timer, candidate, arm), *arguments)
        call()  # whatever it packs or caches on a first call is not counted
        peaks[arm] = context.device.peak_bytes(call)
    return peaks


def saved_bytes(context: WorkerContext, workload: Workload, arms: Arms) -> dict[str, int]:
    """The tensors that each arm's forward pass saves for backward, be they arguments, outputs or new ones."""
    timer, found = context.timer(workload, 0), {}
    arguments = timer.inputs(random.Random(0)).last
    saved: dict[int, int] = {}  # by storage, of which the arguments' own is padded

    def note(x: torch.Tensor) -> torch.Tensor:
        storage = x.untyped_storage()
        saved[storage.data_ptr()] = max(saved.get(storage.data_ptr(), 0), min(x.nbytes, storage.nbytes()))
        return x.detach()

    for arm, candidate in arms.items():
        context.mark(arm)
        step = context.load_for_timing(timer, candidate, arm)
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            step(*arguments)
        found[arm] = sum(saved.values())
    return found


def packing(context: WorkerContext, workload: Workload, candidate: Candidate) -> packed.Packing:
    """What the candidate's first call spends on packed copies of the constants."""
    arguments = context.timer(workload, 0).inputs(random.Random(0)).last
    kernel = context.load(workload, candidate)
    kernel(*arguments)
    return packed.report(filter(torch.is_tensor, arguments))


def written_back(context: WorkerContext, workload: Workload, candidate: Candidate) -> str | None:
    """The argument of an in-place op that a user's kernel leaves for its wrapper to update, if there is one."""
    kernel = context.load(workload, candidate, guarded=False)
    kernel(*context.timer(workload, 0).inputs(random.Random(0)).last)
    return getattr(kernel, "written_back", None)


def timer_overhead_ns(context: WorkerContext, workload: Workload) -> float:
    return context.timer(workload, 0).overhead_ns()


def read_from(context: WorkerContext, sources: Path) -> None:
    context.sources = sources


def check_triton(context: WorkerContext) -> None:
    preflight.check_triton(context.device.torch_device)


def environment(context: WorkerContext) -> dict[str, str]:
    return context.device.environment()
