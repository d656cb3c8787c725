"""Splits a traced graph into row programs.

A stage iterates over one space of rows and columns. Reductions over exactly that space run inside it. Any other becomes
the float32 output of an earlier stage, and is read back as an operand.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kexp.kernels.rowir.graph import Space, Value, Window, broadcast_edges, walk
from kexp.kernels.rowir.nodes import REDUCTIONS, Kind, Node, NotARowProgram, Operand, Output, Program, Stage

KINDS: dict[tuple[bool, bool], Kind] = {
    (False, False): "scalar",
    (True, False): "row",
    (False, True): "column",
    (True, True): "element",
}


@dataclass(frozen=True)
class Wanted:
    """A tensor that some stage must write."""

    name: str
    value: Value
    dtype: str
    last_axis: int = 1
    sums_rows: bool = False  # the tensor is the value's sum over its rows of `last_axis` elements

    def in_the_rows_stage(self) -> "Wanted":
        """Let the stage that passes over the rows take a sum over them, such as a weight's gradient, as it goes."""
        if self.value.op != "sum" or self.value.detail.outer > 1 or self.value.detail.inner == 1:
            return self
        return Wanted(self.name, self.value.args[0], self.dtype, self.value.detail.inner, sums_rows=True)


class Role(NamedTuple):
    """How a stage's row and column indices map to a value's elements."""

    rows: Window | None
    columns: bool


class Misfit(Exception):
    """A broadcast cuts across the rows and columns of the space that was tried."""


class StagePlanner:
    """`describe` gives the launcher's expression for a size, and `numbers` names the arguments among the constants."""

    def __init__(self, describe: Callable[[int], str], numbers: dict[tuple[type, Any], str]) -> None:
        self.describe = describe
        self.numbers = numbers
        self.stages: list[Stage] = []
        self.partials: dict[str, Value] = {}
        self.written: dict[Value, str] = {}  # the partials whose stages are already in the list

    def add(self, wanted: list[Wanted], spaces: Sequence[Space] = ()) -> None:
        """Appends stages that write these tensors: one for all of them, if any space fits."""
        for space in spaces or _spaces(wanted):
            try:
                missing = _Lowering(self, space, wanted).missing
            except Misfit:
                continue
            self._add_partials(missing)
            self.stages.append(_Lowering(self, space, wanted).stage())
            return
        if len(wanted) == 1:
            raise NotARowProgram("it broadcasts along axes that cannot be seen as rows and columns")
        for one in wanted:
            self.add([one], spaces)

    def _add_partials(self, missing: list[Value]) -> None:
        for space in dict.fromkeys(value.detail for value in missing):
            group = [value for value in missing if value.detail == space and value not in self.written]
            names = {f"partial{len(self.partials) + place}": value for place, value in enumerate(group)}
            if names:
                self.partials.update(names)
                self.add([Wanted(name, value, "float32") for name, value in names.items()], [space])
                self.written.update({value: name for name, value in names.items()})


