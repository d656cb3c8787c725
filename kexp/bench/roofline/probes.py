"""Measures a device's peak bandwidth and FLOP/s, with PyTorch's kernels or, on a CPU, with dedicated C++ loops."""

import itertools
import math
import shutil
import tempfile
import time
from collections.abc import Callable
from ctypes import CDLL
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from kexp.devices.device import Device
from kexp.kernels.cpp import sources
from kexp.runtime import native

TRIAL_NS = 2e6  # shorter than a scheduler's time slice, so that the best trial is an undisturbed one
TRIALS = 5
HEAP_GROWING_CALLS = 3000  # in a new process, page faults make the first thousand or so five times slower
FUNCTION_BYTES = 8 << 10  # of each thread's input, which stays in L1 with its output
SLOW_PRODUCT_NS = 3e6  # a GEMM that takes this long is at its peak rate, or the device lacks the dtype
MULTIPLY_ADD_CYCLES = 4  # its latency, on current x86 and Arm cores
PRODUCT_SIZES = (128, 256, 512, 1024, 2048, 4096, 8192)
HERE = Path(__file__).parent
TILE_SOURCES = dict.fromkeys(("float32", "bfloat16"), HERE / "float_tiles.cpp") | {"int8": HERE / "int8_tile.cpp"}


def trials_ns(time_ns: Callable[[int], float], trials: int = TRIALS) -> list[float]:
    """Return each trial's time per repeat, given a function that times a number of repeats."""
    repeats = 1
    time_ns(repeats)
    while (elapsed_ns := time_ns(repeats)) < TRIAL_NS / 2:
        repeats = math.ceil(repeats * min(TRIAL_NS / max(elapsed_ns, 1), 100))
    return [each / repeats for each in (elapsed_ns, *(time_ns(repeats) for _ in range(trials - 1)))]


def fastest_ns(time_ns: Callable[[int], float], trials: int = TRIALS) -> float:
    return min(trials_ns(time_ns, trials))


def call_ns(device: Device, function: Callable[..., Any], *args: Any) -> float:
    return fastest_ns(partial(_calls_ns, device, function, args))


def dispatch_ns(device: Device) -> float:
    """The usual time of an eager op on one element, and so comparable with an arm's median."""
    time_ns = partial(_calls_ns, device, torch.neg, (torch.ones(1, device=device.torch_device),))
    time_ns(HEAP_GROWING_CALLS)
    return median(trials_ns(time_ns))


def _calls_ns(device: Device, function: Callable[..., Any], args: tuple[Any, ...], count: int) -> float:
    return count * device.time_block(function, itertools.repeat(args), count).call_ns


def load_probe(source: Path) -> CDLL:
    """Build it beside the kernels' headers, since only the headers beside a source are in its cache key."""
    with tempfile.TemporaryDirectory() as folder:
        for path in (source, *HERE.glob("*.h"), *sources.INCLUDE.glob("*.h")):
            shutil.copyfile(path, Path(folder, path.name))
        return native.load(Path(folder, source.name))


