"""The Python function around a plan's kernels: guards, contiguous copies and outputs. Every back end shares it."""

from collections.abc import Callable

from kexp.kernels.rowir.nodes import Plan, Stage, Tensor

LINE_LIMIT = 100  # leaves room for the indent and the `if`


def launcher(plan: Plan, launch: Callable[[int, Stage], list[str]]) -> str:
    """The source of `kernel`, for a module that imports torch. `launch` gives the lines that run one stage.

    Those lines run only where every size is at least 1.
    """
    read = {tensor for stage in plan.stages for tensor in stage.tensors}
    result = ", ".join(plan.results) + ("," if plan.returns_tuple and len(plan.results) == 1 else "")
    body = [
        "try:",
        f"    shape = {plan.lead}.shape",
        *(f"    {line}" for line in _guard(plan)),
        "except AttributeError:  # something else in a tensor's place",
        "    return NotImplemented",
        *(f"{x.name} = {x.name}.contiguous()" for x in plan.inputs if x.name in read or x.name == plan.lead),
        f"size = {plan.lead}.numel()",
        *(f"{tensor.name} = {_allocation(plan, tensor)}" for tensor in plan.made),
        "if not size:",
        f"    return {result if plan.empty_with_lead else 'NotImplemented'}",
        *(line for place, stage in enumerate(plan.stages) for line in launch(place, stage)),
        f"return {result}",
    ]
    return "\n".join([f"def kernel({', '.join(plan.parameters)}):", *(f"    {line}" for line in body)]) + "\n"


def _guard(plan: Plan) -> list[str]:
    conditions = [
        *plan.declines,
        *(f"{x.name}.dtype is not torch.{x.dtype}" for x in plan.inputs),
        *(f"{x.name}.shape != {x.shape}" for x in plan.inputs if (x.name, x.shape) != (plan.lead, "shape")),
    ]
    if len(joined := " or ".join(conditions)) <= LINE_LIMIT:
        return [f"if {joined}:", "    return NotImplemented"]
    rest = [f"    or {condition}" for condition in conditions[1:]]
    return ["if (", f"    {conditions[0]}", *rest, "):", "    return NotImplemented"]


def _allocation(plan: Plan, tensor: Tensor) -> str:
    lead = next(x for x in plan.inputs if x.name == plan.lead)
    dtype = "" if tensor.dtype == lead.dtype else f", dtype=torch.{tensor.dtype}"
    if tensor.shape == lead.shape:
        return f"torch.empty_like({lead.name}{dtype})"
    if tensor.shape == "shape[:-1]":  # torch parses sizes twice as fast one by one, but then needs at least one
        return f"{lead.name}.new_empty(*shape[:-1] or [()]{dtype})"
    return f"{lead.name}.new_empty({tensor.shape}{dtype})"
