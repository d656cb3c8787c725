"""Reverse-mode differentiation of a traced graph. The result is a row program too, which every back end can render.

Backward recomputes what it needs from the arguments: a row is in the cache by then, and nothing else has to be saved.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kexp.kernels.rowir import graph
from kexp.kernels.rowir.gradient_rules import GRADIENT_RULES
from kexp.kernels.rowir.graph import Value, Window
from kexp.kernels.rowir.nodes import CONDITIONS, NotARowProgram
from kexp.kernels.rowir.tracer import RowRecording, Traced, apply, reduce, value_of
from kexp.ops import as_tuple


def _larger(g: Traced, a: Traced, b: Traced) -> Traced:
    """The share of `maximum(a, b)` that goes to a. A tie is split, as in PyTorch."""
    return apply("where", a == b, g * 0.5, apply("where", a < b, 0.0, g))


# For each elementwise step, a function of its gradient, its result and its arguments: the gradient of each argument.
DERIVATIVES: dict[str, Callable[..., Sequence[Any]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * 2 * a, None) if value_of(a) is value_of(b) else (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g * y) / b),
    "neg": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (g * a.sign(),),
    "sqrt": lambda g, y, a: (g * 0.5 / y,),
    "exp": lambda g, y, a: (g * y,),
    "exp2": lambda g, y, a: (g * math.log(2) * y,),
    "expm1": lambda g, y, a: (g * a.exp(),),
    "log": lambda g, y, a: (g / a,),
    "log1p": lambda g, y, a: (g / (1 + a),),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "erf": lambda g, y, a: (g * (2 / math.sqrt(math.pi)) * (-a * a).exp(),),
    "normal_cdf": lambda g, y, a: (g * (2 * math.pi) ** -0.5 * (a * a * (-0.5 / math.log(2))).exp2(),),
    "maximum": lambda g, y, a, b: (_larger(g, a, b), _larger(g, b, a)),
    "minimum": lambda g, y, a, b: (_larger(g, b, a), _larger(g, a, b)),
    "where": lambda g, y, c, a, b: (None, apply("where", c, g, 0.0), apply("where", c, 0.0, g)),
    "cast": lambda g, y, a: (g,),
    "slope": lambda g, y, value, x, slope: (g, g * slope, None),
}


def backward_of(function: Callable[..., Any], places: Sequence[int], outputs: int) -> Callable[..., Any]:
    """For `trace`: a function from the arguments and then the upstream gradients to the gradients at `places`."""
    names = list(inspect.signature(function).parameters)

    def backward(*values: Any) -> tuple[Traced, ...]:
        arguments, upstreams = values[: len(names)], values[len(names) :]
        leaves = [value_of(arguments[place]) for place in places]
        with RowRecording(GRADIENT_RULES):
            results = as_tuple(function(*arguments))
        found = _gradients([(value_of(y), value_of(g)) for y, g in zip(results, upstreams, strict=True)], leaves)
        return tuple(
            Traced(value_of(found[leaf]), x.shape, x.dtype) if leaf in found else torch.zeros_like(x)  # type: ignore[misc]
            for leaf, x in zip(leaves, (arguments[place] for place in places), strict=True)
        )

    stem = "upstream" + "_" * max(len(name) for name in ["", *names] if name.startswith("upstream") or not name)
    parameters = [*names, *(f"{stem}{index if outputs > 1 else ''}" for index in range(outputs))]
    kind = inspect.Parameter.POSITIONAL_ONLY
    backward.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in parameters])  # type: ignore[attr-defined]
    return backward


def _gradients(seeds: Sequence[tuple[Value, Value]], leaves: Sequence[Value]) -> dict[Value, Traced]:
    active = _active([result for result, _ in seeds], leaves)
    found: dict[Value, Traced] = {}

    def add(value: Value, gradient: Any) -> None:
        if gradient is not None and value in active:
            found[value] = found[value] + gradient if value in found else gradient

    for result, upstream in seeds:
        add(result, _flat(upstream))
    for value in reversed(active):
        if value in found and value.args:
            for arg, gradient in zip(value.args, _derivatives(value, found[value]), strict=True):
                add(arg, gradient)
    return found


def _active(results: Sequence[Value], leaves: Sequence[Value]) -> dict[Value, None]:
    """The values through which a gradient flows from the results to the leaves, each after its arguments."""
    active, seen, stack = dict.fromkeys(leaves), set(leaves), [(value, False) for value in results]
    while stack:
        value, is_ready = stack.pop()
        if value.op in ("permuted", "unsupported"):
            raise NotARowProgram(f"it has a step that is {value.op}")
        if is_ready and any(arg in active for arg in value.args):
            active[value] = None
        elif value not in seen and value.op not in (*CONDITIONS, "detach"):
            seen.add(value)
            stack += [(value, True), *((arg, False) for arg in value.args)]
    return active


def _flat(value: Value) -> Traced:
    return Traced(value, (value.size,), torch.bool if value.op in CONDITIONS else torch.float32)


def _derivatives(value: Value, g: Traced) -> Sequence[Any]:
    if value.op == "broadcast":
        return [_summed(value_of(g), value.detail)]
    if value.op == "where":  # its condition may be a broadcast, whose own step does not show that it is one
        condition = Traced(value.args[0], (value.size,), torch.bool)
        return DERIVATIVES["where"](g, None, condition, None, None)
    if value.op in DERIVATIVES:
        return DERIVATIVES[value.op](g, _flat(value), *map(_flat, value.args))
    outer, _, inner = space = value.detail
    x, y, g = (
        Traced(each, (outer, each.size // space.rows, inner), torch.float32)
        for each in (*value.args, value, value_of(g))
    )
    if value.op == "sum":
        return [_flat(graph.broadcast(value_of(g), tuple(g.shape), tuple(space)))]
    ties = reduce("sum", apply("where", x == y, 1.0, 0.0), 1, True)
    return [_flat(value_of(apply("where", x == y, g / ties, 0.0)))]


def _summed(g: Value, windows: tuple[Window, ...]) -> torch.Tensor:
    """Undo a broadcast. A factor that is constant along the sum moves out, so the sum need not wait for that factor."""
    if g.op == "neg":
        return -_summed(g.args[0], windows)
    if g.op in ("mul", "div"):
        for factor, other in (g.args[::-1], g.args) if g.op == "mul" else (g.args[::-1],):
            if factor.op == "broadcast" and factor.detail in (windows, ()):
                return apply(g.op, _summed(other, windows), _flat(factor.args[0]))
    shape, size = [], g.size
    for repeat, period in windows:
        shape += [size // (repeat * period), period]
        size = repeat
    total = Traced(g, (*shape, size), torch.float32)
    return _flat(value_of(reduce("sum", total, range(0, total.dim(), 2))))
