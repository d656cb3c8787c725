"""Times each torch call that a model makes, and names it as the model's author would."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from kexp.devices.device import Device
from kexp.records import shape_text
from kexp.runtime.modes import all_keywords

ROOT = "(model)"  # the site of calls in the top-level module

Tensors = Sequence[torch.Tensor]
Work = tuple[str | None, int]  # a label, if it has a usual one, and the FLOPs of one call


@dataclass(frozen=True)
class Span:
    """One call. It holds no tensor, which would keep the model from reusing that memory."""

    function: str
    label: str | None  # None for plain arithmetic, which is named together with its neighbours
    site: str  # the innermost module
    owner: str  # that module's class
    visit: int  # tells that module's calls apart
    elapsed_ns: int
    flops: int
    weight_bytes: int
    read_bytes: int
    written_bytes: int
    tensors: tuple[tuple[torch.dtype, torch.Size, tuple[int, ...]], ...]


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)


def _linear(given: Tensors, out: torch.Tensor) -> Work:
    return f"linear {given[0].shape[-1]} to {out.shape[-1]}", 2 * out.numel() * given[0].shape[-1]


def _product(given: Tensors, out: torch.Tensor) -> Work:
    left, right = given[-2:]
    if right.dim() == 2 and _is_weight(right):
        return _linear([left], out)
    return None, 2 * out.numel() * left.shape[-1]


def _convolution(given: Tensors, out: torch.Tensor) -> Work:
    (outputs, inputs), window = given[1].shape[:2], given[1].shape[2:]
    return f"convolution {shape_text(window)}, {inputs} to {outputs}", 2 * out.numel() * inputs * math.prod(window)


def _attention(given: Tensors, out: torch.Tensor) -> Work:
    q, k = given[:2]
    return f"attention, {math.prod(q.shape[1:-2])} heads of {q.shape[-1]}", 4 * q.numel() * k.shape[-2]


def _recurrent(given: Tensors, out: torch.Tensor) -> Work:
    return None, 2 * math.prod(out.shape[:-1]) * sum(x.numel() for x in given if x.dim() == 2 and _is_weight(x))


def _rows(name: str) -> Callable[[Tensors, torch.Tensor], Work]:
    return lambda given, out: (f"{name} {out.shape[-1]}", 0)


NAMED: dict[str, Callable[[Tensors, torch.Tensor], Work]] = {
    "linear": _linear,
    **dict.fromkeys(("addmm", "mm", "bmm", "baddbmm", "matmul", "__matmul__"), _product),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
    "_grouped_mm": lambda given, out: (None, 2 * out.numel() * given[0].shape[-1]),
    "scaled_dot_product_attention": _attention,
    "softmax": lambda given, out: ("softmax", 0),  # with no width, which grows at each step of a decode
    **{name: _rows(name.replace("_", "")) for name in ("layer_norm", "rms_norm", "gelu", "embedding")},
}
ENTERED = {"multi_head_attention_forward"}  # written in Python, with linear layers inside


class Recorder(TorchFunctionMode):
    """A call made inside another is not seen, so every time is a self time. Views count as the framework's overhead."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.spans: list[Span] = []
        self._synchronize, self._visits = device.synchronize, 0
        self._counted: dict[tuple[Any, ...], int] = {}
        self._modules: list[tuple[str, str, int]] = [("", "outside the model", 0)]

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for path, module in model.named_modules():
                if isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    continue
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, path or ROOT)))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            with self:
                yield

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, kwargs = getattr(func, "__name__", "call"), all_keywords(func, kwargs)
        if function in ENTERED and hasattr(torch.overrides, "redispatch_function"):
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        given = _tensors([*args, *kwargs.values()])
        versions, key = _versions(given), (function, *(tensor.shape for tensor in given))
        # A product in any other spelling, such as einsum, is counted by torch. That slows its first call.
        is_new = len(given) > 1 and function not in NAMED and key not in self._counted
        with FlopCounterMode(display=False) if is_new else nullcontext() as counter:
            start_ns = time.perf_counter_ns()
            result = func(*args, **kwargs)
            self._synchronize()
            elapsed_ns = time.perf_counter_ns() - start_ns
        if counter:
            self._counted[key] = counter.get_total_flops()
        storages = set(map(_storage, given))
        edited = [tensor for tensor, old, new in zip(given, versions, _versions(given), strict=True) if old != new]
        if written := [tensor for tensor in _tensors([result]) if _storage(tensor) not in storages] or edited:
            named = function in NAMED and written[0].dim()
            label, flops = NAMED[function](given, written[0]) if named else (None, self._counted.get(key, 0))
            work = label, flops // (2 if kwargs.get("is_causal") else 1)
            self._record(function, work, given, written[0], elapsed_ns)
        return result

    def _record(self, function: str, work: Work, given: Tensors, out: torch.Tensor, elapsed_ns: int) -> None:
        label, flops = work
        if flops and not label:
            label = f"{self._modules[-1][1]}: {function.strip('_')}"
        dense = [tensor for tensor in given if tensor.layout == torch.strided]
        read = [] if function == "embedding" else dense  # which reads only the rows that it writes
        weight_bytes = sum(tensor.nbytes for tensor in read if _is_weight(tensor))
        span = Span(
            *(function.strip("_"), label, *self._modules[-1], elapsed_ns, flops, weight_bytes),
            read_bytes=sum(tensor.nbytes for tensor in read) - weight_bytes,
            written_bytes=out.numel() * out.itemsize,
            tensors=tuple((tensor.dtype, tensor.shape, tensor.stride()) for tensor in sorted(dense, key=_is_weight)),
        )
        self.spans.append(span)

    def _enter(self, path: str, module: nn.Module, args: Any) -> None:
        self._visits += 1
        self._modules.append((path, type(module).__name__, self._visits))

    def _leave(self, *_: Any) -> None:
        self._modules.pop()


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    flat = [item for value in values for item in (value if isinstance(value, tuple | list) else (value,))]
    return [item for item in flat if isinstance(item, torch.Tensor)]


def _versions(tensors: Tensors) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
