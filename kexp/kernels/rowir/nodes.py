"""The row program, and the plan of calls around it. Renderers read these records and nothing else of the tracer."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from kexp.records import Shape

# How a value varies over the rows and columns. Values of different kinds broadcast against each other.
Kind = Literal["scalar", "row", "column", "element"]

# All arithmetic is float32. The other operations are:
#   load      the operand named by `value`
#   number    the run-time scalar named by `value`
#   constant  the float that `value` spells; as text, NaN equals itself and -0.0 differs from 0.0
#   width     the number of columns
#   index     the column, counted from 0
#   cast      rounds to the dtype named by `value`, and stays float32
#   where     (condition, if true, if false)
#   add, sub, mul, div, neg, abs, sqrt, exp, exp2, expm1, log, log1p, tanh, erf, normal_cdf, maximum, minimum
REDUCTIONS = ("sum", "max", "min")  # over the columns; these, `maximum` and `minimum` propagate NaN
CONDITIONS = ("lt", "le", "eq", "ne", "and", "or", "not")  # true or false, and used only by `where` and each other

MAX_INDEXED_WIDTH = 1 << 24  # float32 counts exactly up to here


class NotARowProgram(Exception):
    """The function is not a row program. The message names the step that cannot be traced."""


@dataclass(frozen=True)
class Node:
    op: str
    kind: Kind
    args: tuple[int, ...] = ()  # positions of earlier nodes
    value: str = ""


@dataclass(frozen=True)
class Operand:
    """A contiguous tensor that a program reads."""

    name: str
    kind: Kind
    dtype: str  # as torch names it: a float, an integer or bool
    periodic: bool = False  # row r reads the operand's row (r // repeat) % period, as a channel's weight does


@dataclass(frozen=True)
class Output:
    """A contiguous tensor that a program writes."""

    name: str
    kind: Kind  # "element" or "row", to which the node is broadcast; or "column", for its sum over the rows
    dtype: str
    node: int


@dataclass(frozen=True)
class Program:
    """Elementwise steps and reductions over the columns, for any number of rows of any width.

    Rows are contiguous unless `strided`, where the reduced axis is not the last: tensors are then [outer, width,
    inner], a row is a pair (outer, inner), values per row are [outer, inner], and none is periodic.
    """

    operands: tuple[Operand, ...]
    numbers: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    strided: bool = False

    @property
    def reduces(self) -> bool:
        return any(node.op in REDUCTIONS for node in self.nodes)

    @property
    def sizes(self) -> list[str]:
        """The names of the integers that a kernel takes."""
        periods = [f"{o.name}_{size}" for o in self.operands if o.periodic for size in ("repeat", "period")]
        return ["rows", "width", *(["inner"] if self.strided else []), *periods]


@dataclass(frozen=True)
class Stage:
    """One call of a program. Each string is a Python expression that is valid in the launcher."""

    program: Program
    tensors: tuple[str, ...]  # the operands, then the outputs
    sizes: tuple[str, ...]  # in the order of `program.sizes`; rows is outer * inner
    numbers: tuple[str, ...]


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: str  # an expression
    dtype: str


@dataclass(frozen=True)
class Plan:
    """A whole function. Most need one stage; a loss that ends in a mean over its rows needs two.

    Expressions may use the parameters, and `shape` and `size`: the shape and the element count of `lead`.
    """

    parameters: tuple[str, ...]
    lead: str
    declines: tuple[str, ...]  # conditions, besides the inputs' shapes and dtypes, under which the plan is invalid
    inputs: tuple[Tensor, ...]
    made: tuple[Tensor, ...]  # the results, and what one stage hands to another
    stages: tuple[Stage, ...]
    results: tuple[str, ...]
    returns_tuple: bool
    empty_with_lead: bool  # every result is empty when the lead has no rows

    def sizes(self, lead: Shape) -> list[Shape]:
        """Each stage's sizes (rows, width, ...) where `lead` has this shape."""
        return [tuple(evaluate(size, lead) for size in stage.sizes) for stage in self.stages]


def evaluate(expression: str, lead: Shape) -> Any:
    """What the launcher would compute. Expressions come from `dynamic_shapes` alone, and hold only integers."""
    return eval(expression, {"shape": lead, "size": math.prod(lead)})
