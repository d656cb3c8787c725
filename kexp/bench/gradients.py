"""Checks a kernel's backward pass on one case."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from kexp import ops
from kexp.bench.bias import check_rounding
from kexp.bench.calls import Expected, check_values, failed_later, poison, read_outputs, refilled, run, scrub, unchanged
from kexp.bench.errors import fault_of
from kexp.bench.tolerance import Wrong
from kexp.devices.device import Device
from kexp.ops import gradients
from kexp.ops.op import Op
from kexp.runtime.kernel import Kernel

Gradients = Sequence[torch.Tensor | None]


class Step:
    """A kernel's forward pass with gradients on, on private copies of a case's tensors."""

    def __init__(self, op: Op, expected: Expected, device: Device) -> None:
        self.op, self.expected, self.device = op, expected, device
        case, place = expected.case, device.torch_device
        self.arguments = ops.place_arguments(expected.arguments, case.layout, place)
        self.upstreams = [gradients.place_upstream(x, case.upstream, place) for x in expected.upstreams]
        places = gradients.trained(op, self.arguments, case.frozen)
        self.leaves = {op.parameters[place]: self.arguments[place].requires_grad_() for place in places}
        self.outputs: tuple[Any, ...] = ()

    def refill(self, expected: Expected) -> None:
        """Become the next step of training, on the same tensors."""
        self.expected, self.outputs = expected, ()
        self.arguments = refilled(self.op, self.arguments, expected, self.leaves)
        place = self.device.torch_device
        self.upstreams = [gradients.place_upstream(x, expected.case.upstream, place) for x in expected.upstreams]

    def forward(self, kernel: Kernel) -> float | None:
        """Return the fraction of the tolerance used, or None if the kernel declines."""
        with self._watched():
            poison(self.expected.answers, self.device.torch_device)
            with torch.enable_grad():
                result = run(kernel, self.arguments)
            if result is NotImplemented:
                return None
            copies = read_outputs(result, self.expected.answers, self.device.torch_device)
        self.outputs = ops.as_tuple(result)
        used = check_values(copies, self.expected.answers)
        scrub(copies)
        return used

    def backward(self, retain: bool = False) -> Gradients:
        with self._watched():
            poison(self.expected.gradients, self.device.torch_device)
            try:
                found = gradients.backward(self.outputs, list(self.leaves.values()), self.upstreams, retain)
            except Exception as error:
                fault = fault_of(error)
                raise Wrong(fault.kind, f"in backward, {fault.message}") from error
            self.device.synchronize()
        return found

    def check(self, found: Gradients) -> float:
        used = 0.0
        for name, gradient, answer in zip(self.leaves, found, self.expected.gradients, strict=True):
            if gradient is None and answer.reference.nan_to_num().any():
                raise Wrong("no_gradient", f"it gives {name} no gradient{self._detached()}")
            if gradient is not None:
                copy = gradient.detach().to_dense().to("cpu", copy=True)
                used = max(used, answer.check(copy, f"the gradient of {name} at "))
                if self.expected.case.values == "row_scales":
                    check_rounding(copy, answer, f"the gradient of {name}")
                scrub(copy)
        return used

    def _detached(self) -> str:
        if any(output.requires_grad for output in self.outputs):
            return ""
        return ": its output has no grad_fn. Make it differentiable, as with a torch.autograd.Function"

    def _watched(self) -> AbstractContextManager[None]:
        arguments = zip(self.op.parameters, self.arguments, strict=True)
        return unchanged(
            {f"its argument {name}": x for name, x in arguments}
            | {f"the upstream gradient of output {index}": x for index, x in enumerate(self.upstreams)}
            | {f"its own output {index} during backward": x for index, x in enumerate(self.outputs)}
        )


def check_step(step: Step, kernel: Kernel) -> float | None:
    """Return the fraction of the tolerance used, or None if the kernel declines."""
    if (used := step.forward(kernel)) is None:
        return None
    found = step.backward()
    used = max(used, step.check(found))
    scrub([x.detach() for x in (*step.outputs, *found) if x is not None and not x.is_sparse])
    return used


def check_sequence(op: Op, pair: Sequence[Expected], device: Device, kernel: Kernel, most: int, seconds: float) -> bool:
    """As in a model: two calls before either's backward, a backward that runs again, and then step after step.

    Return False if the kernel is compiled with donated buffers, for which torch refuses the second backward.
    """
    try:
        retains = _check_interleaved(Step(op, pair[0], device), Step(op, pair[1], device), kernel)
        deadline = time.thread_time() + seconds
        for count in range(most):
            check_step(Step(op, pair[count % 3 == 2], device), kernel)
            if time.thread_time() > deadline:
                break
    except Wrong as fault:
        kind = "state" if fault.kind in ("value", "non_finite") else fault.kind
        raise Wrong(kind, f"it passed one step, but over several, {fault.message}") from None
    return retains


def check_updates(step: Step, updated: Expected, kernel: Kernel) -> None:
    """A model keeps its weights' tensors from step to step, which exposes whatever a kernel remembers of them."""
    first = step.expected
    turns = (
        (first, "at another step"),
        (first, "at a second step on the same tensors"),
        (updated, "once its weights and inputs were updated in place, as a fused optimizer does"),
    )
    for expected, when in turns:
        step.refill(expected)
        try:
            check_step(step, kernel)
        except Wrong as fault:
            raise failed_later(fault, f"it passed at first, but {when}") from None


def _check_interleaved(first: Step, second: Step, kernel: Kernel) -> bool:
    if first.forward(kernel) is None or second.forward(kernel) is None:
        raise Wrong("state", "it declined a call that it had taken before")
    try:
        held = first.backward(retain=True)
    except Wrong as fault:
        if "donated buffer" in fault.message:
            return False
        raise
    first.check(held)
    second.check(second.backward())
    try:
        first.check(held)
    except Wrong:
        raise Wrong("reused_output", "a later backward overwrote the gradient from an earlier one") from None
    try:
        first.check(first.backward())
    except Wrong as fault:
        raise Wrong(fault.kind, f"in a second backward of one graph, {fault.message}") from None
    return True
