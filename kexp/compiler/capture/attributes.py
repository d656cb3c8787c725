"""Tracks a forward's reads and writes of Python objects: its modules, their settings, and its arguments.

What is read from anything but an argument becomes a guard, which the runtime evaluates. Attributes of instances are
intercepted by a patch of their class. Writes are collected and then undone, so that tracing leaves nothing behind.
"""

import contextlib
import sys
from dataclasses import dataclass, field
from types import FunctionType, MappingProxyType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from kexp.compiler.capture import purity, queries
from kexp.compiler.capture.arguments import ArgumentChecks
from kexp.compiler.capture.instructions import set_hook
from kexp.compiler.capture.namespaces import Namespaces, is_code, is_followed
from kexp.compiler.capture.object_state import Slots, changes, tables_of
from kexp.compiler.capture.recording import Recording
from kexp.compiler.ir import Place, Step, Untraceable
from kexp.runtime.guards.code import IMMUTABLE_TYPE
from kexp.runtime.guards.describe import is_constant
from kexp.runtime.guards.paths import (
    ABSENT,
    CONTAINERS,
    MODULE_MACHINERY,
    STEPS,
    AttrPath,
    Raised,
    own_tables,
    path_text,
)
from kexp.runtime.guards.snapshot import has_no_parts
from kexp.runtime.guards.subclass import CLASS_NAME

UNKNOWN = object()
MAX_ITEMS = 4096  # in one list or dict
READS_ALL = ("__reduce_ex__", "__reduce__", "__getstate__")  # `copy` reads all attributes through these
OUTSIDE_STEPS = ("type", "global", "cell", "import", "module", "class", "call")


@dataclass
class Watched:
    value: Any
    source: AttrPath | Step  # the attribute path from the module, or the step that reads it from an argument
    before: list[tuple[Any, Any]] = field(default_factory=list)  # its tables, each with a copy
    read: dict[str, Any] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)
    opened: bool = False


class _Unseen:
    """Suspends tracing, for the tracer's own reads and calls. A generator would cost too much, at one for each read."""

    def __init__(self, watcher: "Watcher") -> None:
        self.watcher, self.was_busy, self.hook = watcher, watcher.busy, sys.gettrace()
        self.disabled = torch._C.DisableTorchFunction()

    def __enter__(self) -> None:
        set_hook(None)
        self.watcher.busy = True
        self.disabled.__enter__()

    def __exit__(self, cls: Any, error: BaseException | None, traceback: Any) -> None:
        self.disabled.__exit__(cls, error, traceback)
        if isinstance(error, Exception):  # a tracer error must fail the trace even if the traced code catches it
            self.watcher.refusal = as_untraceable(error)
        self.watcher.busy = self.was_busy
        set_hook(self.hook)


def as_untraceable(error: Exception) -> Untraceable:
    if isinstance(error, Untraceable):
        return error
    refusal = Untraceable(f"raised {type(error).__name__} when traced: {error}".splitlines()[0])
    return refusal.with_traceback(error.__traceback__)


