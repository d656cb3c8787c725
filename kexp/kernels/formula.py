"""A model's fused elementwise calls and reductions, as plain data that can be hashed, stored and traced."""

import ast
import dataclasses
import functools
import json
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from kexp.kernels import rowir
from kexp.kernels.rowir.leading import ALONG_LAST_AXIS, trace_epilogue
from kexp.kernels.rowir.nodes import Plan
from kexp.kernels.rowir.recognition import KNOWN, Match, match_op
from kexp.records import shape_text
from kexp.runtime.guards.paths import frozen

METHOD = "torch.Tensor."
FUNCTION = re.compile(
    r"(?:F|torch(?:\.Tensor|\.special|\.linalg|\._C\._nn|\._C\.TensorBase|\.ops\.aten)?)\.(\w+)(?:\.\w+)?"
)
TENSOR_MATHS = {*dir(torch.Tensor), *dir(F), *dir(torch.special), *dir(torch.linalg), *dir(torch._C._nn)}
CONSTANTS = {f"float('{name}')": float(name) for name in ("inf", "-inf", "nan")}
CONSTANTS |= {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}  # type: ignore[misc]


class Operation(NamedTuple):
    """One torch call. Arguments are variables or literals, as text, in which 1 differs from 1.0 and 0.0 from -0.0."""

    function: str
    args: tuple[str, ...]
    kwargs: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Formula:
    """Equal for all groups with the same computation, so that identical layers are traced once and share a kernel."""

    operands: tuple[tuple[str, str], ...]  # the role (element, column, channel or scalar) and the dtype of each
    operations: tuple[Operation, ...]  # operation i assigns `value{i}`
    results: tuple[str, ...]
    width: int
    channels: int = 0  # where an operand has a value for each: elements are then N x channels x width

    def to_json(self) -> str:
        return json.dumps(dataclasses.astuple(self))

    @staticmethod
    def from_json(text: str) -> "Formula":
        """Raises unless it is tensor arithmetic, so that a stored formula can run no other code."""
        operands, operations, results, *sizes = frozen(json.loads(text))
        formula = Formula(operands, tuple(Operation(*each) for each in operations), results, *sizes)
        formula.function(*formula.examples())
        return formula

    @property
    def parameters(self) -> list[str]:
        return [f"{role}{place}" for place, (role, _) in enumerate(self.operands)]

    @property
    def names(self) -> tuple[str, ...]:
        called = dict.fromkeys(_name(each.function).strip("_") for each in self.operations)
        return tuple(name for name in called if name not in ("reshape", "unsqueeze", "flatten", "view_as"))

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (self.channels, self.width) if self.channels else (self.width,)

    @property
    def takes_any_width(self) -> bool:
        """Whether its kernel holds at other widths than the traced one. With channels it has no reduction."""
        return bool(self.channels) or "not shape[-1]" in getattr(row_plan(self), "declines", ())

    @property
    def text(self) -> str:
        lines = [f"value{place} = {_call_text(each)}" for place, each in enumerate(self.operations)]
        body = "".join(f"\n    {line}" for line in (*lines, f"return {', '.join(self.results)}"))
        return f"def formula({', '.join(self.parameters)}):{body}"

    @property
    def label(self) -> str:
        """It has an op's name only if it is recognised as that op."""
        if match := recognise(self):
            eps = f", eps {match.op.options['eps']:g}" if match.op.options else ""
            return f"{match.op.name} {self.width}{eps}"
        name = "+".join(self.names)
        is_taken = any(name in names for names in KNOWN.values())
        return f"{name}{'-like' if is_taken else ''} {shape_text(self.row_shape)}"

    def shapes(self, rows: tuple[int, ...]) -> list[tuple[int, ...]]:
        by_role = {
            "element": (*rows, *self.row_shape),
            "column": (self.width,),
            "channel": (self.channels,),
            "scalar": (),
        }
        return [by_role[role] for role, _ in self.operands]

    def examples(self) -> list[torch.Tensor]:
        pairs = zip(self.shapes((min({3, 5, 7} - set(self.row_shape)),)), self.operands, strict=True)
        return [torch.ones(shape, dtype=getattr(torch, dtype)) for shape, (_, dtype) in pairs]

    @property
    def function(self) -> Callable[..., Any]:
        """Makes the calls in order. The row IR names its operands after the parameters."""

        def formula(*args: Any) -> Any:
            values = dict(zip(self.parameters, args, strict=True))
            for place, each in enumerate(self.operations):
                values[f"value{place}"] = _evaluate(each, values)
            results = tuple(values[name] for name in self.results)
            return results if len(results) != 1 else results[0]

        return with_parameters(formula, self.parameters)


