"""Puts promoted kernels that are not kexp's C++, such as Triton's, into a graph. They are called with tensors."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

from kexp.compiler.ir import Graph, Step
from kexp.compiler.passes import fusion
from kexp.compiler.passes.formulas import recognise
from kexp.compiler.shapes import equal, same_shape

MAX_RANK = 4  # of the tensors that the validator sends


def call_promoted(graph: Graph, entry: Callable[[str], str | None]) -> Graph:
    """`entry` maps a label to its kernel, if any. A kernel gets only the kinds of call that validation covers."""
    fused = fusion.fuse_rows(graph, lambda rows: entry(rows.detail.label) is not None and _is_an_op(rows))
    users, steps = fused.users(), []
    for step in fused.steps:
        label, arguments = _call(step)
        if label and (found := entry(label)):
            steps += _mask_checks(step)
            steps.append(kernel := Step("bound", detail=("entry", found)))
            match = recognise(step.detail) if step.kind == "rows" else None
            step.become("promoted", f"{{}}({', '.join(['{}'] * len(arguments))})", kernel, *arguments, detail=label)
            for output in users[step] if match else ():
                if match and match.op.name.startswith("add_"):  # these return the sum too
                    output.become("call", operator.getitem, step, match.outputs[output.args[1]])
                else:
                    output.become("call", "{}", step)
        steps.append(step)
    return dataclasses.replace(fused, steps=steps)


def _is_an_op(rows: Step) -> bool:
    """Whether one call of the op returns all of the results, each as a separate tensor, at any size."""
    match = recognise(rows.detail)
    if match is None or None in match.outputs or len(set(match.outputs)) < len(match.outputs):
        return False
    if match.op.options and not isinstance(rows.shape[-1], int):  # the formula may divide by the example's width
        return False
    shapes = [rows.shape if kind == "element" else rows.shape[-1:] for kind, _ in rows.detail.operands]
    is_plain = all(same_shape(x.shape, shape) for x, shape in zip(rows.args, shapes, strict=True))
    return is_plain and len(rows.shape) <= MAX_RANK and len({x.dtype for x in rows.args}) == 1


def _call(step: Step) -> tuple[str | None, tuple[Any, ...]]:
    """Return the step's label and its op's arguments. The label is None if no promoted kernel may take the call."""
    if step.kind == "rows" and (match := recognise(step.detail)):
        return step.detail.label, (*(step.args[place] for place in match.order), *match.op.options.values())
    if step.kind == "attention":
        (q, _, v, mask), scale = step.args, step.kwargs["scale"]
        is_usual = equal(q.shape[3], v.shape[3]) and (mask is None or len(mask.shape) in (2, 4))
        if is_usual and (scale is None or (isinstance(scale, int | float) and 0 < abs(scale) < math.inf)):
            return fusion.label(step), (*step.args, bool(step.kwargs["is_causal"]), scale and float(scale))
    if step.kind == "linear" and len(step.shape) <= MAX_RANK:
        return fusion.label(step), step.args
    return None, ()


def _mask_checks(step: Step) -> list[Step]:
    """Check that the mask has a column per key, since torch would also broadcast a single column."""
    if step.kind != "attention" or step.args[3] is None:
        return []
    _, k, _, mask = step.args
    return [] if equal(mask.shape[-1], k.shape[2]) else [Step("check", "{} == {}", (mask.shape[-1], k.shape[2]))]
