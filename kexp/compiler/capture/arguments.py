"""Turns what a forward reads from its arguments, such as a cache, into checks that the flat forward makes itself."""

import enum
from typing import TYPE_CHECKING, Any

import torch

from kexp.compiler.capture.namespaces import is_code
from kexp.compiler.ir import Step, Untraceable
from kexp.runtime.guards.code import LITERALS
from kexp.runtime.guards.paths import ABSENT, CONTAINERS, own_tables

if TYPE_CHECKING:
    from kexp.compiler.capture.attributes import Watcher


def plain_keys(table: dict[Any, Any]) -> list[Any]:
    if not all(type(key) in LITERALS for key in table):
        raise Untraceable("uses a dict whose keys are not plain values")
    return list(table)


class ArgumentChecks:
    def __init__(self, watcher: "Watcher") -> None:
        self.watcher, self.recording = watcher, watcher.recording

    def add(self, value: Any, expression: str, *args: Any) -> None:
        """Add the checks for a value that `expression` reads from an argument."""
        recording, watcher = self.recording, self.watcher
        if value is None or type(value) in (bool, torch.dtype):
            return recording.check(f"{expression} is {{}}", *args, value)
        if type(value) in LITERALS:
            return recording.check(f"exactly({expression}, {{}})", *args, value)
        if isinstance(value, enum.Enum) and value.name in type(value).__members__:
            cls = self.class_step(type(value))
            watcher.state(
                value, (*watcher.path_of(type(value)), ("definitions", "_member_map_"), 0, ("item", value.name))
            )
            return recording.check(f"{expression} is {{}}[{{}}]", *args, cls, value.name)
        step, seen = recording.add(Step("python", expression, args)), watcher.watched.get(id(value))
        if isinstance(value, torch.Tensor):
            watcher.tensor_attributes.update(vars(value))
            recording.argument(value, step)
        elif seen and isinstance(seen.source, Step):
            recording.check("{} is {}", step, seen.source)
        elif seen or callable(value) or is_code(value):
            raise Untraceable(f"is given a {type(value).__name__}")
        else:
            recording.check("type({}) is {}", step, self.class_step(type(value)))
            self._contents(value, step)
        return None

    def attribute(self, owner: Step, name: str, value: Any) -> Any:
        """Record an attribute read, and return the value to hand to the traced code."""
        if not name.isidentifier():
            raise Untraceable(f"reads the attribute {name!r}")
        expression, sizes = f"{{}}.{name}", self.recording.sizes
        if value is ABSENT:
            self.recording.check("not hasattr({}, {})", owner, name)
        elif type(value) is int:  # such as a count of tokens, which differs on each call
            self.recording.check(f"type({expression}) is int", owner)
            return sizes.wrap(sizes.integer(expression, (owner,), value))
        else:
            self.add(value, expression, owner)
        return value

    def class_step(self, cls: type) -> Any:
        """Return the flat forward's reference to the class. Its methods are guarded through that path as they run."""
        if cls in CONTAINERS:
            return cls
        if "<locals>" in cls.__qualname__:
            raise Untraceable(f"uses the local class {cls.__name__}")
        self.watcher.state(cls, (("class", cls.__module__, cls.__qualname__),))
        return self.recording.add(Step("bound", detail=("class", (cls.__module__, cls.__qualname__))))

    def _contents(self, value: Any, step: Step) -> None:
        watcher, items = self.watcher, self.watcher.watch(value, step)
        if isinstance(value, dict):
            self.recording.check("list({}) == {}", step, plain_keys(value))
        elif items and len({type(item) for _, item in items}) == 1 and _is_plain_object(items[0][1]):
            # Such as the layers of a KV cache. Each is read only if used, so identical layers can share a forward.
            self.recording.check(f"[*map(type, {{}})] == [{{}}] * {len(items)}", step, self.class_step(type(value[0])))
            for index, item in items:
                place = self.recording.add(Step("bound", detail=("constant", index)))
                if id(item) in watcher.watched:
                    self.add(item, "{}[{}]", step, place)
                else:
                    watcher.watch(item, self.recording.add(Step("python", "{}[{}]", (step, place))))
            return
        elif isinstance(value, CONTAINERS):
            self.recording.check("len({}) == {}", step, len(value))
        for key, item in items:
            self.add(item, "{}[{}]", step, key)


def _is_plain_object(value: Any) -> bool:
    is_special = callable(value) or is_code(value) or isinstance(value, (*CONTAINERS, torch.Tensor))
    return bool(own_tables(value)) and not is_special
