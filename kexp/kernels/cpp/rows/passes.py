"""A row program as C++ statements, grouped into passes over the row. The templates put loops around them."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from kexp.kernels.rowir.nodes import CONDITIONS, REDUCTIONS, Node, Operand, Output, Program
from kexp.kernels.rowir.rendering import BINARY, needed

C_TYPES = {
    "float32": "float",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "int64": "int64_t",
    "int32": "int32_t",
    "uint8": "uint8_t",
    "bool": "uint8_t",
}
# Any other step is the function of its name in maths.h.
OPERATORS = BINARY | {"neg": "-{}", "not": "~{}", "where": "{} ? {} : {}"}
CHEAP = ("load", "index", "add", "sub", "mul", "neg", "abs", "maximum", "minimum", "where", *CONDITIONS)
KEEP_COST = 3  # cheap steps from which storing a value for a later pass can beat computing it again
INLINE_LENGTH = 60  # characters up to which a value that is used once gets no line of its own


def expression(node: Node, args: list[str]) -> str:
    """One elementwise step on vectors, given its arguments as C++ that needs no further brackets."""
    if node.op in OPERATORS:
        return OPERATORS[node.op].format(*args)
    if node.op == "constant":
        return f"splat({_literal(float(node.value))})"
    if node.op == "number":
        return f"splat({node.value}_value)"
    if node.op == "width":
        return "splat(width)"
    if node.op == "cast":
        return f"round_to<{C_TYPES[node.value]}>({args[0]})"
    return f"kexp::{node.op}({', '.join(args)})"


def _literal(number: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(number)
    return "NOT_A_NUMBER" if math.isnan(single) else f"{single!s}f".replace("inff", "INF")


class Statements:
    """Statements in one C++ scope. `load` reads an operand, and `known` names the values already computed."""

    def __init__(
        self, program: Program, load: Callable[[Operand], str], index: str = "", known: dict[int, str] | None = None
    ) -> None:
        self.program, self.load, self.index, self.known = program, load, index, dict(known or {})
        self.lines: list[str] = []

    def compute(self, roots: Collection[int]) -> list[str]:
        """Adds the lines for these nodes, and returns the name of each."""
        nodes, operands = self.program.nodes, {operand.name: operand for operand in self.program.operands}
        places = needed(self.program, roots, self.known)
        uses = Counter(arg for place in places for arg in nodes[place].args)
        compared = {node.args[0] for node in nodes if node.op in ("max", "min")}
        texts, bare = dict(self.known), dict(self.known)  # with and without brackets
        for place in places:
            node = nodes[place]
            if node.op == "load":
                text = self.load(operands[node.value])
            elif node.op == "index":
                text = self.index
            else:
                text = expression(node, [(texts if node.op in OPERATORS else bare)[arg] for arg in node.args])
            if node.op == "mul" and place in compared:
                text = f"rounded({text})"
            if place not in roots and (node.op == "constant" or (uses[place] == 1 and len(text) <= INLINE_LENGTH)):
                texts[place], bare[place] = f"({text})" if node.op in OPERATORS else text, text
            else:
                texts[place] = bare[place] = self.known[place] = f"{node.op}_{place}"
                self.lines.append(f"{c_type(node)} {texts[place]} = {text};")
        return [texts[root] for root in roots]


def c_type(node: Node) -> str:
    return "ivec" if node.op in CONDITIONS else "vec"


@dataclass(frozen=True)
class Addressing:
    """How a template's loops reach their data, as format strings."""

    reads: dict[str, str]  # by the operand's kind
    index: str
    write: str
    write_row: str
    write_column: str
    take: str  # adds a value to an accumulator
    shared: str  # how later scopes name a per-row value
    kept: str  # the address of the nth kept value

    def block(self, program: Program, known: dict[int, str]) -> Statements:
        return Statements(program, lambda operand: self.reads[operand.kind].format(operand.name), self.index, known)


@dataclass(frozen=True)
class Pass:
    """Per-row statements, then a loop over the row's columns. The last pass may have no loop."""

    before: list[str]
    shared: list[tuple[str, str]]  # the C++ type and the name of each value from `before` that later lines use
    loop: list[str]
    reductions: list[tuple[str, str]]  # what the loop accumulates: Sum, Max or Min, and the name of the result