class TorchProbes:
    """Rates are per second. A copy's working set, and the bytes that it moves, are its source and its target."""

    name = "torch"

    def __init__(self, device: Device, most_bytes: int) -> None:
        self.device = device
        self.buffer = torch.ones(most_bytes // 4, device=device.torch_device)

    def read(self, size: int) -> float:
        return size / call_ns(self.device, torch.sum, self.buffer[: size // 4]) * 1e9

    def copy(self, size: int) -> float:
        source, target = self.buffer[: size // 4].chunk(2)
        # A plain copy may go to a GPU's copy engine, which is not always as fast as a kernel.
        copies = (target.copy_, partial(torch.neg, out=target))
        return size / min(call_ns(self.device, copy, source) for copy in copies) * 1e9

    def flops(self, dtype: torch.dtype) -> float:
        best = 0.0
        for size in PRODUCT_SIZES:
            a, b = torch.randn(2, size, size, device=self.device.torch_device).to(dtype)  # zeros would run faster
            elapsed_ns = call_ns(self.device, torch.nn.functional.linear, a, b)
            best = max(best, 2 * size**3 / elapsed_ns * 1e9)
            if elapsed_ns > SLOW_PRODUCT_NS:
                break
        return best

    def waking_ns(self, size: int = 0) -> float:
        return 0


class NativeProbes(TorchProbes):
    name = "native"

    def __init__(self, device: Device, most_bytes: int) -> None:
        self.library = load_probe(HERE / "probes.cpp")
        super().__init__(device, most_bytes)

    def read(self, size: int) -> float:
        return size / self._repeat_ns("read_all", self.buffer.data_ptr(), size) * 1e9

    def copy(self, size: int) -> float:
        return max(self.copies(size))

    def copies(self, size: int) -> list[float]:
        """With plain stores, and with streaming ones."""
        source, half = self.buffer.data_ptr(), size // 2
        loops = ("copy_cached", "copy_streaming")
        return [size / self._repeat_ns(loop, source, source + half, half) * 1e9 for loop in loops]

    def flops(self, dtype: torch.dtype) -> float:
        # Only the library reaches a matrix unit, such as AMX.
        return max(self.in_registers(dtype, 5 * TRIALS), super().flops(dtype))

    def in_registers(self, dtype: torch.dtype, trials: int = TRIALS) -> float:
        loop, products = ("dot_bfloat16", 2) if dtype is torch.bfloat16 else ("multiply_add", 1)
        per_repeat = products * self.library.flops_per_repeat() * self.device.spec.threads
        return per_repeat / self._repeat_ns(loop, trials=trials) * 1e9

    def cycles(self) -> float:
        """Of all threads together. A virtual machine does not tell its clock."""
        return MULTIPLY_ADD_CYCLES * self.device.spec.threads / self._repeat_ns("one_chain") * 1e9

    def function(self, name: str) -> float:
        """Elements through one of the kernels' functions, such as exp."""
        source, target = torch.full((2, self.device.spec.threads * FUNCTION_BYTES // 4), 0.7)
        return len(source) / self._repeat_ns(f"apply_{name}", source.data_ptr(), target.data_ptr(), source.nbytes) * 1e9

    def tile(self, precision: str, dtype: str) -> float:
        """FLOPs of a GEMM's register tile, as an op of this precision counts them."""
        if precision == "exact":
            return 2 * self.tile("bfloat16", dtype) if dtype == "bfloat16" else self.tile("float32", dtype)
        library = load_probe(TILE_SOURCES[precision])
        per_repeat = library.flops_per_tile() * self.device.spec.threads
        return per_repeat / self._repeat_ns(f"tile_{precision}", library=library) * 1e9

    def waking_ns(self, size: int = 0) -> float:
        """What a launch that reads `size` bytes takes beyond the reading, and beyond a launch that does nothing.

        The threads start and end unevenly, and the data push the caller's own code out of the caches.
        """
        loop, source, one = native.function(self.library, "read_all"), self.buffer.data_ptr(), torch.ones(1)

        def launch(size: int, threads: int) -> None:
            one.new_empty(one.shape)
            loop(source, size, 1, threads)

        launches = ((0, 1), (size, self.device.spec.threads))
        idle, busy = (median(trials_ns(partial(_calls_ns, self.device, launch, args))) for args in launches)
        return max(busy - idle - self._repeat_ns("read_all", source, size), 0)

    def _repeat_ns(self, name: str, *args: int, trials: int = TRIALS, library: CDLL | None = None) -> float:
        loop = native.function(library or self.library, name)

        def time_ns(repeats: int) -> float:
            began = time.perf_counter_ns()
            loop(*args, repeats, self.device.spec.threads)
            return time.perf_counter_ns() - began

        return fastest_ns(time_ns, trials)
