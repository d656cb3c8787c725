"""Evaluates a region's guards once. Later calls only check that the places they were read from are unchanged."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from kexp.runtime.guards.code import IMMUTABLE_TYPE
from kexp.runtime.guards.describe import PLAIN_TENSORS, SPECIAL_METHODS, describe, hook_tables, is_constant, obstacle
from kexp.runtime.guards.paths import ABSENT, CONTAINERS, AttrPath, Key, Raised, Values, cell, own_tables, path_text
from kexp.runtime.guards.watch import Emptiness, Watch


class Guard(NamedTuple):
    path: AttrPath
    expected: str
    describer: Callable[[Any], str] | None = None  # where a bundle's format is older than `describe`

    def failure(self, value: Any, passed: dict[Any, Any]) -> str | None:
        """`passed` caches successes during one pass over guards, since many paths lead to the same class."""
        if (key := (id(value), self.expected, self.describer)) in passed:
            return None
        try:
            now = (self.describer or describe)(value)
        except Exception as error:  # a `repr` or a `__getattr__` can run arbitrary code
            now = describe(Raised(type(error).__name__))
        if now == self.expected:
            passed[key] = value  # so that its id is not reused
            return None
        match self.path:
            case (*_, ("definitions", _)):
                return f"{path_text(self.path)} has been added to a class, or removed from one"
        return f"{path_text(self.path)} is {now}, and the bundle was made for {self.expected}"


def first_failure(module: nn.Module, guards: Iterable[Guard], passed: dict[Any, Any]) -> str | None:
    """Skips guards that repeat a call, whose results may differ by the time the module runs."""
    values = Values(module)
    for guard in guards:
        has_call = any(type(key) is tuple and key[0] == "call" for key in guard.path)
        if not has_call and (failure := guard.failure(values[guard.path], passed)):
            return failure
    return None


class Snapshot:
    """`problem` says why the region's flat forwards cannot run, if so. It is valid until `changed` is true."""

    def __init__(self, module: nn.Module, guards: Sequence[Guard], library: ctypes.CDLL | None) -> None:
        """The library is that of `spans.FILE`."""
        self._values = values = Values(module)
        self._watch, self._queries, self._is_stale = Watch(library), list[tuple[Guard, Any, Any, str | None]](), False
        found = _read(guards, values)
        distinct = {id(value): value for _, value in found}.values()
        self._modules = list(dict.fromkeys([*module.modules(), *filter(_is_module, distinct)]))
        self._library, self._hooks_made = library, RemovableHandle.next_id
        self._hooks = Emptiness(hook_tables(self._modules[1:]), library)
        self._is_unhooked = self._hooks.holds()
        for one in self._modules:
            self._watch.class_of(one)
            self._watch.entry(vars(one), "training", "forward")
            if one._modules:
                self._watch.container(one._modules)
        queried = {
            path
            for path in values
            if path and not self._watch_step(self._watch, path[-1], values[path[:-1]], values[path])
        }
        for value in distinct:
            _watch_value(self._watch, value)
        self.failed: list[Guard] = []  # the guard that failed, after those on the objects that lead to it
        self._problem, passed = obstacle(module, self._modules[1:]), dict[Any, Any]()
        for guard, value in found:
            if guard.path in queried:
                read = values.reader(values[guard.path[:-1]], guard.path[-1])
                self._queries.append((guard, read, value, guard.failure(value, passed)))
            elif not self.failed and (failure := guard.failure(value, passed)):
                self._problem, self.failed = self._problem or failure, _leading_to(guard.path, guards)
                _watch_description(self._watch, value)
        self.is_static = not queried
        self._watch.start()
        self.tensors = [x for x in distinct if type(x) in PLAIN_TENSORS and x.layout is torch.strided]

    def problem(self) -> str | None:
        """Re-evaluates the queries on every call, since their results may differ between threads."""
        for guard, read, seen, failure in self._queries:
            try:
                value = read()
            except Exception as error:  # a query can run arbitrary code
                value = Raised(type(error).__name__)
            if value is not seen:
                failure = guard.failure(value, {})
                if not (has_no_parts(value) and has_no_parts(seen)):  # only the old value's parts are guarded
                    self._is_stale = True
                    return failure or f"{path_text(guard.path)} has just changed"
            if failure:
                return failure
        return self._problem

    def changed(self) -> bool:
        if (made := RemovableHandle.next_id) != self._hooks_made:  # the hook may have gone into a new table
            self._hooks, self._hooks_made = Emptiness(hook_tables(self._modules[1:]), self._library), made
        return self._is_stale or self._hooks.holds() is not self._is_unhooked or self._watch.changed()

    def failed_guard(self, problem: str) -> Guard | None:
        """A guard that fails until a place on its path changes, unless `problem` is that of a query."""
        return self.failed[-1] if self.failed and problem is self._problem else None

    def watch_path(self, path: AttrPath) -> Watch:
        """Watch only the places that lead to one value, and that value."""
        watch, values = Watch(self._library), self._values
        for one in (path, *(key[1] for key in path if type(key) is tuple and key[0] == "is")):
            for end in range(1, len(one) + 1):
                self._watch_step(watch, one[end - 1], values[one[: end - 1]], values[one[:end]])
        _watch_value(watch, value := values[path])
        _watch_description(watch, value)
        watch.start()
        return watch

    def _watch_step(self, watch: Watch, key: Key, owner: Any, value: Any) -> bool:
        """Watch one path step. Return False for a query, whose value can change while no dict or attribute does."""
        match key:
            case ("call" | "environ", *_):
                return False
            case ("type",) if not type(owner).__flags__ & IMMUTABLE_TYPE:
                watch.class_of(owner)
            case ("definitions", name) if isinstance(owner, type):
                watch.class_entry(owner, name)
            case ("own", name):
                is_defined = any(name in vars(base) for base in type(owner).__mro__)
                for table in own_tables(owner)[: 1 if is_defined else None]:  # only `vars` can shadow a class attribute
                    watch.entry(table, name)
            case ("names",):
                for table in own_tables(owner)[:1]:
                    watch.container(table)
            case ("item", item) if type(owner) is dict:
                watch.entry(owner, self._values.argument(item))
            case ("global", name) if isinstance(owner, FunctionType):
                watch.entry(owner.__globals__, name)
            case ("cell", name) if isinstance(owner, FunctionType) and name in owner.__code__.co_freevars:
                watch.attribute(owner, "__code__")
                if (holder := cell(owner, name)) != CellType():  # an empty cell has no such attribute
                    watch.attribute(holder, "cell_contents")
            case ("import" | "module", *_) if isinstance(value, ModuleType):
                watch.entry(sys.modules, value.__name__)
            case ("bytecode" | "source",) if isinstance(owner, FunctionType):
                watch.attribute(owner, "__code__")
            case ("attribute", name):
                return _watch_attribute(watch, owner, name, value)
            case str(name) if not isinstance(owner, CONTAINERS):
                return _watch_attribute(watch, owner, name, value)
        return True


