"""Turns kernel steps into calls with their op's own arguments, as a Triton kernel or a user's kernel takes them."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kexp.compiler.ir import Dim, Graph, Step
from kexp.compiler.shapes import equal, plain, same_shape
from kexp.kernels.conv_spec import Conv
from kexp.kernels.formula import Formula, recognise
from kexp.kernels.layer_specs import GroupNorm, LayerSpec
from kexp.kernels.spec import Attention, Gemm, KernelSpec, Rope, RowOp

Callee = tuple[KernelSpec, Step]  # the spec that a kernel was built for, and the bound value that is its function


def call_with_tensors(graph: Graph, callee: Callable[[Step], Callee | None]) -> Graph:
    """`callee` picks the kernel steps to convert. Each call becomes an `entry` step, whose detail is its own spec."""
    users, calls = graph.users(), _Converter(graph.device)
    for step in graph.steps:
        if step.kind == "kernel" and (found := callee(step)):
            calls.convert(step, *found, [user for user in users[step] if user.kind == "output"])
        else:
            calls.steps.append(step)
    return dataclasses.replace(graph, steps=calls.steps)


class _Converter:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps: list[Step] = []

    def convert(self, step: Step, spec: KernelSpec, function: Step, outputs: list[Step]) -> None:
        own, call = step.detail, step
        places: Any = range(len(outputs)) if len(outputs) > 1 else None  # of the outputs, in the tuple that it returns
        self.steps.append(function)
        if isinstance(own, Gemm):
            arguments = self._gemm(step)
        elif isinstance(own, Conv):
            arguments = self._conv(step)
            call = self._add(None, (step.shape[0], *step.shape[2:], step.shape[1]), step)
        elif isinstance(own, GroupNorm):
            arguments = self._group_norm(step)
            call = self._add(None, step.args[0].shape, step)
        elif isinstance(own, LayerSpec):
            arguments = (*step.args, *own.arguments)
        elif isinstance(own, Attention):
            arguments = self._attention(step)
        elif isinstance(own, Rope):
            arguments = self._rope(step)
            call = self._add(None, arguments[0].shape, step)
        elif isinstance(spec, RowOp) and (match := recognise(own.formula)):
            arguments = (*(step.args[place] for place in match.order), *match.op.options.values())
            places = match.outputs if spec.name.startswith("add_") else None  # these return the sum too
        else:
            arguments = self._operands(step.args, own.formula, step.shape)
        call.become("entry", f"{{}}({', '.join(['{}'] * len(arguments))})", function, *arguments, detail=own)
        if isinstance(own, Conv):
            step.become("call", Tensor.movedim, call, -1, 1)
        elif isinstance(own, GroupNorm):
            step.become("call", Tensor.reshape, call, step.shape)
        elif call is not step:
            batch, heads, *rest = step.shape
            step.become("call", Tensor.transpose, self._shaped(Tensor.reshape, call, (heads, batch, *rest)), 0, 1)
        self.steps.append(step)
        for output in outputs:
            result = self._add(operator.getitem, (), step, places[output.args[1]]) if places else step
            output.become("call", Tensor.reshape, result, output.shape)

    def _gemm(self, step: Step) -> tuple[Any, ...]:
        (x, weights, biases, *operands), spec, transposed = step.args, step.detail, step.kwargs["transposed"]
        weight = self._joined(weights, axis=int(transposed))
        weight = self._add(Tensor.t, (spec.n, spec.k), weight) if transposed else weight
        if spec.epilogue:
            operands = self._operands(operands, spec.epilogue, step.shape)
            x = self._shaped(Tensor.reshape, x, (*step.shape[:-1], spec.k))
        return x, weight, self._joined(biases, axis=0) if biases else None, *operands

    def _conv(self, step: Step) -> tuple[Any, ...]:
        (x, weight, bias, *operands), spec, (batch, filters, *size) = step.args, step.detail, step.shape
        turned = self._add(Tensor.movedim, (batch, *x.shape[2:], x.shape[1]), x, 1, -1)
        if spec.epilogue:
            rows = self._operands(operands, spec.epilogue, (plain(batch * math.prod(size)), filters))
            operands = [self._shaped(Tensor.reshape, x, (batch, *size, filters)) if x.shape[1:] else x for x in rows]
        return turned, weight, bias, *spec.geometry.arguments, True, *operands

    def _group_norm(self, step: Step) -> tuple[Any, ...]:
        (x, weight, bias, *operands), spec = step.args, step.detail
        if spec.epilogue:
            shaped = zip(self._operands(operands, spec.epilogue, step.shape), spec.epilogue.operands[1:], strict=True)
            operands = [self._shaped(Tensor.reshape, y, x.shape) if role == "element" else y for y, (role, _) in shaped]
        return x, weight, bias, *spec.arguments, *operands

    def _attention(self, step: Step) -> tuple[Any, ...]:
        (_, k, _, mask), scale = step.args, step.kwargs["scale"]
        if mask and not equal(mask.shape[-1], k.shape[2]):  # torch would also broadcast a single column
            self.steps.append(Step("check", "{} == {}", (mask.shape[-1], k.shape[2])))
        return *step.args, bool(step.kwargs["is_causal"]), scale and float(scale)

    def _rope(self, step: Step) -> tuple[Step, ...]:
        """All the batch's tokens go to the kernel as one sequence, so that each may have a position of its own."""
        (x, *tables), (batch, heads, length, size) = step.args, step.shape
        tokens, by_head = plain(batch * length), self._add(Tensor.transpose, (heads, batch, length, size), x, 0, 1)
        tables = [self._shaped(Tensor.expand, table, (batch, 1, length, size)) for table in tables]
        flat = [self._shaped(Tensor.reshape, table, (tokens, size)) for table in tables]
        return self._shaped(Tensor.reshape, by_head, (1, heads, tokens, size)), *flat

    def _operands(self, steps: Any, formula: Formula, space: tuple[Dim, ...]) -> Any:
        """The formula's last operands, each in the shape of its role."""
        roles, found = [role for role, _ in formula.operands][len(formula.operands) - len(steps) :], []
        rows = (*space[:2], plain(math.prod(space[2:]))) if formula.channels else space
        shapes = {"element": rows, "column": space[-1:], "channel": space[1:2], "scalar": ()}
        for x, role in zip(steps, roles, strict=True):
            whole = self._shaped(Tensor.expand, x, space) if role == "element" else x
            found.append(self._shaped(Tensor.reshape, whole, shapes[role]))
        return found

    def _joined(self, weights: tuple[Step, ...], axis: int) -> Step:
        """A CPU keeps the copy. A GPU makes it anew, since it would take a synchronisation to see that it is stale."""
        if len(weights) == 1:
            return weights[0]
        if self.device.type != "cpu":
            self.steps.append(joined := Step("call", torch.cat, (list(weights), axis), dtype=weights[0].dtype))
            return joined
        detail = ("joined", {"paths": [weight.detail for weight in weights], "axis": axis})
        self.steps.append(joined := Step("bound", torch.cat, (list(weights), axis), detail=detail))
        return joined

    def _shaped(self, function: Any, x: Step, shape: tuple[Dim, ...]) -> Step:
        return x if same_shape(x.shape, shape) else self._add(function, shape, x, shape)

    def _add(self, function: Any, shape: tuple[Dim, ...], x: Step, *args: Any) -> Step:
        self.steps.append(step := Step("call", function, (x, *args), {}, shape, x.dtype, site=x.site))
        return step
