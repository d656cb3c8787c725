"""Candidates for `backward=true`: a row op's kernel and that of its derivative, as one differentiable function."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kexp import ops
from kexp.kernels import aten
from kexp.kernels.family import Request, Unfit
from kexp.kernels.rowir import NotARowProgram, trace
from kexp.kernels.rowir.differentiation import backward_of
from kexp.kernels.spec import RowOp, spec_of
from kexp.ops import gradients
from kexp.records import Candidate

FUNCTION = '''"""A forward and a backward kernel as one differentiable function, which saves only its arguments."""

from pathlib import Path

import torch

from kexp.runtime import abi

TENSORS = {tensors}  # places among the arguments
TRAINED = {trained}  # of those that get a gradient

_forward = abi.import_entry(Path(__file__).with_name("forward"), "kernel.py:kernel")
_backward = abi.import_entry(Path(__file__).with_name("backward"), "kernel.py:kernel")
_eager = abi.import_entry(Path(__file__).with_name("eager"), {eager!r})


class Kernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *args):
        if (result := _forward(*args)) is not NotImplemented:
            ctx.save_for_backward(*[args[place] for place in TENSORS])
            ctx.others = [None if place in TENSORS else arg for place, arg in enumerate(args)]
        return result

    @staticmethod
    def backward(ctx, *upstreams):
        args = list(ctx.others)
        for place, tensor in zip(TENSORS, ctx.saved_tensors):
            args[place] = tensor
        # Gradients are on here only for a derivative of higher order.
        found = NotImplemented if torch.is_grad_enabled() else _backward(*args, *upstreams)
        by_place = _by_autograd(args, upstreams) if found is NotImplemented else dict(zip(TRAINED, found))
        return tuple([by_place[place] if needed else None for place, needed in enumerate(ctx.needs_input_grad)])


def _by_autograd(args, upstreams):
    is_nested, places = torch.is_grad_enabled(), [place for place in TRAINED if args[place].requires_grad]
    with torch.enable_grad():
        args = [arg.view_as(arg) if place in places else arg for place, arg in enumerate(args)]  # one may come twice
        result = _eager(*args)
    outputs = result if isinstance(result, tuple | list) else [result]
    pairs = [(output, upstream) for output, upstream in zip(outputs, upstreams) if output.requires_grad]
    roots, seeds, leaves = [pair[0] for pair in pairs], [pair[1] for pair in pairs], [args[place] for place in places]
    return dict(zip(places, torch.autograd.grad(roots, leaves, seeds, create_graph=is_nested, allow_unused=True)))


def kernel(*args):
    return Kernels.apply(*args) if torch.is_grad_enabled() else _forward(*args)


kernel.gradients = _backward  # for an exported operator, which runs backward apart from forward
'''


def candidates(backends: Mapping[type, Any], request: Request) -> list[Candidate]:
    """The back end's likeliest forward kernel goes with its likeliest backward kernel, and so on."""
    workload = request.workload
    if RowOp not in backends:
        raise Unfit("it has no kernels with a backward pass")
    spec, shape = spec_of(workload)
    if not isinstance(spec, RowOp):
        raise Unfit(f"it generates a backward pass only for a row program, and {workload.op.name} is none")
    op, case = ops.load(workload.op), ops.timed_case(workload)
    arguments = ops.sample_arguments(workload, case)
    with torch.no_grad():
        outputs = ops.as_tuple(op.baseline(*arguments))
    places = gradients.trained(op, arguments)
    backend, eager = backends[RowOp], aten.baseline(workload)
    try:
        plan = trace(backward_of(op.baseline, places, len(outputs)), (*arguments, *outputs), backend.COLUMN_OUTPUTS)
    except NotARowProgram as error:
        raise Unfit(f"the gradient of {op.name} is not a row program: {error}") from None
    derivative = dataclasses.replace(
        spec, name=f"{spec.name}_backward", title=f"the gradient of {spec.title}", plan=plan
    )
    lead = tuple((*arguments, *outputs)[plan.parameters.index(plan.lead)].shape)

    tensors = [place for place, x in enumerate(arguments) if torch.is_tensor(x)]
    configs = [backend.configs(*each, request.device) for each in ((spec, shape), (derivative, lead))]
    pairs = itertools.islice(
        zip(*map(itertools.cycle, configs), strict=True), min(request.budget, max(map(len, configs)))
    )
    return [
        _joined(backend.build(spec, first), backend.build(derivative, second), eager, tensors, places)
        for first, second in pairs
    ]


def _joined(
    forward: Candidate, backward: Candidate, eager: Candidate, tensors: Sequence[int], trained: Sequence[int]
) -> Candidate:
    parts = {"forward": forward, "backward": backward, "eager": eager}
    sources = {f"{folder}/{name}": text for folder, part in parts.items() for name, text in part.sources.items()}
    sources["kernel.py"] = FUNCTION.format(tensors=tuple(tensors), trained=tuple(trained), eager=eager.entry)
    params = forward.params | {f"backward_{key}": value for key, value in backward.params.items()}
    return Candidate(forward.family, f"{forward.name}+{backward.name}", sources, params=params)
