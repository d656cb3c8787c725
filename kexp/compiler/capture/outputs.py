"""Records a traced call's outputs as steps: the objects that it returns, and its mutations of its arguments."""

import enum
from collections import OrderedDict, defaultdict
from typing import Any

import torch

from kexp.compiler.capture.arguments import plain_keys
from kexp.compiler.capture.attributes import Watched, Watcher
from kexp.compiler.capture.object_state import changes
from kexp.compiler.ir import Step, Untraceable
from kexp.runtime.guards.code import LITERALS
from kexp.runtime.guards.paths import CONTAINERS, own_tables, path_text

NATIVE_MODULES = ("builtins", "collections", "_thread")  # whose classes keep state outside of `vars`


def outcome(watcher: Watcher, returned: Any) -> tuple[Any, list[Step]]:
    """The result, and the writes."""
    builder = _Builder(watcher)
    result = builder.encode(returned)
    writes = [step for watched in list(watcher.watched.values()) for step in builder.writes(watched)]
    _check_distinct(watcher, {write.args[0] for write in writes})
    for tensor, attributes in watcher.recording.new_attributes():
        entries = {name: builder.encode(value) for name, value in attributes.items()}
        writes.append(Step("write", "vars({}).update({})", (builder.encode(tensor), entries)))
    return result, writes


def _check_distinct(watcher: Watcher, written: set[Step]) -> None:
    """A write that waits for the last lines would be missed by a later read of the same object under another name."""
    alike = defaultdict(list)
    for one in watcher.watched.values():
        if isinstance(one.source, Step) and (one.read or one.source in written or isinstance(one.value, CONTAINERS)):
            alike[type(one.value)].append(one.source)
    for steps in alike.values():
        if len(steps) > 1 and not written.isdisjoint(steps):
            watcher.recording.check(f"len({{{{*map(id, {{}})}}}}) == {len(steps)}", steps)


class _Builder:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher, self.recording = watcher, watcher.recording
        self._built: dict[int, tuple[Any, Step]] = {}  # holds the object, so that its id is not reused

    def encode(self, value: Any) -> Any:
        """Return the step or constant that reproduces this value."""
        if isinstance(value, (torch.Tensor, *LITERALS)):
            return self.recording.encode(value)
        if watched := self.watcher.watched.get(id(value)):
            source = watched.source
            if isinstance(source, Step):
                return source
            if any(isinstance(key, tuple) and key[0] in ("class", "call") for key in source):
                raise Untraceable(f"returns {path_text(source)}")
            return self.recording.add(Step("bound", detail=("value", source)))
        if isinstance(value, enum.Enum):
            if value.name not in type(value).__members__:
                raise Untraceable(f"returns {value!r}, which has no name")
            return self.recording.add(Step("python", "{}[{}]", (self.encode(type(value)), value.name)))
        if isinstance(value, type):
            return self.watcher.arguments.class_step(value)
        if id(value) not in self._built:
            self._built[id(value)] = value, self.recording.add(Step("python", *self._construction(value)))
        return self._built[id(value)][1]

    def writes(self, watched: Watched) -> list[Step]:
        source, found = watched.source, []
        for table, copy in watched.before:
            keys, is_items = changes(table, copy), table is watched.value
            if not isinstance(source, Step):
                if keys:
                    raise Untraceable(f"changes {path_text((*source, keys[0]))}", self.watcher.stores.get(keys[0]))
            elif isinstance(table, list):
                found += [Step("write", "{}[:] = {}", (source, self._parts(table)))] if keys else []
            elif list(table)[: len(copy)] != list(copy):
                raise Untraceable(f"deletes or moves a part of a {type(watched.value).__name__}")
            # Replay a write even if it left the attribute unchanged: the old value may differ on the next call.
            elif entries := {
                key: table[key] for key in table if key in keys or (not is_items and key in watched.written)
            }:
                statement = "{}.update({})" if is_items else "vars({}).update({})"
                found.append(Step("write", statement, (source, self._parts(entries))))
        return found

    def _construction(self, value: Any) -> tuple[str, tuple[Any, ...]]:
        cls = type(value)
        if cls in CONTAINERS:
            return "{}", (self._parts(value),)
        if isinstance(value, tuple) and not any(own_tables(value)):
            expression = "{}(*{})" if hasattr(cls, "_make") else "{}({})"
            return expression, (self.watcher.arguments.class_step(cls), self._parts(value))
        natives = {base for base in cls.__mro__ if base.__module__ in NATIVE_MODULES} - {object, dict, OrderedDict}
        slots = any(vars(base).get("__slots__") for base in cls.__mro__)
        if not own_tables(value) or natives or slots or callable(value):
            raise Untraceable(f"makes a {cls.__name__}, which cannot be made again")
        items = [self._parts(value)] if isinstance(value, dict) else []
        parts = (self.watcher.arguments.class_step(cls), self._parts(own_tables(value)[0]), *items)
        return f"rebuild({', '.join(['{}'] * len(parts))})", parts

    def _parts(self, container: Any) -> Any:
        if isinstance(container, dict):
            return dict(zip(plain_keys(container), map(self.encode, container.values()), strict=True))
        return (list if isinstance(container, list) else tuple)(map(self.encode, container))
