"""Jobs for a worker. Each times two things in turn, since a shared machine's pace changes from second to second."""

import ctypes
import itertools
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch

from kexp import ops
from kexp.bench.jobs import WorkerContext
from kexp.bench.roofline.probes import NativeProbes
from kexp.bench.timer import Timer
from kexp.records import Candidate, Workload
from kexp.runtime import native

ROUNDS = 31
BLOCK_NS = 2e6
PEAK_REPEATS = 100_000  # some 400 us, so that starting the threads does not lower the peak

Clock = Callable[[], float]


def _clock(context: WorkerContext, kernel: Callable[..., object], calls: object) -> Clock:
    """A function that times one block, after one untimed call, and gives the time per call."""

    def block(count: int) -> float:
        context.device.time_block(kernel, iter(calls), 1)
        return context.device.time_block(kernel, iter(calls), count).call_ns

    return partial(block, max(round(BLOCK_NS / min(block(3) for _ in range(5))), 1))


def _kernel_clock(context: WorkerContext, workload: Workload, candidate: Candidate) -> Clock:
    timer = Timer(workload, context.device, 0)
    inputs = timer.inputs(random.Random(0))
    kernel = inputs.rotating(context.load_for_timing(timer, candidate, "candidate"))
    context.device.time_block(kernel, iter(inputs), 2 * len(inputs.sets))
    return _clock(context, kernel, inputs)


def _ratio(first: Clock, second: Clock) -> float:
    return median(first() / second() for _ in range(ROUNDS))


def time_over_copy(context: WorkerContext, workload: Workload, candidate: Candidate) -> float:
    """Against the faster of a streaming and a cached copy that moves as many bytes."""
    size = ops.counts(workload).elements_moved * ops.DTYPES[workload.dtype].itemsize // 2
    source, target = torch.ones(2, size // 256 * 64, device=context.device.torch_device)
    copies = [partial(target.copy_, source), partial(torch.neg, source, out=target)]
    if context.device.spec.kind == "cpu":
        stream = native.function(NativeProbes(context.device, 0).library, "copy_streaming")
        copies[1] = partial(stream, source.data_ptr(), target.data_ptr(), source.nbytes, 1, context.device.spec.threads)
    kernel = _kernel_clock(context, workload, candidate)
    return max(_ratio(kernel, _clock(context, copy, itertools.repeat(()))) for copy in copies)


def share_of_peak(context: WorkerContext, workload: Workload, candidate: Candidate, flops: int = 0) -> float:
    """Against multiply-adds that never leave the CPU's registers. `flops` replaces the op's own count."""
    library, threads = NativeProbes(context.device, 0).library, context.device.spec.threads
    loop, products = ("dot_bfloat16", 2) if workload.dtype == "bfloat16" else ("multiply_add", 1)
    peak = _clock(context, native.function(library, loop), itertools.repeat((PEAK_REPEATS, threads)))
    peak_flops = products * library.flops_per_repeat() * PEAK_REPEATS * threads
    return (
        _ratio(peak, _kernel_clock(context, workload, candidate)) * (flops or ops.counts(workload).flops) / peak_flops
    )


def share_of_read(context: WorkerContext, workload: Workload, candidate: Candidate) -> float:
    """Against only reading as many bytes, from the same level of the cache."""
    data = torch.ones(ops.counts(workload).elements_moved, dtype=ops.DTYPES[workload.dtype])
    read = native.function(NativeProbes(context.device, 0).library, "read_all")
    calls = itertools.repeat((data.data_ptr(), data.nbytes, 1, context.device.spec.threads))
    return _ratio(_clock(context, read, calls), _kernel_clock(context, workload, candidate))


def resident_rise(context: WorkerContext, workload: Workload, candidate: Candidate) -> int:
    """The bytes that one call makes resident, which counts a kernel's own `malloc` too. It needs Linux and glibc."""
    timer = Timer(workload, context.device, 0)
    kernel = context.load_for_timing(timer, candidate, "candidate")
    kernel(*timer.values)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _peak_resident_bytes()
    kernel(*timer.values)
    return _peak_resident_bytes() - before


def _peak_resident_bytes() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def time_growth(context: WorkerContext, small: tuple[Workload, Candidate], large: tuple[Workload, Candidate]) -> float:
    return _ratio(_kernel_clock(context, *large), _kernel_clock(context, *small))
