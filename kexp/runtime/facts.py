"""What a flat forward took for granted about its modules, and a quick way to see that none of it has changed."""

import enum
import functools
import inspect
import itertools
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from kexp.runtime.code import LITERALS, agrees, code_marks, globals_read

Route = tuple[str | int, ...]  # attribute names, indices and keys that lead from a module to a value

ABSENT = object()
CONTAINERS = (list, tuple, dict)
PLAIN_TENSORS = (torch.Tensor, nn.Parameter)

_forward = operator.attrgetter("forward")


def route_text(route: Iterable[str | int]) -> str:
    return ".".join(map(str, route)) or "the model"


def member(owner: Any, key: str | int) -> Any:
    try:
        return owner[key] if isinstance(owner, CONTAINERS) else getattr(owner, str(key))  # type: ignore[index]
    except (AttributeError, LookupError, TypeError):
        return ABSENT


def follow(root: Any, route: Iterable[str | int]) -> Any:
    return functools.reduce(member, route, root)


def describe(value: Any) -> str:
    """One level of a value, in words that are the same in every process."""
    if value is ABSENT:
        return "absent"
    if isinstance(value, (*LITERALS, numbers.Number, enum.Enum)):
        return repr(value)
    if isinstance(value, torch.Tensor):
        kind = "tensor" if type(value) in PLAIN_TENSORS and value.layout is torch.strided else type(value).__name__
        return f"a {value.dtype} {kind} of shape {tuple(value.shape)} on {value.device}"
    if isinstance(value, dict):
        return f"a dict of {list(value)}"
    if isinstance(value, list | tuple):
        return f"a sequence of {len(value)}"
    if isinstance(value, set | frozenset):
        return f"a set of {sorted(map(describe, value))}"
    if isinstance(value, functools.partial):
        return f"{describe(value.func)} with {value.args} and {value.keywords}"
    if inspect.isroutine(value) or isinstance(value, type):
        return f"{getattr(value, '__qualname__', type(value).__name__)}{code_marks(value)}"
    children = f" of {list(vars(value)['_modules'])}" if isinstance(value, nn.Module) else ""
    return f"a {type(value).__name__}{children}{code_marks(type(value))}"


def runs_own_forward(module: nn.Module) -> bool:
    """False where something other than kexp has replaced the forward of this instance."""
    forward = vars(module).get("forward")
    if forward is None:
        return True
    function = getattr(forward, "__func__", None)
    return getattr(forward, "__self__", None) is module and type(module).forward in (
        function,
        getattr(function, "kexp_original", None),
    )


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The hooks that would be skipped if the module's forward did not call its inner modules."""
    inner = list(module.modules())[1:]
    everywhere = [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]
    return [table for one in inner for table in (one._forward_pre_hooks, one._forward_hooks)] + everywhere * bool(inner)


def obstacle(module: nn.Module) -> str | None:
    """Why no flat forward can stand in for this module as it is now."""
    if any(one.training for one in module.modules()):
        return "training mode"
    if any(hook_tables(module)):
        return "hooks on inner modules"
    if not all(map(runs_own_forward, module.modules())):
        return "a replaced forward"
    return None


class Snapshot:
    """Checks the facts once. After that, `changed` makes a few passes in C over everything that they came from."""

    def __init__(self, module: nn.Module, facts: Mapping[Route, str], shared: Sequence[tuple[Route, Route]]) -> None:
        self._modules = list(module.modules())
        self._hooks_made, self._hooks = RemovableHandle.next_id, hook_tables(module)
        self._hooked = any(self._hooks)
        self._slots: dict[tuple[int, str], dict[str, Any]] = {}
        self._tables: dict[int, Any] = {}
        self.problem = obstacle(module)
        for one in self._modules:
            self._watch(one, "training")
            self._watch(one, "forward")
            if one._modules:
                self._tables[id(one._modules)] = one._modules
        self._types = list(map(type, self._modules))
        self._classes = list(set(self._types))
        self._forwards = list(map(_forward, self._classes))
        self._slots |= {(id(table), name): table for cls in self._classes for table, name in globals_read(cls)}
        found: dict[Route, Any] = {(): module}
        for route in sorted(facts, key=len):
            if route:
                owner = found[route[:-1]] if route[:-1] in found else follow(module, route[:-1])
                found[route] = member(owner, route[-1])
                self._watch(owner, route[-1])
            if not self.problem and not agrees(text := describe(found[route]), facts[route]):
                self.problem = f"{route_text(route)} is {text}, and was {facts[route]} when it was traced"
        for left, right in shared:
            if not self.problem and found[left] is not found[right]:
                self.problem = f"{route_text(left)} and {route_text(right)} were one object when they were traced"
        self._tables |= {id(value): value for value in found.values() if isinstance(value, list | dict | set)}
        self._holders, self._keys = list(self._slots.values()), [key for _, key in self._slots]
        self._values, self._live = self._read_slots(), list(self._tables.values())
        self._copies = [table.copy() for table in self._live]
        self.tensors = [x for x in found.values() if type(x) in PLAIN_TENSORS and x.layout is torch.strided]

    def changed(self) -> bool:
        if (made := RemovableHandle.next_id) != self._hooks_made:  # the hook may have gone into a new table
            self._hooks, self._hooks_made = hook_tables(self._modules[0]), made
        try:
            return (
                any(self._hooks) is not self._hooked
                or list(map(type, self._modules)) != self._types
                or list(map(_forward, self._classes)) != self._forwards
                or not all(map(operator.is_, self._read_slots(), self._values))
                or self._live != self._copies
            )
        except (RuntimeError, ValueError):  # two different arrays were compared
            return True

    def _read_slots(self) -> list[Any]:
        return list(map(dict.get, self._holders, self._keys, itertools.repeat(ABSENT)))

    def _watch(self, owner: Any, key: Any) -> None:
        if isinstance(owner, nn.Module):
            if key not in owner._modules:
                holder = next((table for table in (owner._parameters, owner._buffers) if key in table), vars(owner))
                self._slots[id(holder), key] = holder
        elif hasattr(owner, "__dict__"):  # all of it, since an object may keep a value under another name
            self._tables[id(vars(owner))] = vars(owner)
