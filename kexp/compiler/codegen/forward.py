"""Turns a lowered graph into a flat forward: torch calls on tensors, and kernel calls on addresses."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from kexp.compiler.codegen import memory, python, schedule, sequences
from kexp.compiler.codegen.kernel_calls import KERNEL_CALLS
from kexp.compiler.codegen.values import Values
from kexp.compiler.ir import VIEWS, Dim, Graph, Step
from kexp.compiler.kernels import Kernels
from kexp.compiler.printer import Call, with_variables
from kexp.runtime import sequence


@dataclass(frozen=True)
class Forward:
    text: str
    bound: list[Any]

    @property
    def kernel_files(self) -> set[str]:
        """What the runtime loads for it: C++ files, and the entries of other kernels."""
        bound = sequence.flattened(self.bound)
        native = {spec["file"] for kind, spec in bound if kind in ("kernel", "product", "conv", "sequence")}
        native |= {spec["sums"] for kind, spec in bound if kind == "conv"}
        return native | {spec for kind, spec in bound if kind == "entry"}


def write_forward(graph: Graph, known: dict[sympy.Symbol, Dim], kernels: Kernels, rewrites: Collection[str]) -> Forward:
    """Without `keep_layouts`, torch makes every view, and a kernel gets a contiguous copy of it."""
    values = Values(graph, known, "keep_layouts" in rewrites)
    needed = memory.without_dead(_instructions(graph, values, kernels, "call_from_c" in rewrites))
    instructions, slots = memory.plan_memory(needed, "reuse_buffers" in rewrites)
    if "call_from_c" in rewrites and "reuse_buffers" in rewrites:  # or all of a sequence's values would be live at once
        instructions = sequences.gather(instructions)
    bound, texts = _bound_in(instructions, values.schedule), []
    for one in (one for one in instructions if isinstance(one, schedule.KernelSequence)):
        own, name = _bound_in(one.calls, values.schedule), f"calls_of_{one.function.name}"
        bound[one.function.name] = "sequence", {"file": sequence.FILE, "function": name, "bound": list(own.values())}
        texts.append(python.sequence_text(name, one, list(own), slots))
    text = python.forward_text(instructions, list(bound), values.schedule.bound, slots)
    return Forward("\n\n".join([text, *texts]), list(bound.values()))


def _bound_in(instructions: Sequence[schedule.Instruction], whole: schedule.Schedule) -> dict[str, tuple[str, Any]]:
    needed = {operand.name for instruction in instructions for operand in schedule.used(instruction)}
    return {name: binding for name, binding in whole.bound.items() if name in needed}


def _is_plain_lookup(step: Step) -> bool:
    if step.kind != "lookup" or len(step.args) != 2 or len(step.shape) > 3 or 0 in step.shape:
        return False
    indices, table = step.args
    # torch raises for a padding index out of range, but the guards fix it and the table's shape as they were traced.
    return indices.dtype is torch.int64 and table.kind == "weight" and step.kwargs.get("max_norm") is None


def _instructions(graph: Graph, values: Values, kernels: Kernels, from_c: bool) -> list[schedule.Instruction]:
    from_c &= graph.device.type == "cpu" and any(step.kind == "kernel" for step in graph.steps)  # so C++ can be built
    for step in graph.steps:
        if step.kind == "kernel":
            kernel, folder = kernels.use(step.detail)
            KERNEL_CALLS[type(step.detail)](values, step, f"{folder}/{kernel.native_sources[0]}", kernel.params)
        elif step.kind == "append":
            values.append(step)
        elif from_c and _is_plain_lookup(step):
            values.look_up(step)
        elif step.kind == "check":
            values.schedule.require(step.function, *with_variables(step.args, values.variable))
        elif step.kind == "replica" or step.kind not in (*VIEWS, "weight", "bound", "output", "write"):
            values.statement(step)
    # Naming a value may add an instruction that can raise, so all are named before the first write.
    writes = [schedule.Write(Call.of(step, values.variable)) for step in graph.steps if step.kind == "write"]
    result = with_variables(graph.result, values.variable)
    return [*values.schedule.instructions, *writes, schedule.Return(result)]
