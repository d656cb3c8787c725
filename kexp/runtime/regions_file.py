"""Reads regions.json, which lists the flat forwards and guards for each module of a model."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from kexp.runtime import format1
from kexp.runtime.guards.code import INTERPRETER, NO_SOURCE
from kexp.runtime.guards.paths import AttrPath, frozen
from kexp.runtime.guards.snapshot import Guards

REGIONS = "regions.json"


def relative(home: str, module: str) -> str:
    """Name `module` relative to the model's module, `home`; both may have other names when the bundle is applied."""
    package, _, name = module.rpartition(".")
    return "" if module == home else f".{name}" if package and package == home.rpartition(".")[0] else module


def absolute(home: str, module: str) -> str:
    return home if not module else (home.rpartition(".")[0] + module).lstrip(".") if module[0] == "." else module


def with_modules(attr_path: Any, rename: Callable[[str], str]) -> Any:
    """Apply `rename` to the module name in each of the path's class lookups."""
    if not isinstance(attr_path, tuple):
        return attr_path
    if len(attr_path) == 3 and attr_path[0] == "class" and all(isinstance(part, str) for part in attr_path):
        return "class", rename(attr_path[1]), attr_path[2]
    return tuple(with_modules(part, rename) for part in attr_path)


def bound_with_modules(bound: Sequence[Any], rename: Callable[[str], str]) -> list[tuple[str, Any]]:
    """Apply `rename` to the module names in a flat forward's bound values."""
    renamed = []
    for kind, spec in bound:
        if kind == "class":
            spec = rename(spec[0]), spec[1]
        elif kind == "value":
            spec = with_modules(frozen(spec), rename)
        renamed.append((kind, spec))
    return renamed


class StoredRegions:
    def __init__(self, folder: Path, model: nn.Module) -> None:
        stored = json.loads((folder / REGIONS).read_text(encoding="utf-8"))
        self.structure: dict[str, str] = stored["structure"]
        self.kernels: list[str] = stored["kernels"]
        self.regions: dict[str, Any] = stored["regions"]
        self.variants: list[dict[str, Any]] = stored["variants"]
        self._format1 = None if "format" in stored else format1.Reader(stored)

        def rename(module: str) -> str:
            return absolute(type(model).__module__, module)

        for variant in self.variants:
            variant["bound"] = bound_with_modules(variant["bound"], rename)
        if self._format1:
            format1.mend(stored)
        self._guards = [(with_modules(frozen(attr_path), rename), text) for attr_path, text in stored.get("guards", ())]
        self._unused = ("source",) if stored.get("interpreter") == INTERPRETER else ("bytecode",)

    def guards(self, module: nn.Module, path: str) -> Guards:
        if self._format1:
            return self._format1.guards(module, path)
        expected: dict[AttrPath, str] = {}
        for attr_path, text in map(self._guards.__getitem__, self.regions[path]["guards"]):
            if attr_path[-1:] != (self._unused,):
                expected[attr_path] = "compiled by another Python" if text == repr(NO_SOURCE) else text
        return Guards(expected)
