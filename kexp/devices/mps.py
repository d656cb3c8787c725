"""Apple's GPU, timed by the synchronised wall clock."""

import itertools
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from kexp.devices.device import Block, Conditions
from kexp.records import DeviceSpec

# macOS does not report the system-level cache's size. Overestimating it keeps a cold cache cold.
CACHE_BYTES = 96 << 20


class Mps:
    def __init__(self, spec: DeviceSpec) -> None:
        self.spec = spec
        self.torch_device = torch.device("mps")

    def configure(self) -> None:
        torch.set_num_threads(self.spec.threads)

    def environment(self) -> dict[str, str]:
        return {
            "device_model": torch.backends.mps.get_name(),
            "gpu_memory_bytes": str(torch.mps.recommended_max_memory()),
            "macos": platform.mac_ver()[0],
        }

    def cache_bytes(self) -> int:
        return CACHE_BYTES

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def time_block(self, kernel: Callable[..., Any], calls: Iterator[Sequence[Any]], count: int) -> Block:
        block = list(itertools.islice(calls, count))
        self.synchronize()
        began = time.perf_counter_ns()
        for arguments in block:
            output = kernel(*arguments)
        self.synchronize()
        return Block((time.perf_counter_ns() - began) / count, output)

    def watch(self) -> AbstractContextManager[Conditions]:
        return nullcontext(Conditions())

    def peak_bytes(self, call: Callable[[], Any]) -> int:
        """Counts only the result: the MPS allocator tracks no peak, so temporaries are missed."""
        self.synchronize()
        before = torch.mps.current_allocated_memory()
        result = call()
        self.synchronize()
        held = torch.mps.current_allocated_memory() - before
        del result
        return held