def _watch_attribute(watch: Watch, owner: Any, name: str, value: Any) -> bool:
    cls, tables = type(owner), own_tables(owner)
    if isinstance(owner, threading.local):
        return False
    if cls is FunctionType and name in ("__defaults__", "__kwdefaults__"):
        watch.attribute(owner, name)
        return True
    may_rename = isinstance(cls.__getattribute__, FunctionType)  # it may keep the value under any name
    if may_rename and tables:
        watch.container(tables[0])
    if tables and not isinstance(owner, nn.Module | ModuleType):  # configs are loaded by replacing `__dict__`
        watch.attribute(owner, "__dict__")
    holder = next((table for table in tables if name in table), None)
    if holder is None or holder is not tables[0] or not cls.__flags__ & IMMUTABLE_TYPE:
        watch.class_entry(cls, name)
    for table in tables if holder is None else [holder]:
        watch.entry(table, name)
    if holder is not None and holder[name] is value:
        return True
    defined = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), ABSENT)
    if type(defined) is MemberDescriptorType and value is not ABSENT and not cls.__flags__ & IMMUTABLE_TYPE:
        watch.attribute(owner, name)
        return True
    if defined is value or (cls.__flags__ & IMMUTABLE_TYPE and defined is not ABSENT):
        return True
    # A custom `__getattribute__` may have returned another of the instance's attributes, which are all watched.
    return may_rename and any(held is value for table in tables for held in table.values())


def _watch_value(watch: Watch, value: Any) -> None:
    if isinstance(value, list | dict | set):
        watch.container(value)
    elif isinstance(value, type) and not value.__flags__ & IMMUTABLE_TYPE:
        watch.attribute(value, "__mro__")
        watch.class_entry(value, *SPECIAL_METHODS)


def _watch_description(watch: Watch, value: Any) -> None:
    """What else may change how a value that failed its guard is described."""
    watch.class_of(value)
    if _is_module(value):
        watch.container(value._modules)
    elif type(value) is FunctionType:
        watch.attribute(value, "__code__")


def _read(guards: Sequence[Guard], values: Values) -> list[tuple[Guard, Any]]:
    """Stop at an object of another class, whose attributes may run code, as a parametrized weight does."""
    found, passed = [], dict[Any, Any]()
    for guard in guards:
        found.append((guard, value := values[guard.path]))
        if (guard.path[-1:] == (("type",),) or _is_module(value)) and guard.failure(value, passed):
            break
    return found


def _leading_to(path: AttrPath, guards: Sequence[Guard]) -> list[Guard]:
    by_path = {guard.path: guard for guard in guards}
    leading = [(*path[:end], *more) for end in range(len(path)) for more in ((), (("type",),))]
    return [by_path[one] for one in (*leading, path) if one in by_path]


def has_no_parts(value: Any) -> bool:
    """Whether the value has no contents to guard, so that its description is enough."""
    return value is ABSENT or is_constant(value) or type(value) is Raised or (type(value) in CONTAINERS and not value)


def _is_module(value: Any) -> bool:
    return issubclass(type(value), nn.Module)