class Watcher:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.guarded: dict[AttrPath, None] = {}
        self.watched: dict[int, Watched] = {}
        self.queries: set[int] = set()  # the ids of functions that report a setting of torch
        self.tensor_attributes: set[str] = set()  # those that Python code has set on weights and arguments
        self.ids: dict[int, Any] = {}  # the objects whose `id` the traced code took
        self.outside_tensors: list[tuple[torch.Tensor, AttrPath]] = []
        self.namespaces, self.arguments = Namespaces(self), ArgumentChecks(self)
        self.busy = False
        self.refusal: Untraceable | None = None  # saved, since the traced code may catch it
        self.accident: Untraceable | None = None  # for an exception that tracing itself may have caused
        self.stores: dict[str, Place] = {}  # where an attribute of each name was last set
        # The attribute that traced code is about to load, with the dict lookup that follows, if any; then its value.
        self.reading: tuple[str, str | None] | None = None
        self.latest: Any = UNKNOWN
        self._paths: dict[int, tuple[Any, AttrPath]] = {}
        self._patches: dict[type, dict[str, Any]] = {}

    def unseen(self) -> "_Unseen":
        return _Unseen(self)

    def restore(self) -> None:
        for cls, originals in self._patches.items():
            for name, original in originals.items():
                type.__delattr__(cls, name) if original is ABSENT else type.__setattr__(cls, name, original)
        self._patches = {}
        for watched in self.watched.values():
            for table, copy in watched.before:
                if changes(table, copy):
                    table.clear()
                    (table.extend if isinstance(table, list) else table.update)(copy)

    def knows(self, value: Any) -> bool:
        return id(value) in self._paths

    def path_of(self, value: Any) -> AttrPath:
        """Return the first attribute path by which the value was reached."""
        return self._paths[id(value)][1]

    def intercepts(self, value: Any) -> bool:
        return id(value) in self.watched and type(value) in self._patches

    def defined(self, cls: type, name: str) -> tuple[Any, ...]:
        """Return the unpatched definitions of `name` along the class's MRO."""
        bases = [base for base in cls.__mro__ if name in vars(base)]
        found = [self._patches.get(base, {}).get(name, vars(base)[name]) for base in bases]
        return tuple(value for value in found if value is not ABSENT)

    def state(self, value: Any, path: AttrPath) -> Any:
        """Guard a value that is not an argument, and return the value to hand to the traced code."""
        if path in self.guarded and not isinstance(value, torch.Tensor):
            return value
        self.guarded[path] = None
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if value is ABSENT or type(value) is Raised or is_constant(value):
            return value
        if purity.is_impure(value) and path[-1] != ("type",):  # an instance's methods are judged as they are read
            raise Untraceable(f"uses {path_text(path)}, which may have effects or answer differently each time")
        if self.knows(value):
            self.guarded[*path, ("is", self.path_of(value))] = None
            return value
        if id(value) in self.watched:
            raise Untraceable(f"is given {path_text(path)}, which it also holds")
        self._paths[id(value)] = value, path
        if is_code(value):
            self.namespaces.add(value, path)
        elif type(value) is MappingProxyType:
            self.state(STEPS["proxied"](value), (*path, ("proxied",)))
        elif type(value) in (set, frozenset):
            if not all(map(_is_told_by_description, value)):
                raise Untraceable(f"reads {path_text(path)}, a set of objects")
            self.watched[id(value)] = Watched(value, path, [(value, value.copy())] if type(value) is set else [])
        else:
            self._parts(value, path)
        return value

    def distinct(self, one: Any, other: Any) -> None:
        """Guard that two objects stay distinct. Two paths to the same object are guarded already."""
        if one is not other:
            self.guarded[*self.path_of(one), ("is", self.path_of(other))] = None

    def distinct_from_alike(self, one: Any) -> None:
        """Guard `one` as distinct from every known object of its type, for an `is` test with an unknown operand."""
        for other, _ in list(self._paths.values()):
            if type(other) is type(one) and not is_code(one):
                self.distinct(one, other)

    def answer(self, value: Any, path: AttrPath, again: Any = ABSENT) -> None:
        """Guard a query's result. If a repeat returns another object, `again`, it must have no parts to guard."""
        if again is ABSENT or again is value:
            self.guarded.pop(path, None)
            self.state(value, path)
        elif not has_no_parts(value):
            raise Untraceable(f"calls {path_text(path)}, whose answer cannot be guarded")

    def spy(self, value: Any, path: AttrPath, lookup: str | None) -> Any:
        """Return a recording proxy for a query function or a dict lookup, or None for any other value."""
        if (lookup and isinstance(value, dict)) or (lookup == "__contains__" and type(value) is set):
            return queries.lookup(self, value, path, lookup)
        if callable(value) and is_code(value):
            self.state(value, path)
            return queries.query(self, value, path) if queries.is_query(self, value) else None
        return None

    def unspied(self, value: Any) -> None:
        """Guard a query that the traced code receives without a proxy, or raise if it cannot be guarded."""
        if id(value) in self.queries:
            self.guarded[*self.path_of(value), ("call", (), ())] = None
        elif queries.is_query(self, value):
            raise Untraceable(f"uses the cached function {value.__name__}, in a way that cannot be guarded")

    def watch(self, value: Any, source: AttrPath | Step) -> list[tuple[Any, Any]]:
        """Watch an object; return its items if it is a container. Item reads are invisible, so all count as read."""
        cls, watched, tables = type(value), Watched(value, source), tables_of(value)
        if tables is None or (type(source) is Step and _unpatched_attributes(value) is not None):
            where = "" if isinstance(source, Step) else f"{path_text(source)}, "
            raise Untraceable(f"uses {where}a {cls.__name__}, whose contents cannot be watched")
        watched.before = [(table, list(table) if isinstance(table, list) else dict(table)) for table in tables]
        self.watched[id(value)] = watched
        if own_tables(value) and not cls.__flags__ & IMMUTABLE_TYPE:
            self._patch(cls)
        if not isinstance(value, CONTAINERS):
            return []
        if len(value) > MAX_ITEMS:
            raise Untraceable(f"uses a {cls.__name__} of more than {MAX_ITEMS} items")
        return list(value.items() if isinstance(value, dict) else enumerate(value))

    def _tensor(self, tensor: torch.Tensor, path: AttrPath) -> torch.Tensor:
        self.tensor_attributes.update(vars(tensor))
        if any(isinstance(key, tuple) and key[0] in OUTSIDE_STEPS for key in path):
            self.outside_tensors.append((tensor, path))
            return tensor
        return self.recording.weight(tensor, path)

    def _parts(self, value: Any, path: AttrPath) -> None:
        items = self.watch(value, path)
        if not type(value).__flags__ & IMMUTABLE_TYPE:
            self.state(type(value), (*path, ("type",)))
        for place, (key, item) in enumerate(items):
            if not _is_told_by_description(key):
                raise Untraceable(f"reads {path_text(path)}, whose keys are objects")
            self.guard_exposed(item, (*path, key if type(key) in (int, str) else ("value", place)))
        if type(value) is SimpleNamespace:
            self.guarded[*path, ("names",)] = None
        for name, item in (_unpatched_attributes(value) or {}).items():
            self.guard_exposed(item, (*path, name))

    def guard_exposed(self, value: Any, path: AttrPath) -> None:
        """Guard a value that the traced code can read without being intercepted."""
        if self.state(value, path) is not value:  # a tensor that is also reachable by another path
            self.guard_tied(value, path)
        self.unspied(value)

    def guard_tied(self, tensor: torch.Tensor, path: AttrPath) -> None:
        """Guard that the tensor at `path` is the weight that it was traced as."""
        if (step := self.recording.step(tensor)).kind != "weight":
            raise Untraceable(f"is given {path_text(path)}, which it also holds")
        self.guarded[*path, ("is", step.detail)] = None

    def _patch(self, cls: Any) -> None:
        if cls in self._patches:
            return
        get, put, remove = cls.__getattribute__, cls.__setattr__, cls.__delattr__
        missing = getattr(cls, "__getattr__", None)
        is_computed = type(missing) is FunctionType and is_followed(missing)  # what that reads is guarded in turn

        def getattribute(owner: Any, name: str) -> Any:
            watched = None if self.busy or type(owner) is not cls else self.watched.get(id(owner))
            if watched is None:
                return get(owner, name)
            use, self.reading = self.reading if self.reading and self.reading[0] == name else None, None
            try:
                value = get(owner, name)
            except AttributeError:
                value = ABSENT
                with contextlib.suppress(AttributeError):
                    value = ABSENT if missing is None or is_computed else missing(owner, name)
            is_search = name == "__dict__" and watched.opened and not use  # by torch, for a weight or a child
            if name not in watched.written and not is_search:
                with self.unseen():
                    value = self._read(watched, name, value, use)
            self.latest = UNKNOWN if value is ABSENT else value
            if value is ABSENT:
                raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
            return value

        def setattribute(owner: Any, name: str, value: Any) -> None:
            if not self.busy and (watched := self.watched.get(id(owner))):
                if not isinstance(watched.source, Step):  # if it holds this value already, it must on later calls too
                    self.guarded[*watched.source, ("own", name)] = None
                    with self.unseen():
                        self._read(watched, name, STEPS["own"](owner, name), None)
                watched.written.add(name)
            put(owner, name, value)

        def delattribute(owner: Any, name: str) -> None:
            if not self.busy and id(owner) in self.watched:
                hasattr(owner, name)  # if there is nothing to delete, there must be nothing on later calls either
            remove(owner, name)

        patches = {"__getattribute__": getattribute, "__setattr__": setattribute, "__delattr__": delattribute}
        self._patches[cls] = {name: vars(cls).get(name, ABSENT) for name in patches}
        try:
            for name, patch in patches.items():
                type.__setattr__(cls, name, patch)
        except TypeError:  # from Python 3.13 on, for a class whose metaclass sets attributes in C, as pybind11's does
            del self._patches[cls]
            raise Untraceable(f"uses a {cls.__name__}, whose contents cannot be watched") from None

    def _read(self, watched: Watched, name: str, value: Any, use: tuple[str, str | None] | None) -> Any:
        """Record an attribute read. `use` is None when library code does the reading."""
        owner, source, cls = watched.value, watched.source, type(watched.value)
        is_module = issubclass(cls, nn.Module)
        if is_module and not watched.opened:  # its children can be reached with no attribute access
            watched.opened = True
            for key, item in [pair for table in own_tables(owner)[1:] for pair in table.items()]:
                self._read(watched, key, item, None)
        if name == "__dict__" and use and use[1]:
            return queries.Lookup(value, lambda key: self._read_unseen(watched, key))
        if name in READS_ALL or (name == "__dict__" and (use or not is_module)):
            self._read_all(watched)
        if name == "__class__" and source == ():
            self.guarded[CLASS_NAME] = None
        if name in watched.read:
            return watched.read[name]
        if name.startswith("__") and name not in own_tables(owner)[0]:
            self.namespaces.definitions(cls, name)
            return value
        if is_module and name in MODULE_MACHINERY:  # the runtime guards these itself, except their code
            self.namespaces.definitions(cls, name)
            return self._tie(watched, name, value) if name in ("_parameters", "_buffers") else value
        is_own, inherited = STEPS["own"](owner, name) is not ABSENT, self.defined(cls, name)
        is_method = bool(inherited) and hasattr(type(inherited[0]), "__set__" if is_own else "__get__")
        if is_method or value is ABSENT:
            return self._read_code(watched, name, value)
        if isinstance(source, Step):
            value = self.arguments.attribute(source, name, value)
        else:
            path = (*source, ("attribute", name) if isinstance(owner, CONTAINERS) else name)
            if (spy := self.spy(value, path, use and use[1])) is not None:
                return spy
            value = self.state(value, path)
        watched.read[name] = value
        return value

    def _read_code(self, watched: Watched, name: str, value: Any) -> Any:
        """Guard a method, property or missing attribute: the class defines it, unless the instance shadows it."""
        owner, source = watched.value, watched.source
        if not isinstance(source, Step) and (spy := queries.logger_method(self, owner, source, name)):
            return spy
        found = self.namespaces.definitions(type(owner), name)
        if isinstance(source, Step):
            self.recording.check("{} not in vars({})", name, source)
        else:
            self.guarded[*source, ("own", name)] = None
            if not found and not hasattr(type(owner), "__getattr__"):  # a `__getattribute__` may have renamed it
                self.guarded[*source, ("attribute", name)] = None
            if queries.is_query(self, value):
                return queries.query(self, value, (*source, ("attribute", name)))
        self.unspied(value)
        return value

    def _read_unseen(self, watched: Watched, name: str) -> None:
        """Record an attribute that the traced code reads through `vars`."""
        with self.unseen():
            value = own_tables(watched.value)[0].get(name, ABSENT)
            if name not in watched.written and self._read(watched, name, value, None) is not value:
                raise Untraceable(f"reads {name} from the `vars` of a {type(watched.value).__name__}")

    def _read_all(self, watched: Watched) -> None:
        names = STEPS["names"](watched.value)
        if isinstance(watched.source, Step):
            self.recording.check("sorted(vars({})) == {}", watched.source, sorted(dict(watched.before[-1][1])))
        else:
            self.guarded[*watched.source, ("names",)] = None
        for name in names:
            self._read_unseen(watched, name)

    def _tie(self, watched: Watched, name: str, table: dict[str, Any]) -> dict[str, Any]:
        """Guard the table and its weight tying, since `parameters()` lists its entries, and a tied weight once."""
        assert not isinstance(watched.source, Step)
        self.guarded[*watched.source, name] = None
        for key, tensor in table.items():
            if watched.read.get(key, tensor) is not tensor:
                self.guard_tied(tensor, (*watched.source, key))
        return table


def _unpatched_attributes(value: Any) -> dict[str, Any] | None:
    """Return the attributes of an object whose reads cannot be intercepted; all of them count as read."""
    if type(value) is SimpleNamespace:
        return vars(value)
    slots = Slots(value)
    return {name: slots.get(name, ABSENT) for name in slots.fields} or None


def _is_told_by_description(value: Any) -> bool:
    return is_constant(value) or (is_code(value) and type(value) is not object)
