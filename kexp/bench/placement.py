"""The timed arguments, at addresses that are randomised for every replicate."""

import itertools
import math
import random
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kexp.bench.calls import tensors
from kexp.devices.device import Device
from kexp.ops.op import Arguments
from kexp.runtime.kernel import Kernel

MAX_INPUT_SETS = 4096
MAX_OFFSET_BYTES = 64 << 10  # the span over which L1 and L2 sets repeat


class Inputs:
    """An endless iterator of arguments. For a cold cache, it cycles through sets that total twice the cache.

    For a model's kernel, only the `weights` (places among the arguments) differ between sets, and total `model_bytes`.
    """

    def __init__(
        self, values: Arguments, device: Device, rng: random.Random, weights: Sequence[int] = (), model_bytes: int = 0
    ) -> None:
        count, self._is_cold = 1, device.spec.cache == "cold"
        moving = range(len(values)) if self._is_cold else weights
        size = max(sum(tensor.nbytes for tensor in tensors([values[place] for place in moving])), 1)
        if self._is_cold:
            count = math.ceil(2 * device.cache_bytes() / size) + 1
        elif weights and model_bytes:
            count = math.ceil(min(model_bytes, 2 * device.cache_bytes()) / size)
        first = tuple(_place(value, device.torch_device, rng) for value in values)
        self.sets = [first] + [
            tuple(_place(x, device.torch_device, rng) if place in moving else x for place, x in enumerate(first))
            for _ in range(1, min(count, MAX_INPUT_SETS))
        ]
        self.last = self.sets[-1]
        self._turns = itertools.cycle(self.sets)
        self._outputs: deque[Any] = deque(maxlen=len(self.sets))

    def __iter__(self) -> Iterator[Arguments]:
        return self._turns

    def rotating(self, kernel: Kernel) -> Kernel:
        """Outputs must rotate as the inputs do, or every call would write to the one buffer that was freed last."""
        if not self._is_cold:
            return kernel

        def call(*arguments: Any) -> Any:
            self._outputs.append(kernel(*arguments))
            return self._outputs[-1]

        return call

    def refill(self, values: dict[int, torch.Tensor]) -> None:
        """Overwrite those arguments of the last set without bumping their versions, as a native kernel would."""
        for index, value in values.items():
            self.last[index].data.copy_(value)


def _place(value: Any, device: torch.device, rng: random.Random) -> Any:
    """Copy a tensor to a random offset. The padding also shifts later allocations, outputs included."""
    if not isinstance(value, torch.Tensor):
        return value
    line = 64 if device.type == "cpu" else 512  # what torch's allocators align to
    before, after = (rng.randrange(MAX_OFFSET_BYTES // line) * line // value.itemsize for _ in range(2))
    storage = torch.empty(before + value.numel() + after, dtype=value.dtype, device=device)
    return storage[before : before + value.numel()].view(value.shape).copy_(value)
