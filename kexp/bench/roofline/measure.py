"""The jobs that measure a device's ceilings: all of them once per machine, and a workload's own when it is timed."""

import dataclasses
import hashlib
import json
import math
import os
import platform
from contextlib import suppress
from pathlib import Path

import torch

from kexp import devices
from kexp.bench.jobs import WorkerContext
from kexp.bench.roofline.cost import CostModel
from kexp.bench.roofline.probes import NativeProbes, TorchProbes, dispatch_ns
from kexp.bench.stability import Stability
from kexp.devices import host
from kexp.devices.device import Device
from kexp.errors import KexpError
from kexp.files import write_whole
from kexp.ops import DTYPES
from kexp.records import Ceilings, DeviceSpec
from kexp.runtime import native

SMALLEST_BYTES = 32 << 10
LARGEST_BYTES = (256 << 20, 1 << 30)  # the last working set is eight times the cache, within these bounds
LAUNCH_BYTES = 8 << 20  # beyond this, the cost of a launch is lost in the noise of its reading
CONTENDED_SHARE = 0.15  # of a probe's time spent waiting for a core; a command that allows more caches nothing
CACHE_FORMAT = 4  # earlier files lack a field, or may hold a probe that was disturbed
IDENTITY = ("device_model", "gpu_memory_bytes", "driver")  # the environment fields that set the ceilings


def ceilings_of(context: WorkerContext, max_waiting_share: float, refresh: bool = False) -> Ceilings:
    """Raises `Disturbed` if they are not cached and the machine stays busy."""
    path = _cache_path(context.device)
    if not refresh:
        with suppress(OSError, ValueError, TypeError, AttributeError):  # absent or damaged: measure again
            fields = json.loads(path.read_text())
            fields |= {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
            return Ceilings(**fields)
    ceilings = measure(context.device, max_waiting_share)
    is_alone = context.device.environment().get("other_gpu_processes") in (None, "0", "unknown")
    if is_alone and not ceilings.contended:  # another process's short bursts on a GPU may go unnoticed
        with suppress(KexpError):  # a read-only home costs the measurement each time, and no more
            write_whole(path, json.dumps(dataclasses.asdict(ceilings)))
    return ceilings


def ceilings_now(context: WorkerContext, model: CostModel, max_waiting_share: float) -> Ceilings:
    """Measure again those that matter to a workload: on a shared host they move twofold in minutes.

    Only the native probes can be trusted at one small size: PyTorch's would show the cost of their dispatch.
    """
    ceilings, work, working_set = model.ceilings, model.work, model.working_set_bytes
    if ceilings.probes != NativeProbes.name:
        return ceilings
    device, steady = context.device, Stability(context.device, max_waiting_share).measure
    size = math.ceil(working_set / SMALLEST_BYTES) * SMALLEST_BYTES
    probes = NativeProbes(device, size)
    read, (plain, streaming) = steady(probes.read, size), steady(probes.copies, size)
    pace = steady(probes.in_registers, torch.float32) / ceilings.flops_per_s["float32"]
    launched = min((model.bytes_read + model.bytes_written) // work.launches, size, LAUNCH_BYTES)
    return dataclasses.replace(
        ceilings,
        working_set_bytes=(working_set,),
        read_bytes_per_s=(read,),
        copy_bytes_per_s=(max(plain, streaming),),
        flops_per_s={dtype: pace * peak for dtype, peak in ceilings.flops_per_s.items()},
        call_ns=steady(_one_call_ns, device),
        waking_ns=steady(probes.waking_ns, launched),
        streaming_speedup=streaming / plain,
        cycles_per_s=steady(probes.cycles),
        function_per_s={name: steady(probes.function, name) for name in work.functions},
        tile_flops_per_s=steady(probes.tile, work.precision, model.dtype) if work.gemm_flops else None,
    )


def measure(device: Device, max_waiting_share: float) -> Ceilings:
    low, high = LARGEST_BYTES
    largest = min(max(8 * device.cache_bytes(), low), high)
    sizes = tuple(SMALLEST_BYTES << step for step in range(((largest - 1) // SMALLEST_BYTES).bit_length() + 1))
    probes, stability = _probes(device, sizes[-1]), Stability(device, max_waiting_share)
    read = tuple(stability.measure(probes.read, size) for size in sizes)  # one at a time, or a short burst is diluted
    copy = tuple(stability.measure(probes.copy, size) for size in sizes)
    flops = {name: stability.measure(probes.flops, dtype) for name, dtype in DTYPES.items()}
    overhead_ns = stability.measure(_one_call_ns, device)
    waking_ns = stability.measure(probes.waking_ns)
    levels = host.cache_levels_bytes(device.spec.threads) if device.spec.kind == "cpu" else ()
    contended = stability.waiting_share > CONTENDED_SHARE
    return Ceilings(sizes, read, copy, flops, overhead_ns, probes.name, contended, waking_ns, levels)


def _one_call_ns(device: Device) -> float:
    return dispatch_ns(_hot(device.spec))


def _probes(device: Device, most_bytes: int) -> TorchProbes:
    if device.spec.kind == "cpu":
        with suppress(native.BuildError):
            return NativeProbes(device, most_bytes)
    # Reading all of L2 takes less time than a launch, whose cost only a CUDA graph removes.
    spec = dataclasses.replace(device.spec, clock="graph") if device.spec.kind == "cuda" else device.spec
    return TorchProbes(_hot(spec), most_bytes)


def _hot(spec: DeviceSpec) -> Device:
    return devices.make(dataclasses.replace(spec, cache="hot"))


def _cache_path(device: Device) -> Path:
    """Machines may share a home folder, so the name holds the hardware, and all else that the figures depend on."""
    spec, environment = device.spec, device.environment()
    identity = (
        [environment.get(field) for field in IDENTITY],
        [platform.machine(), os.cpu_count(), device.cache_bytes(), torch.__version__, native.compiler()],
        [spec.threads, spec.tf32, spec.clock, CACHE_FORMAT],
    )
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return root / "kexp" / "ceilings" / f"{spec.kind}-{digest}.json"
