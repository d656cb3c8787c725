"""Compiles a bundle's flat forwards, and puts a check that one of them failed into words."""

import ast
import contextlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from kexp.runtime import shortcuts
from kexp.runtime.flat import Declined, fits, is_plain
from kexp.runtime.guards.describe import describe

MAX_TEXT = 100  # characters of an expression or a value in a message

_CHECK = re.compile(r"    if not (.*): return NotImplemented")
_ASSIGNMENT = re.compile(r"    ([nst]\d+(?:, [nst]\d+)*,?) = (.*)")
_VARIABLE = re.compile(r"(?<![\w.'\"])[nst]\d+\b")
_ARGUMENT = re.compile(r"arguments\['([^']*)'\]")


class Forwards:
    """Reads all the files now, since the folder may be deleted later, and compiles each on first use."""

    def __init__(self, folder: Path, kernels: Mapping[str, Any]) -> None:
        paths = folder.glob("forwards/*.py")
        self._lines = {f"forwards/{path.name}": path.read_text(encoding="utf-8").split("\n") for path in paths}
        self._folder, self._kernels, self._namespaces = folder, kernels, dict[str, dict[str, Any]]()

    def function(self, file: str, name: str = "forward") -> Callable[..., Any]:
        if file not in self._namespaces:
            text, names = "\n".join(map(_reporting, self._lines[file], range(len(self._lines[file])))), dict[str, Any]()
            exec(compile(text, self._folder / file, "exec"), names)
            if library := self._kernels.get(shortcuts.FILE):
                names |= shortcuts.in_c(library)
            self._namespaces[file] = names
        return self._namespaces[file][name]

    def explain(self, file: str, declined: Declined, arguments: Mapping[str, Any]) -> str:
        """Say how the arguments differ from those that were traced."""
        lines, names = self._lines[file], self._namespaces[file] | declined.values | {"arguments": arguments}
        spell = _speller(lines[: declined.line])
        check = ast.parse(_CHECK.sub(r"\1", lines[declined.line]), mode="eval").body

        def value(node: ast.expr) -> Any:
            return eval(ast.unparse(node), names)

        with contextlib.suppress(Exception):  # bound values are not at hand, and a description must not fail the call
            if isinstance(check, ast.BoolOp) and isinstance(check.op, ast.And):
                check = next((part for part in check.values if not value(part)), check)
            match check:
                case ast.Call(ast.Name("fits"), [tensor, *wanted]):
                    return f"`{spell(tensor)}` {_misfit(value(tensor), *map(value, wanted))}"
                case ast.Compare(left, [ast.Is() | ast.Eq()], [right]) | ast.Call(ast.Name("exactly"), [left, right]):
                    return f"`{spell(left)}` is {_shown(value(left))}, and was traced as {spell(right)}"
                case ast.Compare(left, _, _):
                    return f"`{spell(left)}` is {_shown(value(left))}, and was traced with `{spell(check)}`"
                case ast.Name() if not isinstance(value(check), torch.Tensor):
                    return f"`{spell(check)}` is {_shown(value(check))}, which was not traced"
        return f"`{spell(check)}` does not hold, as it did when traced"

    def rejects_dtype(self, file: str, declined: Declined, tensor: Any) -> bool:
        """Whether the check that failed wants another dtype of this tensor."""
        line = self._lines[file][declined.line]
        is_checked = "fits(" in line and [id(value) for value in declined.values.values()] == [id(tensor)]
        return is_checked and is_plain(tensor) and f", {tensor.dtype}," not in line


def _reporting(line: str, number: int) -> str:
    """Make a check leave its line and its variables in the scratch when it fails. One that passes costs the same."""
    if not (check := _CHECK.fullmatch(line)):
        return line
    values = "".join(f", {name}={name}" for name in dict.fromkeys(_VARIABLE.findall(check[1])))
    return f"    if not {check[1]}: return scratch.decline({number}{values})"


def _speller(lines: list[str]) -> Callable[[ast.expr], str]:
    """Return a function that writes an expression in terms of the arguments, given the lines before it."""
    texts: dict[str, str] = {}

    def expanded(text: str) -> str:
        text = _VARIABLE.sub(lambda variable: texts.get(variable[0], variable[0]), text)
        sources = ", ".join(dict.fromkeys(found[0] for found in _ARGUMENT.finditer(text)))
        return text if len(_ARGUMENT.sub(r"\1", text)) <= MAX_TEXT else f"<computed from {sources or 'the weights'}>"

    for assignment in filter(None, map(_ASSIGNMENT.fullmatch, lines)):
        targets, text = assignment[1], expanded(assignment[2].removesuffix(".__bool__()"))
        if "," in targets:
            texts |= {name: f"{text}[{axis}]" for axis, name in enumerate(_VARIABLE.findall(targets))}
        else:
            texts[targets] = f"({text})" if targets[0] == "n" else text
    return lambda node: _ARGUMENT.sub(r"\1", expanded(ast.unparse(node)))


def _misfit(value: Any, dtype: torch.dtype, rank: int, device: torch.device) -> str:
    if not is_plain(value):
        return f"is {_shown(value)}, and was traced as a plain tensor"
    for name, found, wanted in (("dtype", value.dtype, dtype), ("rank", value.dim(), rank)):
        if found != wanted:
            return f"has {name} {found}, and was traced with {wanted}"
    if fits(value.detach(), dtype, rank, device):
        return "requires a gradient, and gradients are on"
    return f"is on {value.device}, and was traced on {device}"


def _shown(value: Any) -> str:
    if type(value) is list and all(isinstance(item, str | type) for item in value):
        return f"[{', '.join(map(_shown, value))}]"[:MAX_TEXT]
    return value.__name__ if isinstance(value, type) else describe(value)[:MAX_TEXT]
