"""Reproduces eager's strides and aliasing where they are observable; elsewhere, kernels choose the layout.

The observers are the caller, who gets the results and the argument objects; `view`, which raises on some strides; and
reads such as `is_contiguous()`. Each gets a *replica* of its input: the base of the input's views is given eager's
strides, and torch redoes the views as the model wrote them. A step whose strides cannot be predicted is left to torch,
on replicas of its own inputs.
"""

from collections import Counter
from typing import Any

import sympy
from torch import Tensor

from kexp.compiler.capture.recording import GIVEN, OF_OBJECT, Recording
from kexp.compiler.capture.strides import IS_CONTIGUOUS, EagerStrides, Guard
from kexp.compiler.ir import VIEWS, Step, replaced, steps_in
from kexp.compiler.layouts import Layout, is_dense, viewed
from kexp.compiler.printer import Var, is_operator, short_name
from kexp.runtime.flat import as_inference

STRIDE_SENSITIVE = {"view", "view_as", "view_as_complex", "is_set_to"}


def add_replicas(recording: Recording, result: Any) -> tuple[list[Step], Any]:
    """Return the trace's steps, with replicas and their guards added, and its result."""
    plan = _Plan(recording)
    plan.replicated.update(steps_in([result]))
    for step in reversed(recording.steps):
        plan.visit(step)
    steps = [one for step in recording.steps for one in plan.expand(step)]
    return steps, replaced(result, plan.replicas)


class _Plan:
    def __init__(self, recording: Recording) -> None:
        self.recording, self.strides = recording, EagerStrides(recording)
        self.replicated: set[Step] = set()
        self.replicas: dict[Step, Step] = {}
        self._uses = Counter(used for step in recording.steps for used in step.inputs)
        self._guards: set[Guard] = set()
        self._observers: set[Step] = set()
        self._roots: set[Step] = set()  # replicated from their own value
        self._proven: set[Step] = set()  # checks that always hold

    # Backward pass: what each step needs from earlier ones

    def visit(self, step: Step) -> None:
        original = self.recording.originals.get(step)
        if _is_observer(step):
            self._visit_observer(step)
        elif original and original.function is Tensor.view and not self._settle_view(step):
            self.replicated.add(step)
        if step not in self.replicated or step.kind in (*GIVEN, "bound"):
            return
        if step in self.strides.derived and self._is_root(step):
            self._roots.add(step)
            self._rely_on(self.strides.derived[step].guards)
        else:
            inputs = steps_in((original.args, original.kwargs)) if original else step.inputs
            only_first = original and (original.is_edit or original.returns_input)
            self.replicated.update(inputs[:1] if only_first else inputs)

    def _visit_observer(self, step: Step) -> None:
        known = self.strides.derived.get(step.args[0]) if step.function == IS_CONTIGUOUS else None
        if known and is_dense(step.args[0].shape, known.strides):
            self._proven.add(step)
            self._rely_on(known.guards)
        else:
            self._observers.add(step)
            self.replicated.update(step.inputs)

    def _settle_view(self, step: Step) -> bool:
        """Whether the view is known to be valid, so that torch need not try it."""
        if step.kind != "reshape":
            return False
        x = step.args[0]
        if viewed(step, Layout(Var("x"), sympy.symbols(f"stride:{len(x.shape)}", seq=True) if x.shape else ())):
            return True  # it merges no axes
        if step not in self.strides.derived or x not in self.strides.derived:
            return False
        self._rely_on(self.strides.derived[step].guards)
        return True

    def _rely_on(self, guards: frozenset[Guard]) -> None:
        self._guards |= guards
        self.replicated.update(step for condition, step in guards if "{" in condition)

    def _is_root(self, step: Step) -> bool:
        """Whether the step can own its memory: no aliasing with another value is observable."""
        if step.kind != "contiguous":
            return step.kind not in (*VIEWS, "same")
        while step.kind in (*VIEWS, "same"):
            step = step.inputs[0]
            if self._uses[step] > 1 or step in self.replicated:
                return False
        return step.kind not in (*GIVEN, "call")

    # Forward pass: the steps that replace each step

    def expand(self, step: Step) -> list[Step]:
        if step in self._observers:
            step.args, step.kwargs = replaced((step.args, step.kwargs), self.replicas)
        steps = [] if step in self._proven else [step]
        if step in self.replicated and step.kind not in (*GIVEN, "bound"):
            steps += self._replicate(step)
        for condition in sorted(condition for condition, guarded in self._guards if guarded is step):
            args = (self.replicas.get(step, step),) if "{" in condition else ()
            steps.append(Step("check", condition, args))
        return steps

    def _replicate(self, step: Step) -> list[Step]:
        original = self.recording.originals.get(step)
        if step in self._roots:
            step.strides = self.strides.derived[step].strides
        elif original is None or step.kind == "call":
            step.args, step.kwargs = replaced((step.args, step.kwargs), self.replicas)
        else:
            args, kwargs = replaced((original.args, original.kwargs), self.replicas)
            if original.returns_input:
                self.replicas[step] = steps_in((args, kwargs))[0]
                return []
            if step.kind in (*VIEWS, "same"):
                return [self._replica(step, original.function, args, kwargs)]
            step.become("call", original.function, *args)
            step.kwargs = kwargs
        return [self._replica(step, as_inference, (step,), {})] if step in self.recording.inference_steps else []

    def _replica(self, step: Step, function: Any, args: Any, kwargs: Any) -> Step:
        replica = self.replicas[step] = Step("replica", function, args, kwargs, step.shape, step.dtype, site=step.site)
        replica.may_raise = function is Tensor.view
        return replica


def _is_observer(step: Step) -> bool:
    """Any `torch.ops` operator counts, since its use of strides is unknown."""
    if step.kind == "call" and (is_operator(step.function) or short_name(step.function) in STRIDE_SENSITIVE):
        return True
    if step.kind == "write":
        return step.function is not Tensor.copy_  # which takes only values
    return step.kind == "python" or step.detail is OF_OBJECT