def kept_values(program: Program) -> list[int]:
    """Return the per-element values worth storing: a later pass needs them, and they cost more than a load."""
    depth, kept = _depths(program), list[int]()
    loop_of = {place: depth[place] - (node.op in REDUCTIONS) for place, node in enumerate(program.nodes)}
    first_loop = dict.fromkeys(loop_of, math.inf) | {output.node: _level(output, depth) for output in program.outputs}
    last_loop = dict.fromkeys(loop_of, -math.inf)
    for place, node in reversed(list(enumerate(program.nodes))):
        loop = loop_of[place] if node.op in REDUCTIONS else first_loop[place]
        for arg in node.args:
            first_loop[arg], last_loop[arg] = min(first_loop[arg], loop), max(last_loop[arg], loop)
    settled = [place for place, node in enumerate(program.nodes) if node.kind in ("row", "scalar")]
    for place, node in enumerate(program.nodes):
        if place not in settled and node.op not in CONDITIONS and first_loop[place] < last_loop[place]:
            steps = [program.nodes[step].op for step in needed(program, [place], [*settled, *kept])]
            if len(steps) >= KEEP_COST or not set(steps) <= set(CHEAP):
                kept.append(place)
    return kept


def _depths(program: Program) -> list[int]:
    """Return, for each node, the length of the longest chain of reductions that it depends on."""
    depths: list[int] = []
    for node in program.nodes:
        depths.append(max((depths[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS))
    return depths


def _level(output: Output, depths: list[int]) -> int:
    """Overlapped passes repeat their last row, all but the last pass, so only that one may add to a sum over rows."""
    return max(depths) if output.kind == "column" else depths[output.node]


def loop_count(program: Program) -> int:
    """Return how many of the program's passes loop over the row."""
    depth = _depths(program)
    reducing = {depth[place] - 1 for place, node in enumerate(program.nodes) if node.op in REDUCTIONS}
    return len(reducing | {_level(output, depth) for output in program.outputs if output.kind != "row"})


def passes(program: Program, kept: list[int], layout: Addressing) -> list[Pass]:
    """Split a program into passes. Each output is stored by the earliest pass that can compute it."""
    nodes, depth, found = program.nodes, _depths(program), []
    per_row = {place for place, node in enumerate(nodes) if node.kind in ("row", "scalar")}
    in_loops = {
        arg for place, node in enumerate(nodes) if place not in per_row or node.op in REDUCTIONS for arg in node.args
    }
    in_loops |= {output.node for output in program.outputs if output.kind != "row"}
    later = {arg for place, node in enumerate(nodes) for arg in node.args if depth[place] > depth[arg]}
    lasting = sorted(place for place in per_row & (in_loops | later) if nodes[place].op != "constant")
    known: dict[int, str] = {}
    for level in range(max(depth) + 1):
        outputs = [output for output in program.outputs if _level(output, depth) == level]
        row = layout.block(program, known)
        fresh = [place for place in lasting if depth[place] == level]
        names = row.compute(fresh)
        shared = [(c_type(nodes[place]), name) for place, name in zip(fresh, names, strict=True) if place not in known]
        for output in outputs:
            if output.kind == "row":
                [value] = row.compute([output.node])
                row.lines.append(layout.write_row.format(output.name, value))
        known |= {place: layout.shared.format(row.known[place]) for place in fresh if place not in known}

        reduced = [place for place, node in enumerate(nodes) if node.op in REDUCTIONS and depth[place] == level + 1]
        stored = [output for output in outputs if output.kind != "row"]
        roots = [*(nodes[place].args[0] for place in reduced), *(output.node for output in stored)]
        keeping = [place for place in needed(program, roots, known) if place in kept]
        loop = layout.block(program, known)
        values = dict(zip([*roots, *keeping], loop.compute([*roots, *keeping]), strict=True))
        loop.lines += [f"store({layout.kept.format(kept.index(place))}, {values[place]});" for place in keeping]
        writes = {"element": layout.write, "column": layout.write_column}
        loop.lines += [writes[output.kind].format(output.name, values[output.node]) for output in stored]
        reductions = [(nodes[place].op.title(), f"{nodes[place].op}_{place}") for place in reduced]
        for place, (_, name) in zip(reduced, reductions, strict=True):
            loop.lines.append(layout.take.format(name, values[nodes[place].args[0]]))
            known[place] = layout.shared.format(name)
        known |= {place: f"load({layout.kept.format(kept.index(place))})" for place in keeping}
        found.append(Pass(row.lines, shared, loop.lines, reductions))
    return [one for one in found if one.before or one.loop]
