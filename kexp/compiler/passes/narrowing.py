"""Keeps activations in bfloat16 on their way from one bfloat16 GEMM to the next, and through attention between them.

A GEMM would round them anyway, so only attention in bfloat16 changes the result.
"""

import dataclasses

import torch

from kexp.compiler.ir import Graph, Step
from kexp.kernels.formula import Formula, Operation, epilogue_plan
from kexp.kernels.spec import Attention, Gemm

PLAIN_VIEWS = ("reshape", "permute", "narrow", "expand", "contiguous")


def narrow_activations(graph: Graph, attention: bool) -> Graph:
    """Mutates the graph. A value stays as it is if anything else reads it, such as a residual or a KV cache."""
    users = graph.users()
    narrow = {step for step in graph.steps if _may_narrow(step, attention)}

    def takes(user: Step, step: Step) -> bool:
        if _is_lowered(user):
            return step not in user.args[3:]
        return user in narrow and step in _sources(user)

    while wide := {
        step for step in narrow if not narrow.issuperset(_sources(step)) or not all(takes(x, step) for x in users[step])
    }:
        narrow -= wide
    for step in narrow:
        step.dtype = torch.bfloat16
        if isinstance(step.detail, Gemm):
            step.detail = dataclasses.replace(step.detail, epilogue=_with_cast(step.detail))
        elif isinstance(step.detail, Attention):
            step.detail = dataclasses.replace(step.detail, dtype="bfloat16")
    return graph


def _is_lowered(step: Step) -> bool:
    return step.kind == "kernel" and isinstance(step.detail, Gemm) and step.detail.precision == "bfloat16"


def _may_narrow(step: Step, attention: bool) -> bool:
    if step.dtype is not torch.float32 or step.strides is not None:
        return False
    if step.kind == "kernel" and isinstance(step.detail, Attention):
        return attention and step.detail.mask != "additive"  # which would have to be rounded too
    return step.kind in PLAIN_VIEWS or (_is_lowered(step) and epilogue_plan(_with_cast(step.detail)) is not None)


def _sources(step: Step) -> tuple[Step, ...]:
    """The inputs that have the step's own dtype."""
    return () if _is_lowered(step) else step.args[:3] if step.kind == "kernel" else step.args[:1]


def _with_cast(spec: Gemm) -> Formula:
    formula = spec.epilogue or Formula((("element", spec.dtype),), (), ("element0",), spec.n)
    operations = (*formula.operations, Operation("torch.Tensor.bfloat16", formula.results, ()))
    return dataclasses.replace(formula, operations=operations, results=(f"value{len(operations) - 1}",))
