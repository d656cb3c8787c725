"""A group of elementwise steps and reductions as a PyTorch function, which the row tracer turns into a kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from inspect import Parameter, Signature
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kexp.compiler.ir import Dim, Graph, Step, mapped
from kexp.compiler.passes.recognition import KNOWN, Match, match_op
from kexp.compiler.printer import Call, Var, call_text, short_name, value_text
from kexp.compiler.shapes import equal
from kexp.kernels import rowir
from kexp.kernels.cpp.gemm.epilogue import Epilogue, trace_epilogue
from kexp.kernels.rowir.leading import ALONG_LAST_AXIS
from kexp.kernels.rowir.nodes import Plan


def role(operand: Step, space: tuple[Dim, ...], graph: Graph) -> str | None:
    """How a kernel over rows of `space` reads the operand. None for other broadcasts, and for strided tensors."""
    shape = operand.shape
    if len(shape) > len(space):
        return None
    if shape and equal(shape[-1], space[-1]) and graph.hint(shape) == graph.hint(space[-len(shape) :]):
        is_vector = all(dim == 1 for dim in shape[:-1]) and any(dim != 1 for dim in space[:-1])
        if not is_vector and set(graph.hint(space[: -len(shape)])) <= {1} and operand.kind != "weight":
            return "element" if operand.was_contiguous or operand.kind == "narrow" else None
    if all(dim == 1 for dim in shape):
        return "scalar"
    return "column" if all(dim == 1 for dim in shape[:-1]) and equal(shape[-1], space[-1]) else None


def promotes_by_rank(step: Step) -> bool:
    """Whether promotion depends on rank: formulas treat one-element tensors as 0-dim, which would not promote."""
    mixed = len({x.dtype for x in step.inputs}) > 1
    return mixed and any(set(x.shape) == {1} for x in step.inputs)


@dataclass(frozen=True)
class Formula:
    """Equal for all groups with the same computation, so that identical layers are traced once and share a kernel."""

    text: str  # for comparing, and for the heading of its kernel
    operands: tuple[tuple[str, torch.dtype], ...]  # each one's role
    width: int
    names: tuple[str, ...]  # of its steps
    function: Callable[..., Any] = field(compare=False)

    @staticmethod
    def of(members: Sequence[Step], roles: dict[Step, str], outputs: Sequence[Step], width: int) -> "Formula":
        names = {step: Var(f"{kind}{place}") for place, (step, kind) in enumerate(roles.items())}
        parameters = list(names.values())
        names |= {step: Var(f"value{place}") for place, step in enumerate(members)}
        calls = {names[step]: Call.of(step, names.__getitem__) for step in members}
        results = [names[step] for step in outputs]
        lines = [
            f"def formula({', '.join(map(value_text, parameters))}):",
            *(f"    {target.name} = {call_text(call)}" for target, call in calls.items()),
            f"    return {', '.join(map(value_text, results))}",
        ]
        operands = tuple((kind, step.dtype) for step, kind in roles.items() if step.dtype)
        called = tuple(dict.fromkeys(short_name(step.function) for step in members))
        return Formula("\n".join(lines), operands, width, called, _interpreter(parameters, calls, results))

    @property
    def label(self) -> str:
        """Labels select kernels, so a formula gets an op's label only if it is recognised as that op."""
        if match := recognise(self):
            eps = f", eps {match.op.options['eps']:g}" if match.op.options else ""
            return f"{match.op.name} {self.width}{eps}"
        name = "+".join(self.names)
        is_taken = any(name in names for names in KNOWN.values())
        return f"{name}-like {self.width}" if is_taken else f"{name} {self.width}"

    def shapes(self) -> list[tuple[int, ...]]:
        by_role = {"element": (3 if self.width != 3 else 5, self.width), "column": (self.width,), "scalar": ()}
        return [by_role[kind] for kind, _ in self.operands]

    def examples(self) -> list[torch.Tensor]:
        return [torch.empty(shape, dtype=dtype) for shape, (_, dtype) in zip(self.shapes(), self.operands, strict=True)]


def _interpreter(parameters: list[Var], calls: dict[Var, Call], results: list[Var]) -> Callable[..., Any]:
    """Return a function that makes the calls in order. The row IR names its operands after the parameters."""

    def formula(*args: Any) -> Any:
        values = dict(zip(parameters, args, strict=True))
        for target, call in calls.items():
            args, kwargs = mapped(lambda leaf: values[leaf] if type(leaf) is Var else leaf, (call.args, call.kwargs))
            values[target] = call.function(*args, **kwargs)
        return tuple(values[result] for result in results) if len(results) != 1 else values[results[0]]

    listed = [Parameter(variable.name, Parameter.POSITIONAL_OR_KEYWORD) for variable in parameters]
    formula.__signature__ = Signature(listed)  # type: ignore[attr-defined]
    return formula


@functools.lru_cache(maxsize=1024)
def row_plan(formula: Formula) -> Plan | None:
    """Return the formula's plan, or None unless it is a single row kernel over the last axis."""
    try:
        plan = rowir.trace(formula.function, formula.examples())
    except rowir.Untraceable:
        return None
    stage = plan.stages[0]
    is_simple = len(plan.stages) == 1 and stage.sizes == ALONG_LAST_AXIS and not stage.numbers
    return plan if is_simple and all(x.shape in ("shape", "(*shape[:-1], 1)") for x in plan.made) else None


@functools.lru_cache(maxsize=1024)
def epilogue(formula: Formula) -> Epilogue | None:
    """Trace a formula whose first operand is a GEMM's output as an epilogue. None if it cannot be one."""
    try:
        return trace_epilogue(formula.function, formula.examples())
    except rowir.Untraceable:
        return None


@functools.lru_cache(maxsize=1024)
def recognise(formula: Formula) -> Match | None:
    """Match the formula to one of kexp's ops. The match's `order` indexes the formula's own operands."""
    if (plan := row_plan(formula)) is None:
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
