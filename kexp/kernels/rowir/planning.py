"""Builds the most general valid plan for a PyTorch function and example arguments."""

import contextlib
import inspect
import itertools
import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kexp.kernels.rowir import basic_rules, layer_rules  # noqa: F401  (they register their rules)
from kexp.kernels.rowir.dynamic_shapes import DynamicShapes, generalisations, static
from kexp.kernels.rowir.graph import Value
from kexp.kernels.rowir.nodes import MAX_INDEXED_WIDTH, NotARowProgram, Plan, Tensor, evaluate
from kexp.kernels.rowir.stages import StagePlanner, Wanted
from kexp.kernels.rowir.tracer import FLOATS, Contents, RowRecording, Traced, dtype_name, shape_of, value_of
from kexp.ops import as_tuple
from kexp.records import Shape

READABLE = (*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool)
MAX_READINGS = 8  # interpretations of ambiguous shapes: with a square input, a vector may match rows or columns
# Names that generated code uses itself, and those that would not be plain identifiers in C++ or Triton.
TAKEN = re.compile(
    r"shape|size|rows|width|inner|torch|type|kernel|threads|float|int|str|repr|min|max|triton|tl|(arg|out|partial|count|stage)\d*|[A-Z_].*"
)


def trace(function: Callable[..., Any], arguments: Sequence[Any], column_outputs: bool = False) -> Plan:
    """Raises `NotARowProgram`. Only the tensors' shapes and dtypes are read.

    `column_outputs` is for a back end that can sum over the rows in a stage that runs along them.
    """
    if not any(isinstance(argument, torch.Tensor) for argument in arguments):
        raise NotARowProgram("it takes no tensor")
    call = _Call(function, arguments, column_outputs)
    lead = shape_of(call.tensors[call.lead])
    exact = call.plan(static(lead), lead, {name: repr(shape_of(x)) for name, x in call.tensors.items()}, {})
    for dynamic in generalisations(lead):
        readings = itertools.product(*(dynamic.shapes(shape_of(x), lead) for x in call.tensors.values()))
        for reading in itertools.islice(readings, MAX_READINGS):
            general = call.generalise(dynamic, dict(zip(call.tensors, reading, strict=True)))
            # A step that the probe shapes skip, such as a slice of the first 512 columns, depends on the real sizes.
            same_steps = general and _steps(exact) <= _steps(general)
            if general and same_steps and _result_shapes(general, lead) == _result_shapes(exact, lead):
                return general
    return exact


def _names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a built-in
        parameters = []
    given = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)] + [""] * count
    usable = [name if name.isascii() and not TAKEN.fullmatch(name) else "" for name in given[:count]]
    return [name or f"arg{place}" for place, name in enumerate(usable)]


def _steps(plan: Plan) -> set[str]:
    return {node.op for stage in plan.stages for node in stage.program.nodes} - {"constant", "number", "width"}


def _result_shapes(plan: Plan, lead: Shape) -> list[Shape]:
    return [evaluate(tensor.shape, lead) for tensor in plan.made if tensor.name in plan.results]


