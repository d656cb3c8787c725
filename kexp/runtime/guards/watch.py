"""Quickly detects a change in any of many dict entries, containers and attributes. Values are compared by identity."""

import ctypes
import itertools
import operator
import sys
from abc import ABCMeta
from collections import OrderedDict
from dataclasses import dataclass, field
from types import CellType, FunctionType
from typing import Any

from torch._C._dynamo.guards import dict_version  # in C++: this does not import Dynamo

from kexp.runtime.guards.code import IMMUTABLE_TYPE
from kexp.runtime.guards.paths import ABSENT, STEPS
from kexp.runtime.guards.spans import WORD, Comparison, Spans, field_of, never, words

# These keep an attribute as a pointer in the object itself.
IN_PLACE = {FunctionType: ("__code__", "__defaults__", "__kwdefaults__"), CellType: ("cell_contents",)}
IN_PLACE |= {type: ("__mro__",), ABCMeta: ("__mro__",)}

_probe = dict.fromkeys(range(37))
_TYPE_AT, _LENGTH_AT = field_of(_probe, id(dict)), field_of(_probe, len(_probe))
_VERSION_AT = field_of(_probe, dict_version(_probe)) if sys.version_info < (3, 12) else None  # later, torch counts


def _counts_stores() -> bool:
    """Whether setting an attribute changes the version of the instance's `__dict__`. In Python 3.13.0 it does not."""
    instance = type("Probe", (), {})()
    instance.value = 0
    version = dict_version(vars(instance))
    instance.value = 1
    return dict_version(vars(instance)) != version


_VERSIONED_TYPE = dict if _counts_stores() else None


@dataclass
class _Table:
    """A watched dict, list or set, and a record of its contents."""

    table: Any
    entries: dict[Any, Any] = field(default_factory=dict)  # ABSENT for a key that it did not have
    contents: list[Any] | None = None  # set if the whole container is watched

    def read(self) -> list[Any]:
        return [*self.table, *(self.table.values() if hasattr(self.table, "values") else ())]

    def changed(self) -> bool:
        table = self.table
        if any((table[key] if key in table else ABSENT) is not value for key, value in self.entries.items()):  # noqa: SIM401
            return True
        return self.contents is not None and not _same(self.read(), self.contents)


class Watch:
    """A plain dict is inspected only when its version has changed, so most cost one read whatever their size."""

    def __init__(self, library: ctypes.CDLL | None) -> None:
        self._library = library
        self._tables: dict[int, _Table] = {}
        self._attributes: dict[tuple[int, str], Any] = {}
        self._instances: dict[int, Any] = {}

    def entry(self, table: Any, *keys: Any) -> None:
        entries = self._table(table).entries
        for key in keys:
            entries[key] = table[key] if key in table else ABSENT  # noqa: SIM401

    def class_entry(self, cls: type, *names: str) -> None:
        for base in cls.__mro__:
            if not base.__flags__ & IMMUTABLE_TYPE:
                self.entry(STEPS["proxied"](vars(base)), *names)

    def container(self, container: Any) -> None:
        table = self._table(container)
        table.contents = table.read()

    def attribute(self, owner: Any, name: str) -> None:
        self._attributes[id(owner), name] = owner

    def class_of(self, instance: Any) -> None:
        self._instances[id(instance)] = instance

    def start(self) -> None:
        """Record the initial state. Call it after everything to watch has been added."""
        self._versioned = [one for one in self._tables.values() if type(one.table) is _VERSIONED_TYPE]
        self._others = [one for one in self._tables.values() if type(one.table) is not _VERSIONED_TYPE]
        self._dicts = [one.table for one in self._versioned]
        self._versions, self._empty = list(map(dict_version, self._dicts)), self._empty_dicts()
        self._names = [name for _, name in self._attributes]
        self._values = self._read_attributes()
        self._words = None if self._library is None or _TYPE_AT is None else _Words(self, self._library)
        self._same_words = self._words.holding(self._versions) if self._words else never

    def changed(self) -> bool:
        try:
            if self._words and self._same_words():
                if self._words.rest_changed() or (_VERSION_AT is None and self._dicts_changed()):
                    return True
            elif self._dicts_changed() or not _same(self._read_attributes(), self._values):
                return True
            elif self._words:
                self._same_words = self._words.holding(self._versions)
            return any(map(_Table.changed, self._others))
        except (LookupError, AttributeError, ValueError, RuntimeError):  # deleted, or resized by another thread
            return True

    def _dicts_changed(self) -> bool:
        are_empty, versions = self._empty.holds(), list(map(dict_version, self._dicts))
        if are_empty and versions == self._versions:
            return False
        written = list(itertools.compress(self._versioned, map(operator.ne, versions, self._versions)))
        empty = self._empty if are_empty and all(one.table for one in written) else self._empty_dicts()
        if any(map(_Table.changed, written if are_empty else self._versioned)):
            return True
        self._versions, self._empty = versions, empty
        return False

    def _empty_dicts(self) -> "Emptiness":
        """From Python 3.12 on, `update` of an empty dict leaves its version as it was. So its length is watched too."""
        return Emptiness([table for table in self._dicts if not table], self._library)

    def _table(self, table: Any) -> _Table:
        if id(table) not in self._tables:
            self._tables[id(table)] = _Table(table)
        return self._tables[id(table)]

    def _read_attributes(self) -> list[Any]:
        return [*map(getattr, self._attributes.values(), self._names), *map(type, self._instances.values())]


class _Words:
    """The words of memory that hold what a watch has recorded. Attributes that have none are read in Python."""

    def __init__(self, watch: Watch, library: ctypes.CDLL) -> None:
        assert _TYPE_AT is not None
        count = len(watch._names)
        found = {id(x) + _TYPE_AT: cls for x, cls in zip(watch._instances.values(), watch._values[count:], strict=True)}
        self._rest = []
        for owner, name, value in zip(watch._attributes.values(), watch._names, watch._values[:count], strict=True):
            is_pointer = name in IN_PLACE.get(cls := type(owner), ()) and value is not None  # which may stand for NULL
            if is_pointer and (at := field_of(owner, id(value))) is not None:
                found |= {id(owner) + _TYPE_AT: cls, id(owner) + at: value}
            else:
                self._rest.append((owner, name, value))
        versions = [] if _VERSION_AT is None else [id(table) + _VERSION_AT for table in watch._dicts]
        self._spans = Spans(library, ((address, WORD) for address in (*found, *versions)))
        self._pointers = words(map(id, found.values()))

    def holding(self, versions: list[int]) -> Comparison:
        return self._spans.holding(self._pointers + words([] if _VERSION_AT is None else versions))

    def rest_changed(self) -> bool:
        for owner, name, value in self._rest:  # noqa: SIM110  (a plain loop, as in `Bypass`)
            if getattr(owner, name) is not value:
                return True
        return False


class Emptiness:
    """Tests whether many dicts, such as a model's tables of hooks, are all empty."""

    def __init__(self, tables: list[Any], library: ctypes.CDLL | None) -> None:
        self._tables = tables
        self._are_zero: Comparison = never
        if library is not None and _LENGTH_AT is not None and {*map(type, tables)} <= {dict, OrderedDict}:
            lengths = Spans(library, ((id(table) + _LENGTH_AT, WORD) for table in tables))
            self._are_zero = lengths.holding(bytes(WORD * len(tables)))

    def holds(self) -> bool:
        return self._are_zero() or not any(self._tables)


def _same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
