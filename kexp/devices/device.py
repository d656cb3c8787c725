"""What the bench needs from a device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from kexp.records import DeviceSpec


@dataclass(frozen=True)
class Block:
    """Consecutive calls, timed as one."""

    call_ns: float  # per call, by the clock that decides
    output: Any  # of the last call
    other_clocks_ns: dict[str, float] = field(default_factory=dict)


@dataclass
class Conditions:
    """What disturbed a stretch of timing. `Device.watch` fills it in when the stretch ends."""

    waiting_share: float = 0.0
    disturbances: tuple[str, ...] = ()


class Device(Protocol):
    """Constructing one creates no CUDA context and no thread pool. The worker calls `configure` first."""

    spec: DeviceSpec
    torch_device: torch.device

    def configure(self) -> None:
        """Set this process's thread count, precision flags and allocator policy, which every arm shares."""

    def environment(self) -> dict[str, str]:
        """The fields that describe this device in a run's record."""

    def cache_bytes(self) -> int:
        """The size of the last-level cache."""

    def synchronize(self) -> None:
        """Waits for all work on the whole device."""

    def time_block(self, kernel: Callable[..., Any], calls: Iterator[Sequence[Any]], count: int) -> Block:
        """Calls the kernel with each of the next `count` argument tuples."""

    def watch(self) -> AbstractContextManager[Conditions]: ...

    def peak_bytes(self, call: Callable[[], Any]) -> int:
        """The most memory that one call holds at once, its result included."""