def with_parameters(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    listed = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    function.__signature__ = Signature(listed)  # type: ignore[attr-defined]
    return function


def _name(function: str) -> str:
    if not (match := FUNCTION.fullmatch(function)) or match[1] not in TENSOR_MATHS:
        raise ValueError(f"{function} is no tensor arithmetic")
    return match[1]


def _evaluate(operation: Operation, values: dict[str, Any]) -> torch.Tensor:
    def value(text: str) -> Any:
        if text in known:
            return known[text]
        if ascii(literal := ast.literal_eval(text)) != text:
            raise ValueError(f"{text} is no plain literal")
        return literal

    known, (root, _, path) = CONSTANTS | values, operation.function.partition(".")
    name, function = _name(operation.function), operator.attrgetter(path)(F if root == "F" else torch)
    result = function(*map(value, operation.args), **{key: value(text) for key, text in operation.kwargs})
    if not isinstance(result, torch.Tensor) or not all(key.isidentifier() for key, _ in operation.kwargs):
        raise ValueError(f"{name} is no tensor arithmetic")
    return result


def _call_text(operation: Operation) -> str:
    function, args = operation.function, [*operation.args, *(f"{key}={text}" for key, text in operation.kwargs)]
    if function.startswith(METHOD):
        function = f"{args.pop(0)}.{function.removeprefix(METHOD)}"
    return f"{function}({', '.join(args)})"


@functools.lru_cache(maxsize=1024)
def row_plan(formula: Formula) -> Plan | None:
    """Return the formula's plan, or None unless it is a single row kernel over the last axis."""
    try:
        plan = rowir.trace(formula.function, formula.examples())
    except rowir.NotARowProgram:
        return None
    stage = plan.stages[0]
    if formula.channels:  # a row is one channel of one sample, and each vector repeats with that period
        periods = (1, formula.channels) * sum(role == "channel" for role, _ in formula.operands)
        return plan if plan.sizes((1, *formula.row_shape)) == [(*formula.row_shape, *periods)] else None
    is_simple = len(plan.stages) == 1 and stage.sizes == ALONG_LAST_AXIS and not stage.numbers
    return plan if is_simple and all(x.shape in ("shape", "(*shape[:-1], 1)") for x in plan.made) else None


@functools.lru_cache(maxsize=1024)
def epilogue_plan(formula: Formula) -> Plan | None:
    """Trace a formula whose first operand is a GEMM's output as an epilogue. None if it cannot be one."""
    try:
        return trace_epilogue(formula.function, formula.examples())
    except rowir.NotARowProgram:
        return None


@functools.lru_cache(maxsize=1024)
def recognise(formula: Formula) -> Match | None:
    """Match the formula to one of kexp's ops. The match's `order` indexes the formula's own operands."""
    if formula.channels or (plan := row_plan(formula)) is None:
        return None
    if "var" in formula.names:
        with _PlainVariance():
            plan = rowir.trace(formula.function, formula.examples())
    [stage] = plan.stages
    if (match := match_op(stage.program, formula.width)) is None:
        return None
    return dataclasses.replace(match, order=tuple(plan.parameters.index(stage.tensors[place]) for place in match.order))


class _PlainVariance(TorchFunctionMode):
    """Spells `var` by its definition. The row IR's own rule rescales rows against overflow, which hides a norm."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.var and kwargs["correction"] == 0:
            return (args[0] - args[0].mean(-1, keepdim=True)).square().mean(-1, keepdim=True)
        return func(*args, **kwargs or {})