class _Call:
    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], column_outputs: bool) -> None:
        self.function, self.column_outputs = function, column_outputs
        self.arguments = dict(zip(_names(function, len(arguments)), arguments, strict=True))
        self.tensors = {name: x for name, x in self.arguments.items() if isinstance(x, torch.Tensor)}
        self.lead = max(self.tensors, key=lambda name: (self.tensors[name].numel(), self.tensors[name].dim()))

    def generalise(self, dynamic: DynamicShapes, shapes: dict[str, str]) -> Plan | None:
        """Return the plan that both probe shapes agree on: with scalars as run-time values, or else baked in."""
        first, second = dynamic.probes
        if evaluate(shapes[self.lead], first) != first:
            return None
        given = {name: x for name, x in self.arguments.items() if type(x) in (int, float)}
        other = {name: x * 3 + type(x)(17.25 + place) for place, (name, x) in enumerate(given.items())}
        for numbers, changed in [(given, other), ({}, {})] if given else [({}, {})]:
            with contextlib.suppress(NotARowProgram):
                plan = self.plan(dynamic, first, shapes, numbers)
                if plan == self.plan(dynamic, second, shapes, changed):
                    ones = tuple(size if size in second else 1 for size in first)
                    return plan if self._keeps_its_shapes(plan, ones, shapes) else None
        return None

    def _keeps_its_shapes(self, plan: Plan, lead: Shape, shapes: dict[str, str]) -> bool:
        """Whether the result shapes still hold when the dynamic sizes are 1, which `squeeze` treats specially."""
        try:
            returned = self._run(lead, shapes, {})
        except NotARowProgram:  # PyTorch itself refuses some such shapes, as in a batch norm of one value
            return True
        return [shape_of(x) for x in as_tuple(returned)] == _result_shapes(plan, lead)

    def plan(self, dynamic: DynamicShapes, lead: Shape, shapes: dict[str, str], numbers: dict[str, Any]) -> Plan:
        returned = self._run(lead, shapes, numbers)
        results = as_tuple(returned)
        if not results or not all(isinstance(x, Traced) and x.dtype in FLOATS for x in results):
            raise NotARowProgram("it returns something other than floating-point tensors computed from its arguments")
        names = ["out"] if len(results) == 1 else [f"out{place}" for place in range(len(results))]
        wanted, made = [], []
        for name, x in zip(names, results, strict=True):
            wanted.append(Wanted(name, value_of(x), dtype_name(x.dtype), x.shape[-1] if x.dim() else 1))
            forms = dynamic.shapes(shape_of(x), lead)
            made.append(Tensor(name, forms[0] if forms else repr(shape_of(x)), dtype_name(x.dtype)))
        schedule = StagePlanner(
            lambda size: dynamic.size(size, lead), {(type(x), x): name for name, x in numbers.items()}
        )
        schedule.add([one.in_the_rows_stage() for one in wanted] if self.column_outputs else wanted)
        emptied = (0, *lead[1:])
        empty = all(math.prod(evaluate(tensor.shape, emptied)) == 0 for tensor in made)
        made += [Tensor(name, f"({dynamic.size(v.size, lead)},)", "float32") for name, v in schedule.partials.items()]
        indexed = [stage for stage in schedule.stages if any(node.op == "index" for node in stage.program.nodes)]
        limits = [f"{stage.sizes[1]} > {MAX_INDEXED_WIDTH}" for stage in indexed]
        return Plan(
            parameters=tuple(self.arguments),
            lead=self.lead,
            declines=(*dynamic.declines, *self._other_scalars(numbers), *limits),
            inputs=tuple(Tensor(name, shapes[name], dtype_name(x.dtype)) for name, x in self.tensors.items()),
            made=tuple(made),
            stages=tuple(schedule.stages),
            results=tuple(names),
            returns_tuple=isinstance(returned, tuple | list),
            empty_with_lead=empty,
        )

    def _other_scalars(self, numbers: dict[str, Any]) -> list[str]:
        conditions = []
        for name, x in self.arguments.items():
            if name in numbers:
                conditions.append(f"type({name}) is not int" if type(x) is int else f"type({name}) not in (float, int)")
            elif x is None or type(x) is bool:
                conditions.append(f"{name} is not {x}")
            elif type(x) in (int, float, str):
                conditions.append(f"type({name}) is not {type(x).__name__} or repr({name}) != {repr(x)!r}")
            elif not isinstance(x, torch.Tensor):
                raise NotARowProgram(f"its argument {name} is a {type(x).__name__}")
        return conditions

    def _run(self, lead: Shape, shapes: dict[str, str], numbers: dict[str, Any]) -> Any:
        with torch.inference_mode(), RowRecording(), warnings.catch_warnings(action="ignore"):
            inputs = {name: _input(name, evaluate(shapes[name], lead), x.dtype) for name, x in self.tensors.items()}
            try:
                return self.function(*(self.arguments | numbers | inputs).values())
            except NotARowProgram:
                raise
            except Exception as error:  # the function can run arbitrary code
                raise NotARowProgram(f"tracing it raised {type(error).__name__}: {error}".splitlines()[0]) from error


def _input(name: str, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    if dtype not in READABLE or 0 in shape:
        raise NotARowProgram(f"its argument {name} is {'empty' if 0 in shape else dtype}")
    value = Value("input", math.prod(shape), detail=(name, dtype_name(dtype)))
    if dtype is torch.bool:
        value = value_of(Traced(value, shape, torch.uint8) != 0)
    return Traced(Contents(value, writable=False), shape, dtype)
