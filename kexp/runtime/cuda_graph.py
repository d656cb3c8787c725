"""Replays a flat forward as a CUDA graph: one launch in place of its Python and of all its launches."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kexp.runtime.flat import is_plain, rebuild
from kexp.runtime.guards.code import LITERALS

MAX_GRAPHS = 8  # per forward, since each holds static inputs and outputs. Further shapes run without a graph.


@dataclass
class _Streams:
    """One device's graphs share memory and cuBLAS's workspace, so each use of one waits for the use before it."""

    side: torch.cuda.Stream  # the default stream cannot be captured
    latest: torch.cuda.Stream

    def move_to(self, stream: torch.cuda.Stream) -> None:
        if stream != self.latest:
            stream.wait_stream(self.latest)
            self.latest = stream


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    result: Any


_lock = threading.Lock()  # torch allows a process one capture at a time
_streams: dict[torch.device, _Streams] = {}


class Graphed:
    """Needs a forward with no host reads and no argument mutation, so that `_key` decides its guards' outcome."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward, self._room = forward, MAX_GRAPHS
        self._captures: dict[Any, _Capture] = {}

    def __call__(self, arguments: dict[str, Any], *rest: Any) -> Any:
        tensors: dict[int, torch.Tensor] = {}
        key = _key(arguments, tensors)
        if not tensors or torch.cuda.is_current_stream_capturing():
            return self._forward(arguments, *rest)
        if key not in self._captures:
            result = self._forward(arguments, *rest)
            if result is NotImplemented or not self._room or not self._capture(key, tensors, arguments, rest):
                return result
        capture = self._captures[key]
        device = capture.inputs[0].device
        with _lock:
            _streams[device].move_to(torch.cuda.current_stream(device))
            for kept, given in zip(capture.inputs, tensors.values(), strict=True):
                _unexpanded(kept).copy_(_unexpanded(given.detach()))
            capture.graph.replay()
            return _cloned(capture.result, {})

    def _capture(self, key: Any, tensors: dict[int, torch.Tensor], arguments: dict[str, Any], rest: Any) -> bool:
        with _lock:
            if key not in self._captures and self._room:
                try:
                    self._captures[key] = self._record(tensors, arguments, rest)
                    self._room -= 1
                except Exception as error:  # torch or a promoted kernel did something that cannot be captured
                    self._room = 0
                    warnings.warn(f"A flat forward runs without a CUDA graph: {error}".splitlines()[0], stacklevel=2)
        return key in self._captures

    def _record(self, tensors: dict[int, torch.Tensor], arguments: dict[str, Any], rest: Any) -> _Capture:
        """Avoids `torch.cuda.graph`, which empties the allocator's cache and leaves its stream current on failure."""
        device = next(iter(tensors.values())).device
        current = torch.cuda.current_stream(device)
        streams = _streams.get(device) or _streams.setdefault(device, _Streams(torch.cuda.Stream(device), current))
        streams.move_to(current)
        streams.move_to(streams.side)
        # Tensors made in inference mode could not be filled by a later call outside it.
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(streams.side):
            copies: dict[Any, Any] = {identity: _with_same_strides(tensor) for identity, tensor in tensors.items()}
            kept, graph = _cloned(arguments, copies), torch.cuda.CUDAGraph()
            self._forward(kept, *rest)  # warm-up: libraries allocate a workspace on first use of a stream
            streams.side.synchronize()
            pool = next((capture.graph.pool() for capture in self._captures.values()), None)
            graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads may go on using the GPU
            try:
                result = self._forward(kept, *rest)
            finally:
                graph.capture_end()
        return _Capture(graph, [copies[identity] for identity in tensors], result)


def _key(value: Any, tensors: dict[int, torch.Tensor]) -> Any:
    """Key a call by all but its tensors' values, and collect the tensors. Other objects fail the forward's guards."""
    if is_plain(value):
        tensors[id(value)] = value
        needs_gradient = value.requires_grad and torch.is_grad_enabled()
        return list(tensors).index(id(value)), value.shape, value.stride(), value.dtype, value.device, needs_gradient
    if type(value) is dict:
        return dict, *((name, _key(item, tensors)) for name, item in value.items())
    if type(value) in (tuple, list):
        return type(value), *(_key(item, tensors) for item in value)
    return type(value), value if type(value) in LITERALS else None


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view with expanded (stride 0) axes cut to size 1, since torch refuses to write to those."""
    sizes = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(sizes, tensor.stride())


def _with_same_strides(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.new_empty_strided(tensor.shape, tensor.stride())
    _unexpanded(copy).copy_(_unexpanded(tensor.detach()))
    return copy


def _cloned(value: Any, copies: dict[Any, Any]) -> Any:
    """Deep-copy any value that a flat forward can build, preserving tensors' strides and storage sharing."""
    if isinstance(value, (*LITERALS, type)):
        return value
    if id(value) not in copies:
        cls = type(value)
        if isinstance(value, torch.Tensor):
            if (storage := value.untyped_storage()) not in copies:
                copies[storage] = storage.clone()
            copy: Any = value.new_empty(0).set_(copies[storage], value.storage_offset(), value.shape, value.stride())
        elif isinstance(value, tuple | list):
            copy = getattr(cls, "_make", cls)([_cloned(item, copies) for item in value])
        else:
            items = {key: _cloned(item, copies) for key, item in value.items()} if isinstance(value, dict) else None
            copy = items if cls is dict else rebuild(cls, _cloned(vars(value), copies), items)
        copies[id(value)] = copy
    return copies[id(value)]