def _spaces(wanted: list[Wanted]) -> Iterator[Space]:
    """Yield the spaces to try: those of the reductions, nearest first, then those that the broadcasts suggest."""
    values = sorted((one.value for one in wanted), key=lambda value: -value.size)
    size = values[0].size
    last_axis, edges = wanted[0].last_axis, broadcast_edges(values)
    # Where no broadcast changes between rows, they are one row: a channel's weight is then found once for an image.
    merged = [edge for edge in edges[:1] if edge % last_axis == 0]
    widths = [*merged, last_axis, *edges, size]
    spaces = [value.detail for value in walk(values) if value.op in REDUCTIONS]
    spaces += [Space(size // width, width) for width in widths if size % width == 0 and (width > 1 or size == 1)]
    for space in dict.fromkeys(spaces):
        if all(value.size in (space.size, space.rows) for value in values):
            yield space


class _Lowering:
    def __init__(self, schedule: StagePlanner, space: Space, wanted: list[Wanted]) -> None:
        self.schedule, self.space = schedule, space
        self.all_rows = Window(1, space.rows) if space.rows > 1 else None
        self.nodes: dict[Node, int] = {}
        self.kinds: list[Kind] = []
        self.lower = functools.cache(self._lower)  # a value may have many users
        self.operands: dict[tuple[str, Role], Operand] = {}
        self.numbers: dict[str, str] = {}  # name to expression
        self.missing: list[Value] = []
        self.outputs = []
        for one in wanted:
            full = one.value.size == space.size
            if one.sums_rows and not (full and space[1:] == (one.last_axis, 1)):
                raise Misfit
            node = self.lower(one.value, Role(self.all_rows, full and space.width > 1))
            self.outputs.append(
                Output(one.name, "column" if one.sums_rows else "element" if full else "row", one.dtype, node)
            )

    def stage(self) -> Stage:
        program = Program(
            tuple(self.operands.values()),
            tuple(self.numbers),
            tuple(self.nodes),
            tuple(self.outputs),
            self.space.inner > 1,
        )
        periods = [size for (_, role), operand in self.operands.items() if operand.periodic for size in role.rows or ()]
        sizes = [self.space.rows, self.space.width, *([self.space.inner] if program.strided else []), *periods]
        tensors = (*(tensor for tensor, _ in self.operands), *(output.name for output in self.outputs))
        return Stage(program, tensors, tuple(map(self.schedule.describe, sizes)), tuple(self.numbers.values()))

    def _lower(self, value: Value, role: Role) -> int:
        if value.op == "broadcast":
            return self.lower(value.args[0], self._through(role, value.detail))
        if value.op in ("detach", "slope"):  # they change only a gradient
            return self.lower(value.args[0], role)
        if value.op == "unsupported":
            raise NotARowProgram(value.detail)
        if value.op == "permuted":
            raise NotARowProgram("aten.permute, or a transpose, moves axes that no later step puts back")
        if value.op == "input":
            tensor, dtype = value.detail
            return self._load(tensor, dtype, role)
        if value.op in ("constant", "count"):
            return self._scalar(value)
        if value.op == "index":
            if role != Role(None, True):
                raise Misfit
            return self._node(Node("index", "column"))
        if value.op not in REDUCTIONS:
            args = tuple(self.lower(arg, role) for arg in value.args)
            rows, columns = (any(self.kinds[arg] in (kind, "element") for arg in args) for kind in ("row", "column"))
            return self._node(Node(value.op, KINDS[rows, columns], args, value.detail or ""))
        if value.detail == self.space and role == Role(self.all_rows, False):
            return self._node(Node(value.op, "row", (self.lower(value.args[0], Role(self.all_rows, True)),)))
        if value not in self.schedule.written and value not in self.missing:
            self.missing.append(value)
        return self._load(self.schedule.written.get(value, ""), "float32", role)

    def _node(self, node: Node) -> int:
        if node not in self.nodes:
            self.nodes[node] = len(self.nodes)
            self.kinds.append(node.kind)
        return self.nodes[node]

    def _scalar(self, value: Value) -> int:
        if value.op == "count" and value.detail == self.space.width:
            return self._node(Node("width", "scalar"))
        if value.op == "count":
            expression = self.schedule.describe(value.detail)
            name = next((n for n, e in self.numbers.items() if e == expression), f"count{len(self.numbers)}")
        elif (type(value.detail), value.detail) in self.schedule.numbers:
            name = expression = self.schedule.numbers[type(value.detail), value.detail]
        else:
            return self._node(Node("constant", "scalar", value=repr(float(value.detail))))
        self.numbers[name] = expression
        return self._node(Node("number", "scalar", value=name))

    def _load(self, tensor: str, dtype: str, role: Role) -> int:
        if (tensor, role) not in self.operands:
            again = any(seen == tensor for seen, _ in self.operands)
            name = f"{tensor}_view{len(self.operands)}" if again else tensor
            kind = KINDS[role.rows is not None, role.columns]
            self.operands[tensor, role] = Operand(name, kind, dtype, periodic=role.rows not in (None, self.all_rows))
        operand = self.operands[tensor, role]
        return self._node(Node("load", operand.kind, value=operand.name))

    def _through(self, role: Role, windows: tuple[Window, ...]) -> Role:
        """The role of a broadcast's source, given that of its result."""
        outer, width, inner = self.space
        if not windows:
            return Role(None, False)
        if inner > 1:
            per_row = (*([Window(width * inner, outer)] if outer > 1 else []), Window(1, inner))
            roles = {per_row: Role(self.all_rows, False), (Window(inner, width),): Role(None, True)}
            if role != Role(self.all_rows, True) or windows not in roles:
                raise Misfit
            return roles[windows]
        step = width if role.columns else 1  # elements of the result from one row to the next
        columns = role.columns and windows[-1].repeat == 1 and windows[-1].period % step == 0
        if columns:
            rest = windows[-1].period // step
            windows = (*windows[:-1], *([Window(step, rest)] if rest > 1 else []))
        if not windows:
            return Role(None, columns)
        if len(windows) > 1 or windows[0].repeat % step or role.rows is None:
            raise Misfit
        return Role(Window(role.rows.repeat * windows[0].repeat // step, windows[0].period), columns)
