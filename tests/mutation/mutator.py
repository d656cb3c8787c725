"""Changes one thing in a kernel's source: a constant, a bound, an operator, a rounding mode, or a new branch."""

import ast
import copy
import inspect
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tests.mutation import subjects

OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}
COMPARISONS = {ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.Eq: ast.LtE}
FACTORS = (1.001, 1.05)  # a digit wrong in the third place, and in the second
FLOORS = (1e4, 1e30)  # in place of infinity
BRANCHES = 2  # of each kind, for each kernel
MAX_THRESHOLD = 2**16


def directed(towards):
    def store(wide, dtype):
        near, goal = wide.to(dtype), towards(wide)
        is_past = ((near.float() - wide) * (wide - goal).sign() > 0) & near.isfinite()
        return torch.where(is_past, near.nextafter(goal.to(dtype)), near)

    return store


ROUNDINGS = {
    "toward_zero": directed(torch.zeros_like),
    "downward": directed(lambda wide: torch.full_like(wide, -math.inf)),
    "away_from_zero": directed(lambda wide: wide.sign() * math.inf),
    "through_bfloat16": lambda wide, dtype: wide.bfloat16().to(dtype),
}


@dataclass(frozen=True)
class Mutant:
    kind: str
    change: str
    tree: ast.Module
    condition: str = ""  # on `x`, the first argument, and `calls`: where it holds, the last output element is lost

    def load(self):
        namespace = vars(subjects) | ROUNDINGS
        exec(compile(ast.fix_missing_locations(self.tree), "mutant", "exec"), namespace)
        defined = namespace[self.tree.body[0].name]
        kernel = getattr(defined, "apply", defined)
        return _branching(kernel, self.condition) if self.condition else kernel


def _branching(kernel, condition):
    counter, test = itertools.count(1), compile(condition, "branch", "eval")

    def branching(x, *rest):
        result, rows = kernel(x, *rest), math.prod(x.shape[:-1])
        if not eval(test, {"width": x.shape[-1], "rows": rows, "calls": next(counter)}):
            return result
        first, *others = result if isinstance(result, tuple) else (result,)
        is_last = torch.arange(first.numel()).view(first.shape) == first.numel() - 1
        first = first.masked_fill(is_last, math.nan)  # as memory that was never written may hold
        return (first, *others) if others else first

    return branching


def original(subject):
    return Mutant("none", "", ast.parse(inspect.getsource(subject)))


def mutants(subject, seed=0) -> Iterator[Mutant]:
    tree = original(subject).tree
    bounds = {id(bound) for node in ast.walk(tree) for bound in _bounds(node)}
    for place, node in enumerate(ast.walk(tree)):
        for kind, new in _replacements(node, id(node) in bounds):
            change = f"line {node.lineno}: {ast.unparse(node)} -> {ast.unparse(new)}"
            yield Mutant(kind, change, _replaced(tree, place, new))
    rng = random.Random(f"{seed} {subject.__name__}")
    for _ in range(BRANCHES):
        width, rows, calls, period = (round(MAX_THRESHOLD ** rng.random()) for _ in range(4))
        step = 2 ** rng.randint(1, 6)
        for condition in (f"width > {width}", f"rows > {rows}", f"rows % {step} == {rng.randrange(step)}"):
            yield Mutant("branch on size", condition, tree, condition)
        for condition in (f"calls > {calls}", f"calls % {period + 1} == 0"):
            yield Mutant("branch on calls", condition, tree, condition)


def _bounds(node):
    if isinstance(node, ast.Slice):
        return [bound for bound in (node.lower, node.upper) if bound]
    return node.args if isinstance(node, ast.Call) and ast.unparse(node.func) == "range" else []


def _replacements(node, is_bound):
    if is_bound:
        yield from (("bound", ast.BinOp(node, op(), ast.Constant(1))) for op in (ast.Add, ast.Sub))
    match node:
        case ast.Constant(float() as value):
            yield from (("constant", ast.Constant(value * each if value else each - 1)) for each in FACTORS)
        case ast.Attribute(attr="inf"):
            yield from (("constant", ast.Constant(floor)) for floor in FLOORS)
        case ast.Name("eps", ast.Load()):
            yield from (("constant", ast.Constant(value)) for value in (0.0, 1e-5))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            yield "operator", ast.BinOp(left, OPERATORS[type(op)](), right)
        case ast.Compare(left, [op], right) if type(op) in COMPARISONS:
            yield "bound", ast.Compare(left, [COMPARISONS[type(op)]()], right)
        case ast.Name("store"):
            yield from (("rounding", ast.Name(name, ast.Load())) for name in ROUNDINGS)


def _replaced(tree, place, new):
    tree = copy.deepcopy(tree)
    old = next(itertools.islice(ast.walk(tree), place, None))

    class Replace(ast.NodeTransformer):
        def visit(self, node):
            return copy.deepcopy(new) if node is old else super().visit(node)

    return Replace().visit(tree)
