"""Compiles a problem's model into a candidate with the problem's signature."""

import contextlib
import io
import sys

import torch

from kexp import ops
from kexp.compiler.capture.regions import find_regions
from kexp.compiler.kernels import Kernels
from kexp.compiler.pipeline import generate
from kexp.kernels import cpp
from kexp.kernels.family import Request, Unfit
from kexp.records import Candidate, Workload
from kexp.runtime.imports import located
from kexp.user.problem import define

FLAT_FORWARD = "flat_forward"  # the candidate's name
FOLDER = "compiled"
ENTRY = """
from kexp.runtime.compiled_problem import CompiledProblem

_compiled = CompiledProblem(_problem, Path(__file__).parent / {folder!r}, torch.{dtype})


def kernel({parameters}):
    return _compiled.run([{inputs}], [{weights}])
"""


def propose(request: Request) -> list[Candidate]:
    """The `cpp` family for a problem. One that is a single kernel gets that kernel's configs; any other is compiled."""
    try:
        return cpp.propose(request)
    except Unfit:
        workload = request.workload
        if not cpp.runs_on(request.device.kind) or workload.backward or ops.load(workload.op).updates:
            raise
    return [compile_problem(workload)]


def compile_problem(workload: Workload) -> Candidate:
    """Trace the model on the timed case, with default kernels. Raises `Unfit` if its forward would call none."""
    assert workload.op.problem is not None
    definition = define(workload.op.problem)
    arguments, count = ops.sample_arguments(workload, ops.timed_case(workload)), definition.count
    inputs = [x.clone() if torch.is_tensor(x) else x for x in arguments[:count]]
    try:
        model = definition.problem.holding(arguments[count:])
    except Exception as error:  # its attributes can be anything
        raise Unfit(f"the model of {definition.source.name} cannot be copied: {located(error)}") from None
    with contextlib.redirect_stdout(io.StringIO()):
        found = find_regions(model, [(inputs, {})], nested=False)
    kernels = Kernels()
    compiled = generate(found, kernels, min_plain_steps=sys.maxsize)
    if not kernels.used:
        refusal = found.refused.get("", "").replace(f"{definition.problem.root}/", "")
        cause = f"its forward cannot be traced, since {refusal}, and " if refusal else ""
        raise Unfit(f"{cause}kexp has no kernel for any step of {definition.source.name} that it traced")
    entry = ENTRY.format(
        folder=FOLDER,
        dtype=workload.dtype,
        parameters=", ".join(definition.names),
        inputs=", ".join(definition.given_inputs),
        weights=", ".join(definition.names[count:]),
    )
    sources = {f"{FOLDER}/{name}": text for name, text in compiled.sources.items() if name != "kernel.py"}
    sources |= definition.source.sources | {"kernel.py": definition.source.sources["kernel.py"] + entry}
    return Candidate("cpp", FLAT_FORWARD, sources, params={"kernels": [spec.label for spec in kernels.used]})
