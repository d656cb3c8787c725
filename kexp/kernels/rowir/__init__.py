"""Row programs: PyTorch functions traced into elementwise steps and reductions, for the back ends to render."""

from kexp import ops
from kexp.kernels.family import Unfit
from kexp.kernels.rowir.dynamic_shapes import evaluate
from kexp.kernels.rowir.launcher import launcher
from kexp.kernels.rowir.nodes import Plan, Untraceable
from kexp.kernels.rowir.planning import trace
from kexp.records import Shape, Workload

__all__ = ["Untraceable", "launcher", "trace", "trace_workload"]


def trace_workload(workload: Workload) -> tuple[Plan, list[Shape]]:
    """The op's plan, and each stage's sizes (rows, width, ...) at the timed shape. Raises `Unfit`."""
    op, arguments = ops.load(workload.op), ops.sample_arguments(workload, ops.timed_case(workload))
    try:
        plan = trace(op.baseline, arguments)
    except Untraceable as error:
        raise Unfit(f"{op.name} is not a row program: {error}.") from None
    lead = tuple(arguments[plan.parameters.index(plan.lead)].shape)
    return plan, [tuple(evaluate(size, lead) for size in stage.sizes) for stage in plan.stages]
