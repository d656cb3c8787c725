"""Reads regions.json, which lists the flat forwards and guards for each module of a model."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kexp.runtime import format1
from kexp.runtime.dispatch import AppliedModel, Dispatcher, FlatForward
from kexp.runtime.fallbacks import OTHER_PART, Fallback
from kexp.runtime.guards.code import INTERPRETER, NO_SOURCE, is_library
from kexp.runtime.guards.describe import REPLACED_FORWARD, runs_own_forward
from kexp.runtime.guards.snapshot import Guard
from kexp.runtime.guards.subclass import for_class_of
from kexp.runtime.imports import PREFIX
from kexp.runtime.structure import Match, Pair, Structure

REGIONS = "regions.json"
PACKAGE, HOME = "~", "~.~"  # stand for the package and the Python module of the traced model's class


def relative(home: str, module: str) -> str:
    """Name `module` relative to the model's module, `home`; both may have other names when the bundle is applied."""
    if module == home:
        return ""
    package = (module if module.startswith(PREFIX) else "").partition(".")[0] or home.rpartition(".")[0]
    return module.removeprefix(package) if package and module.startswith(f"{package}.") else module


def absolute(renames: Mapping[str, str], module: str) -> str:
    """Undo `relative`, by the longest prefix that `renames` has."""
    parts = _rooted(module).split(".")
    for end in range(len(parts), 0, -1):
        if (start := ".".join(parts[:end])) in renames:
            return ".".join([renames[start], *parts[end:]]).lstrip(".")
    return module


def _rooted(module: str) -> str:
    return HOME if not module else PACKAGE + module if module[0] == "." else module


def _renames(traced: Structure, match: Match) -> dict[str, str]:
    """Learn what the traced model's Python modules and packages are called here, from the classes that both have."""
    renames: dict[str, str] = {}
    for pair in match.pairs:
        here = {cls.__name__: cls.__module__ for cls in reversed(type(pair.module).__mro__)}
        for module, name in traced.classes.get(traced.class_name(pair.traced), ()):
            if name in here and not is_library(here[name]):
                renames.setdefault(_rooted(module), here[name])
    outer = match.pairs[0]
    named = [cls for cls in type(outer.module).__mro__ if cls.__name__ == traced.class_name(outer.traced)]
    renames.setdefault(HOME, [*named, type(outer.module)][0].__module__)
    for old, new in list(renames.items()):
        while old.startswith(f"{PACKAGE}."):
            (old, _, old_name), (new, _, new_name) = old.rpartition("."), new.rpartition(".")
            renames.setdefault(old, new)
            if old_name != new_name:
                break
    return renames


def with_modules(attr_path: Any, rename: Callable[[str], str]) -> Any:
    """Apply `rename` to the module name in each of the path's class lookups, and turn JSON's lists into tuples."""
    if not isinstance(attr_path, tuple | list):
        return attr_path
    if len(attr_path) == 3 and attr_path[0] == "class" and all(isinstance(part, str) for part in attr_path):
        return "class", rename(attr_path[1]), attr_path[2]
    return tuple([part if type(part) is str else with_modules(part, rename) for part in attr_path])


def bound_with_modules(bound: Sequence[Any], rename: Callable[[str], str]) -> list[tuple[str, Any]]:
    """Apply `rename` to the module names in a flat forward's bound values."""
    renamed = []
    for kind, spec in bound:
        if kind == "class":
            spec = rename(spec[0]), spec[1]
        elif kind == "value":
            spec = with_modules(spec, rename)
        renamed.append((kind, spec))
    return renamed


@functools.lru_cache(maxsize=8)  # `tune` applies each of a few variants many times
def contents(text: bytes) -> tuple[Structure, list[str]]:
    """Return the structure of the model that was traced, and the kernels' files."""
    stored = json.loads(text)
    return Structure(stored["structure"], stored.get("classes", {})), stored["kernels"]


@functools.lru_cache(maxsize=8)
def _parse(text: bytes, renames: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    stored, rename = json.loads(text), functools.partial(absolute, dict(renames))
    for variant in stored["variants"]:
        variant["bound"] = bound_with_modules(variant["bound"], rename)
    if "format" in stored:
        stored["guards"] = _guards(stored, rename)
    return stored


def add_regions(text: bytes, match: Match, shared: AppliedModel) -> None:
    """Give each matched module the region that was traced in its place, if there is one."""
    traced = contents(text)[0]
    stored = _parse(text, tuple(_renames(traced, match).items()))
    guards_of = (lambda path, _: stored["guards"][path]) if "format" in stored else format1.upgrade(stored)
    taken = {region.module for region in shared.regions}
    for pair in match.pairs:
        if (region := stored["regions"].get(pair.traced)) is None or pair.module in taken:
            continue
        taken.add(pair.module)
        guards = _fitted(guards_of(pair.traced, pair.module), pair, match, traced)
        if isinstance(guards, str):
            shared.left_out[pair.path] = Fallback(guards)
            continue
        forwards: dict[frozenset[str], list[FlatForward]] = {}
        for forward in (FlatForward(**stored["variants"][number]) for number in region["variants"]):
            forwards.setdefault(frozenset(forward.arguments), []).append(forward)
        shared.regions.append(Dispatcher(pair.module, pair.path, region["parameters"], forwards, guards, shared))


def _fitted(guards: Sequence[Guard], pair: Pair, match: Match, traced: Structure) -> Sequence[Guard] | str:
    """Return a region's guards for this module, or why it could never run there."""
    here, there = type(pair.module).__name__, traced.class_name(pair.traced)
    if not runs_own_forward(pair.module):
        return REPLACED_FORWARD
    if pair is match.pairs[0] and match.differences:
        return f"{OTHER_PART} ({match.differences[0]})"
    # An older bundle does not record whether the traced code looked at its own class.
    if fitted := traced.classes and for_class_of(pair.module, guards):
        return fitted
    return guards if here == there else f"it is a {here}, which may behave differently from the {there} that was traced"


def _guards(stored: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, list[Guard]]:
    """Return each region's guards. A stored guard with a third item continues the path of the guard at that index."""
    table: list[Guard] = []
    for keys, text, *parent in stored["guards"]:
        start = table[parent[0]].path if parent else ()
        expected = "compiled by another Python" if text == repr(NO_SOURCE) else text
        table.append(Guard(start + with_modules(keys, rename), expected))
    unused = (("source",) if stored["interpreter"] == INTERPRETER else ("bytecode",),)
    return {
        path: [guard for guard in map(table.__getitem__, region["guards"]) if guard.path[-1:] != unused]
        for path, region in stored["regions"].items()
    }
