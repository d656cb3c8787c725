"""Attribute paths from a module to the values that its forward read. The process that applies a bundle resolves them.

A key is an attribute's name, an index, a dict's key, or a tuple for one of the steps in `STEPS`. So the function
`helpers.f`, which the module's forward called, is at
`("type",), ("definitions", "forward"), 0, ("global", "helpers"), "f"`.
"""

import contextlib
import functools
import gc
import hashlib
import importlib
import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import nn

from kexp.runtime.guards import code
from kexp.runtime.override import COPYING_METHODS

Key = str | int | tuple[Any, ...]
AttrPath = tuple[Key, ...]

ABSENT = object()
CONTAINERS = (list, tuple, dict)
MODULE_MACHINERY = frozenset(vars(nn.Module())) | {"forward", "_compiled_call_impl", *COPYING_METHODS}


@dataclass(frozen=True)
class Raised:
    """Placeholder for the value of a path step that raised."""

    error: str


class Values(dict[AttrPath, Any]):
    """The value at each path from `root`, resolved on first use."""

    def __init__(self, root: Any) -> None:
        super().__init__({(): root})

    def __missing__(self, path: AttrPath) -> Any:
        value = self[path] = self.member(self[path[:-1]], path[-1])
        return value

    def member(self, owner: Any, key: Key) -> Any:
        try:
            if not isinstance(key, tuple):
                return owner[key] if isinstance(owner, CONTAINERS) else _attribute(owner, str(key))  # type: ignore[index]
            if key[0] == "item":
                return _item(owner, self.argument(key[1]))
            if key[0] == "is":
                return owner is self[key[1]]
            if key[0] == "call":
                return self._call(owner, key)()
            return STEPS[key[0]](owner, *key[1:])
        except Exception as error:  # a property, a query or an import can run arbitrary code
            return Raised(type(error).__name__)

    def reader(self, owner: Any, key: Key) -> Callable[[], Any]:
        """Return a function that repeats `member`, with a call's arguments decoded once. It may raise."""
        if isinstance(key, tuple) and key[0] == "call":
            with contextlib.suppress(Exception):
                return self._call(owner, key)
        return functools.partial(self.member, owner, key)

    def _call(self, owner: Any, key: tuple[Any, ...]) -> Callable[[], Any]:
        return functools.partial(owner, *map(self.argument, key[1]), **{name: self.argument(x) for name, x in key[2]})

    def argument(self, stored: Any) -> Any:
        """Decode a call's argument or a dict's key from its stored form in a path."""
        if not isinstance(stored, tuple):
            return stored
        kind, detail = stored
        if kind == "tuple":
            return tuple(map(self.argument, detail))
        return self[detail] if kind == "route" else torch.device(detail) if kind == "device" else getattr(torch, detail)


def follow(root: Any, path: Iterable[Any]) -> Any:
    return Values(root)[frozen(list(path))]


def frozen(stored: Any) -> Any:
    """Restore the tuples of a path that JSON turned into lists."""
    return tuple(map(frozen, stored)) if isinstance(stored, list) else stored


def path_text(path: Iterable[Any]) -> str:
    """Format a path for messages, starting at its last global name, if any."""
    text = ""
    for previous, key in itertools.pairwise([None, *path]):
        match key:
            case int() if isinstance(previous, tuple) and previous[0] == "definitions":
                pass
            case ("global" | "module" | "import", name, *_) | ("class", _, name):
                text = name
            case ("environ", name):
                text = f"the environment variable {name}"
            case ("definitions" | "own" | "attribute" | "cell", name):
                text += f".{name}"
            case ("item", ("route", other)):
                text += f"[{path_text(other)}]"
            case ("item" | "value", item):
                text += f"[{item!r}]"
            case ("type",):
                text = f"type({text.lstrip('.') or 'the model'})"
            case ("call", *_):
                text += "()"
            case ("is", other):
                text = f"`{text.lstrip('.') or 'the model'} is {path_text(other)}`"
            case (what,):
                text = f"the {what} of {text.lstrip('.') or 'the model'}"
            case _:
                text += f".{key}"
    return text.lstrip(".") or "the model"


def own_tables(owner: Any) -> list[dict[str, Any]]:
    """Return the dicts of an object's own attributes: `__dict__`, and a module's parameters, buffers and children."""
    if not type(owner).__dictoffset__ or isinstance(owner, type):
        return []
    own = object.__getattribute__(owner, "__dict__")
    return [own, own["_parameters"], own["_buffers"], own["_modules"]] if isinstance(owner, nn.Module) else [own]


def _own(owner: Any, name: str) -> Any:
    return next((table[name] for table in own_tables(owner) if name in table), ABSENT)


def _attribute(owner: Any, name: str) -> Any:
    """`getattr` that does not evaluate a cached property, whose value depends on when it is first read."""
    is_lazy = isinstance(getattr(type(owner), name, None), functools.cached_property)
    return _own(owner, name) if is_lazy else getattr(owner, name, ABSENT)


def _names(owner: Any) -> tuple[str, ...]:
    machinery = MODULE_MACHINERY if isinstance(owner, nn.Module) else ()
    return tuple(sorted(name for name in own_tables(owner)[0] if name not in machinery))


def _item(table: Any, key: Any) -> Any:
    if type(table) is not dict:
        raise TypeError
    return table.get(key, ABSENT)


def _global(function: Any, name: str) -> Any:
    return function.__globals__.get(name, function.__builtins__.get(name, ABSENT))


def cell(function: FunctionType, name: str) -> Any:
    return (function.__closure__ or ())[function.__code__.co_freevars.index(name)]


def _imported(function: Any, name: str, level: int, names: tuple[str, ...] | None) -> Any:
    return function.__builtins__["__import__"](name, function.__globals__, None, names, level)


def _environ(_: Any, name: str) -> Any:
    """Return a hash of the variable's value, since it may be a secret and bundles are shared."""
    value = os.environ.get(name)
    return ABSENT if value is None else "a text with the hash " + hashlib.sha256(os.fsencode(value)).hexdigest()[:12]


# Beside these, ("is", path) compares with another value, ("call", arguments, keywords) repeats a call, and
# ("item", key) is the one entry that was read of a dict.
STEPS: dict[str, Callable[..., Any]] = {
    "type": type,
    "definitions": lambda cls, name: tuple(vars(base)[name] for base in cls.__mro__ if name in vars(base)),
    "own": _own,  # an instance attribute, which would shadow the class's
    "names": _names,  # the names of all instance attributes
    "attribute": _attribute,  # of a container, whose plain keys are its items
    "proxied": lambda proxy: gc.get_referents(proxy)[0],  # the dict behind a MappingProxyType
    "value": lambda table, place: list(table.values())[place],  # where the key is no string or integer
    "global": _global,
    "cell": lambda function, name: cell(function, name).cell_contents,
    "import": _imported,  # what an import statement in the function gives
    "module": lambda _, name: importlib.import_module(name),
    "class": lambda _, module, name: follow(importlib.import_module(module), name.split(".")),
    "environ": _environ,
    "bytecode": lambda function: code.bytecode_hash(function.__code__),
    "source": lambda function: code.source_hash(function.__code__, function.__code__.co_filename),
}
