"""The declarations in a kernel file's `KEXP` dict, which is read without running the file."""

import ast
import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kexp.errors import KexpError
from kexp.ops import DTYPES

NAME = "KEXP"
MAX_GRID = 10_000
LITERALS = (ast.Constant, ast.Dict, ast.List, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Load)

# Each limit, with the test that a call fails. `lead` is its first tensor, and `each` is any of them.
LIMITS = {
    "axes": "{lead}.dim() != {limit}",
    "max_width": "{lead}.size(-1) > {limit}",
    "width_multiple": "{lead}.size(-1) % {limit}",
    "min_elements": "{lead}.numel() < {limit}",
    "max_elements": "{each}.numel() > {limit}",
    "aligned": "{each}.data_ptr() % {limit}",
}
FLAGS = ("contiguous", "fixed_shape")


@dataclass(frozen=True)
class Declared:
    contiguous: bool = False
    fixed_shape: bool = False
    limits: dict[str, int] = field(default_factory=dict)
    dtypes: tuple[str, ...] = tuple(DTYPES)
    in_place: tuple[str, ...] = ()
    grid: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def points(self) -> list[dict[str, Any]]:
        return [dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values())]


def read(path: Path, tree: ast.Module, parameters: list[str], defaults: dict[str, Any]) -> Declared:
    for node in reversed(tree.body):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(isinstance(target, ast.Name) and target.id == NAME for target in targets):
                try:
                    return _checked(defaults | _literal(node.value), parameters)
                except ValueError as error:
                    raise KexpError(f"{path}, line {node.lineno}: {error}.") from None
    return Declared(**defaults)


def _literal(node: ast.expr) -> dict[str, Any]:
    """Like `ast.literal_eval`, but with arithmetic such as 2**31."""
    if not (isinstance(node, ast.Dict) and all(isinstance(part, LITERALS) for part in ast.walk(node))):
        raise ValueError(f"{NAME} is read without running the file, so write it as a dict of plain literals")
    try:
        return eval(compile(ast.Expression(node), NAME, "eval"), {"__builtins__": {}})
    except (TypeError, ArithmeticError) as error:
        raise ValueError(f"{NAME} cannot be worked out: {error}") from None


def _checked(values: dict[str, Any], parameters: list[str]) -> Declared:
    keys = (*FLAGS, *LIMITS, "dtypes", "in_place", "grid")
    for key, value in values.items():
        if key not in keys:
            raise ValueError(f"{NAME} has the key {key!r}; the keys are {', '.join(keys)}")
        if key in FLAGS and not isinstance(value, bool):
            raise ValueError(f"{key} is {value!r}; give True or False")
        if key in LIMITS and not (type(value) is int and value > 0):
            raise ValueError(f"{key} is {value!r}; give a whole number above 0")
    return Declared(
        **{key: values[key] for key in FLAGS if key in values},
        limits={key: values[key] for key in LIMITS if key in values},
        dtypes=_names("dtypes", values.get("dtypes", list(DTYPES)), list(DTYPES)),
        in_place=_names("in_place", values.get("in_place", []), parameters),
        grid=_grid(values.get("grid", {})),
    )


def _names(key: str, value: Any, known: list[str]) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, list | tuple) else (value,)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{key} names {unknown[0]!r}; choose from {', '.join(known)}")
    return names


def _grid(grid: Any) -> dict[str, list[Any]]:
    if not isinstance(grid, dict) or not all(
        str(name).isidentifier() and isinstance(values, list | tuple) and values for name, values in grid.items()
    ):
        raise ValueError('grid must give each keyword its list of values, as in {"block": [128, 256]}')
    if (size := math.prod(map(len, grid.values()))) > MAX_GRID:
        raise ValueError(f"grid has {size} points, and the limit is {MAX_GRID}")
    return {name: list(values) for name, values in grid.items()}
