"""The `torch` family (rewrites in plain PyTorch, and the vendor libraries in torch), and the eager baseline."""

from collections.abc import Callable
from typing import Any

from kexp import ops
from kexp.kernels import vendor
from kexp.kernels.family import Request, Unfit, function_source
from kexp.records import Candidate, Workload
from kexp.user.problem import define


def _candidate(family: str, name: str, function: Callable[..., Any]) -> Candidate:
    return Candidate(family, name, {"kernel.py": function_source(function)}, f"kernel.py:{function.__name__}")


def baseline(workload: Workload) -> Candidate:
    if workload.op.problem:
        return define(workload.op.problem)[0].eager
    return _candidate("baseline", "eager", ops.load(workload.op).baseline)


def propose(request: Request) -> list[Candidate]:
    op = ops.load(request.workload.op)
    rewrites = [_candidate("torch", rewrite.__name__, rewrite) for rewrite in op.rewrites]
    found = [*vendor.propose(request), *rewrites]
    if not found:
        raise Unfit(f"{op.name} has no rewrite in plain PyTorch")
    return found[: request.budget]
