"""The declarations in a kernel file's `KEXP` dict, which is read without running the file."""

import ast
import itertools
import math
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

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

# Each description is the advice for a value that is refused.
Flag = Annotated[bool, Field(strict=True, description="give True or False")]
Limit = Annotated[int, Field(strict=True, gt=0, description="give a whole number above 0")]
Names = Annotated[tuple[Any, ...], BeforeValidator(lambda names: names if isinstance(names, list | tuple) else [names])]
Grid = Annotated[
    dict[Annotated[str, Field(pattern=r"^[^\W\d]\w*$")], Annotated[list[Any], Field(min_length=1)]],
    Field(description='give each keyword its list of values, as in {"block": [128, 256]}'),
]


class Declared(BaseModel, extra="forbid", frozen=True, defer_build=True):
    contiguous: Flag = False
    fixed_shape: Flag = False
    same_dtype: Flag = False
    axes: Limit = 0  # no limit, here and below
    max_width: Limit = 0
    width_multiple: Limit = 0
    min_elements: Limit = 0
    max_elements: Limit = 0
    aligned: Limit = 0
    dtypes: Names = tuple(DTYPES)
    in_place: Names = ()
    grid: Grid = {}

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
    try:
        declared = Declared.model_validate(values)
    except ValidationError as error:
        key, fields = str(error.errors()[0]["loc"][0]), Declared.model_fields
        if key not in fields:
            raise ValueError(f"{NAME} has the key {key!r}; the keys are {', '.join(fields)}") from None
        raise ValueError(f"{key} is {values[key]!r}; {fields[key].description}") from None
    for key, known in (("dtypes", list(DTYPES)), ("in_place", parameters)):
        if unknown := [name for name in getattr(declared, key) if name not in known]:
            raise ValueError(f"{key} names {unknown[0]!r}; choose from {', '.join(known)}")
    if (size := math.prod(map(len, declared.grid.values()))) > MAX_GRID:
        raise ValueError(f"grid has {size} points, and the limit is {MAX_GRID}")
    return declared
