"""Makes a fallback cheap while its cause lasts: one test stands for the guards of a region and those in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kexp.runtime.fallbacks import AUTOCAST, OTHER_DEFAULT_DTYPE, TRAINING, Fallback
from kexp.runtime.guards.watch import Watch
from kexp.runtime.override import Bypass

RECHECK_CALLS = 100  # all guards then run once, for what the cause does not show, such as an inner region's own

Entry = tuple[dict[str, Any], str]  # a dict and a key
Test = Callable[[Sequence[Any]], Any]  # of the thread's modes, or of a call's positional arguments


class Cause:
    """Holds while the test passes, `lasts()` is true, and the entries and the module's mode stay as they are now."""

    def __init__(
        self, module: nn.Module, test: Test | None = None, lasts: Callable[[], Any] | None = None, *entries: Entry
    ) -> None:
        self.test, self._lasts = test, lasts
        self._entries = [(table, key, table[key]) for table, key in ((vars(module), "training"), *entries)]

    def holds(self, args: Sequence[Any]) -> bool:
        for table, key, value in self._entries:  # a plain loop, as in `Bypass`
            if key not in table or table[key] is not value:
                return False
        return (self.test is None or self.test(args)) and (self._lasts is None or self._lasts())


@dataclass(slots=True)
class Idle:
    cause: Cause
    fallback: Fallback
    bypass: Bypass | None = None  # None until the regions inside it have been called


def in_mode(module: nn.Module, reason: str) -> Cause | None:
    return Cause(module, _MODES[reason]) if reason in _MODES else None


def for_good(module: nn.Module) -> Cause:
    return Cause(module)


def with_gradients(module: nn.Module, weight: Tensor) -> Cause | None:
    return _weight_cause(_is_grad_enabled, module, weight, "requires_grad")


def with_other_weight(module: nn.Module, weight: Tensor, dtype: str, device: str) -> Cause | None:
    """The weight was traced with that dtype, on that device."""
    on_device = f"is_{torch.device(device).type}"
    if str(weight.dtype) != dtype:
        return _weight_cause(None, module, weight, "dtype")
    return None if getattr(weight, on_device, True) else _weight_cause(None, module, weight, on_device)


def with_failed_guard(module: nn.Module, places: Watch) -> Cause:
    return Cause(module, None, lambda: not places.changed())


def with_argument(module: nn.Module, test: Test) -> Cause:
    return Cause(module, test)


def needs_gradient(args: Sequence[Any]) -> Any:
    return args and isinstance(args[0], Tensor) and args[0].requires_grad and torch.is_grad_enabled()


def has_dtype(dtype: torch.dtype) -> Test:
    return lambda args: args and isinstance(args[0], Tensor) and args[0].dtype is dtype


def is_implied(inner: Cause, outer: Cause) -> bool:
    """Whether an inner region's cause holds now, and needs no test but the outer one's, nor its own arguments."""
    return inner.test in (None, outer.test) and inner.holds(())


def _is_grad_enabled(_: Sequence[Any]) -> bool:
    return torch.is_grad_enabled()


_MODES: dict[str, Test | None] = {
    TRAINING: None,
    AUTOCAST: lambda _: torch._C._is_any_autocast_enabled(),
    OTHER_DEFAULT_DTYPE: lambda _: torch.get_default_dtype() is not torch.float32,
}


def _weight_cause(test: Test | None, module: nn.Module, weight: Tensor, attribute: str) -> Cause | None:
    links, value = _links(module, weight), getattr(weight, attribute)
    return Cause(module, test, lambda: getattr(weight, attribute) is value, *links) if links else None


def _links(module: nn.Module, weight: Tensor) -> list[Entry]:
    """Return the dict entries that lead from the module to the weight."""
    for table in (module._parameters, module._buffers):
        if name := next((name for name, item in table.items() if item is weight), None):
            return [(table, name)]
    for name, child in module.named_children():
        if inner := _links(child, weight):
            return [(module._modules, name), *inner]
    return []
