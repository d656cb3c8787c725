"""What a model is asked to do, and how it is made to do it."""

import contextlib
import copy
import random
import time
from collections import UserDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_with_path

from kexp.devices.device import Device
from kexp.records import Shape, shape_text

Phase = Literal["forward", "prefill", "decode", "run"]  # a run is the user's own function, which is its call's argument
GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}


class ModelCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class ModelSpec:
    """Enough for any process to load a model."""

    name: str  # tiny, hf, file or python
    options: dict[str, Any] = field(hash=False)
    dtype: str = "float32"
    cached: bool = field(default=False, compare=False)  # a worker has loaded it, so the others need not ask the hub


@dataclass(frozen=True)
class Scenario:
    """One size of one kind of work. A size of None is the model's own."""

    model: ModelSpec
    batch: int | None = None
    seq: int | None = None
    phase: Phase = "forward"
    new_tokens: int = 1  # the steps of a decode, whose times are per step
    inputs: str | None = None  # a file of saved tensors, or of requests
    shape: Shape = ()  # of an input, and for a decode the steps; `inputs.resolve` fills in this and the next
    edits_inputs: bool = False
    submodule: str | None = None  # for a call that a run made: the path of the module whose `forward` got it
    cache_off: bool = False  # its configs have `use_cache=False` meanwhile, as sentence-transformers loads them

    @property
    def name(self) -> str:
        return shape_text(self.shape) + ("" if self.phase == "forward" else f" {self.phase}")

    @property
    def steps(self) -> int:
        return self.new_tokens if self.phase == "decode" else 1

    def timed(self, module: Any, call: ModelCall, device: Device) -> tuple[float, Any]:
        """One run's wall time for each step in nanoseconds, and its output."""
        starts_ns, call = [], copied(call) if self.edits_inputs else call

        def start() -> None:
            device.synchronize()
            starts_ns.append(time.perf_counter_ns())

        output = self.play(module, call, start)
        device.synchronize()
        return (time.perf_counter_ns() - starts_ns[0]) / self.steps, output

    def play(self, module: Any, call: ModelCall, on_start: Callable[[], Any] = tuple) -> Any:
        """Calls `on_start` where the measured part begins: for a decode, when the prefill has given its token."""
        reseed(python_too=self.phase == "run")
        if self.phase == "decode":
            return _generate(module, call, 1 + self.new_tokens, streamer=_FirstToken(on_start))
        on_start()
        if self.phase != "forward":
            return call.args[0](module) if self.phase == "run" else _generate(module, call, 1)
        forward = module if self.submodule is None else module.get_submodule(self.submodule).forward
        with _cache_off(module) if self.cache_off else contextlib.nullcontext():
            return forward(*call.args, **call.kwargs)


def copied(call: ModelCall) -> ModelCall:
    """With its own tensors, and its own objects such as a cache."""

    def own(_: str, value: Any) -> Any:
        return value.clone() if isinstance(value, torch.Tensor) else value if callable(value) else copy.deepcopy(value)

    return map_leaves(own, call)


def named_leaves(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Those of a pytree, and of any `UserDict` in it, such as a tokenizer returns."""
    for path, leaf in tree_leaves_with_path(value):
        name = prefix + keystr(path)
        yield from named_leaves(leaf.data, name) if isinstance(leaf, UserDict) else [(name, leaf)]


def map_leaves(change: Callable[[str, Any], Any], value: Any, prefix: str = "") -> Any:
    """Replace each of the `named_leaves` by `change(name, leaf)`."""

    def changed(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, UserDict):
            return change(prefix + keystr(path), leaf)
        table = copy.copy(leaf)
        table.data = map_leaves(change, leaf.data, prefix + keystr(path))
        return table

    return tree_map_with_path(changed, value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in named_leaves(value) if isinstance(leaf, torch.Tensor)]


def reseed(python_too: bool) -> None:
    """A model that draws random numbers then draws the same in every run, so its arms can be compared."""
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(0)
    if python_too:
        random.seed(0)
        np.random.seed(0)


def caching_configs(module: torch.nn.Module) -> list[Any]:
    configs = (getattr(one, "config", None) for one in module.modules())
    return [config for config in configs if getattr(config, "use_cache", None) is True]


@contextlib.contextmanager
def _cache_off(module: torch.nn.Module) -> Iterator[None]:
    configs = caching_configs(module)
    try:
        for config in configs:
            config.use_cache = False
        yield
    finally:
        for config in configs:
            config.use_cache = True


def _generate(module: Any, call: ModelCall, tokens: int, **more: Any) -> Any:
    """Greedy and of a fixed length, so that every arm does the same work."""
    return module.generate(*call.args, **call.kwargs, **GREEDY, min_new_tokens=tokens, max_new_tokens=tokens, **more)


class _FirstToken:
    """A streamer for `generate`, which hands it the prompt and then each new token."""

    def __init__(self, callback: Callable[[], Any]) -> None:
        self._callback, self._seen = callback, 0

    def put(self, tokens: torch.Tensor) -> None:
        self._seen += 1
        if self._seen == 2:
            self._callback()

    def end(self) -> None:
        pass
