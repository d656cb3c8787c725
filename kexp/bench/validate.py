"""Checks a kernel against the float64 reference on every case of its op."""

import dataclasses
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kexp import ops
from kexp.bench import in_place, oversize, settings
from kexp.bench.bias import check_rounding, check_unbiased
from kexp.bench.calls import (
    Expected,
    check_values,
    failed_later,
    plain_outputs,
    poison,
    read_outputs,
    refilled,
    run,
    scrub,
    tensors,
    unchanged,
)
from kexp.bench.errors import own_fault
from kexp.bench.gradient_tolerance import gradient_answers
from kexp.bench.gradients import Step, check_sequence, check_step, check_updates
from kexp.bench.tolerance import Answer, Wrong, answers
from kexp.devices import host
from kexp.devices.device import Device
from kexp.errors import KexpError
from kexp.ops import gradients
from kexp.ops.cases import OVERSIZE
from kexp.ops.op import Arguments
from kexp.ops.random_cases import find_case, reshaped, smaller_shapes
from kexp.records import Case, Failure, Trial, Workload, shape_text
from kexp.runtime.kernel import Kernel

# By level: the number of consecutive calls, past where caches and pools usually wrap, and the seconds of CPU time after
# which a slow kernel skips the rest.
MANY_CALLS = {"quick": (2100, 1.0), "full": (66_000, 30.0)}
FIRST_RUN = 8  # of those calls, on the same values
CALLS_PER_STEP = 20  # a training step is checked in full, so there are this many times fewer
SHRINKING_STEPS = 400
PREPARING = "preparing "  # starts the mark while kexp computes a case's reference, when no kernel runs


def describe(case: Case) -> str:
    options = "".join(f", {name}={value}" for name, value in case.options.items())
    options += "".join(f", {name}={value}" for name, value in case.sizes.items())
    options += f", {' and '.join(case.float32)} in float32" if case.float32 else ""
    options += f", upstream gradient {case.upstream}" if case.upstream else ""
    options += f", {' and '.join(case.frozen)} frozen" if case.frozen else ""
    values = "mixed" if "+" in case.values else case.values
    return f"case {case.name} ({shape_text(case.shape)}, {values}, {case.layout}{options})"


class Validator:
    """Keeps its references, so that they are computed once for all candidates."""

    def __init__(self, workload: Workload, device: Device, seed: int = 0) -> None:
        self.workload, self.device = workload, device
        self.op, self.dtype = ops.load(workload.op), ops.DTYPES[workload.dtype]
        self.cases = ops.all_cases(workload, seed)
        self._expected: dict[str, Expected] = {}
        self._room_bytes = host.available_bytes() // 4

    def validate(
        self,
        kernel: Kernel,
        sha256: str = "",
        mark: Callable[[str], Any] = id,
        only: str | None = None,
        resized: bool = True,
    ) -> Trial:
        """`mark` is told what is about to run, so that a crash can be traced to it. `only` names one case to run.

        `resized` includes a problem's other sizes, which are other models than the one that kexp generates code for.
        """
        kernel, shape, before = in_place.as_function(self.op, kernel), self.workload.shape, settings.snapshot()
        covered: list[Case] = []
        declined, worst, calls = [], 0.0, 0
        cases = [case for case in (self._replayed(only) if only else self.cases) if resized or not case.sizes]
        try:
            for case in cases:
                if _is_settled(case, covered):
                    continue
                mark(PREPARING + describe(case))
                if (expected := self._prepare(case)) is None:
                    continue
                mark(describe(case))
                used = self._check_case(kernel, expected, covered)
                settings.check_unchanged(before)
                if isinstance(used, float):
                    covered.append(case)
                    worst = max(worst, used)
                elif used:
                    declined.append(used)
            for first, case in self._pairs(covered):
                mark(describe(case))
                calls += self._check_sequence(kernel, first, case, many=not calls)
                settings.check_unchanged(before)
        except Wrong as found:
            shrinks = self.workload.level == "full" and not only and case not in covered
            case, fault = self._shrunk(kernel, case, found, covered) if shrinks else (case, found)
            failure = Failure(fault.kind, fault.message, case)
            return Trial(shape, sha256, fault.status, f"{describe(case)}: {fault.message}", failure, len(covered))
        twins = {case.name.removesuffix("_timed") for case in covered if case.upstream}
        declined = [name for name in declined if name not in twins]  # checked at the timed shape after all
        timed = [case for case in covered if self._is_timed(case) and bool(case.upstream) == self.workload.backward]
        if not (any(case.name == only for case in covered) if only else timed):
            reason = f"it declines the case {only}" if only else f"it declines the timed shape, {shape_text(shape)}"
            reason += ", with gradients on" * (self.workload.backward and not only)
            return Trial(shape, sha256, "not_covered", reason, None, len(covered), tuple(declined), worst)
        reason = f"passed {len(covered)} case{'s' * (len(covered) > 1)}" + f" and {calls} calls in a row" * bool(calls)
        reason += f"; {len(declined)} not covered" * bool(declined)
        return Trial(shape, sha256, "valid", reason, None, len(covered), tuple(declined), worst)

    def _replayed(self, name: str) -> list[Case]:
        """Return the named case, preceded by the first similar one, which a stateful kernel needs to fail again."""
        named = find_case(self.cases, name)
        assert named is not None
        earlier = self.cases[: self.cases.index(named)] if named in self.cases else []
        return [*[case for case in earlier if _alike(case, named)][:1], named]

    def _shrunk(self, kernel: Kernel, case: Case, fault: Wrong, passed: Sequence[Case]) -> tuple[Case, Wrong]:
        """The smallest shape found at which the case still fails in the same way."""

        def fault_at(other: Case) -> Wrong | None:
            try:
                expected = self._expect(other)
            except (KexpError, RuntimeError):  # the op is not defined there
                return None
            try:
                self._check_case(kernel, expected, ())
            except Wrong as found:
                return found if found.kind == fault.kind else None
            return None

        is_fixed = case.values == "saved" or case.name.endswith(OVERSIZE) or not ops.takes_any_shape(self.workload)
        if is_fixed or fault.status != "wrong" or any(map(fault_at, passed[:1])):  # or it now fails on any call
            return case, fault
        shapes = smaller_shapes(self.op, case.shape)
        for _ in range(SHRINKING_STEPS):
            if (shape := next(shapes, None)) is None:
                break
            if found := fault_at(smaller := reshaped(case, shape)):
                case, fault, shapes = smaller, found, smaller_shapes(self.op, shape)
        return case, fault

    def _is_timed(self, case: Case) -> bool:
        return (
            case.shape == self.workload.shape
            and case.layout == "contiguous"
            and not (case.options or case.optional or case.sizes)
        )

    def _prepare(self, case: Case) -> Expected | None:
        """Return None for an optional case that eager itself refuses. Any other error here is not a kernel's."""
        try:
            with warnings.catch_warnings(action="ignore"):  # they would be logged as the kernel's
                return self._expect(case)
        except Exception as error:
            if case.optional:
                return None
            raise own_fault(error, f"compute the reference for {describe(case)}") from error

    def _expect(self, case: Case) -> Expected:
        if case.name in self._expected:
            return self._expected[case.name]
        arguments = ops.sample_arguments(self.workload, case)
        placed = ops.place_arguments(arguments, case.layout, torch.device("cpu"))
        # Some of a GPU's libraries, such as attention's, fault on unaligned tensors and refuse empty ones.
        if self.device.spec.kind != "cpu" and all(x.numel() for x in tensors(placed)):
            placed = ops.place_arguments(placed, "contiguous", self.device.torch_device)
        op = ops.op_of(self.workload, case)
        op = dataclasses.replace(op, baseline=_rounded(op.baseline, self.dtype)) if case.float32 else op
        expected = Expected(case, arguments, answers(op, case, placed, self.dtype))
        if case.upstream:
            upstreams = gradients.sample_upstreams(case, [answer.eager for answer in expected.answers])
            given = [gradients.place_upstream(x, case.upstream, tensors(placed)[0].device) for x in upstreams]
            found = gradient_answers(self.workload, op, case, placed, given)
            expected = dataclasses.replace(expected, upstreams=upstreams, gradients=found)
        if expected.nbytes <= self._room_bytes:
            self._room_bytes -= expected.nbytes
            self._expected[case.name] = expected
        return expected

    def _place(self, expected: Expected) -> Arguments:
        return ops.place_arguments(expected.arguments, expected.case.layout, self.device.torch_device)

    def _check_case(self, kernel: Kernel, expected: Expected, earlier: Sequence[Case]) -> float | str:
        """Return the fraction of the tolerance used or, if the case is not covered, the text to list it by, if any."""
        case = expected.case
        kernel = _rounded(kernel, self.dtype) if case.float32 else kernel
        try:
            if case.upstream:
                used = check_step(Step(self.op, expected, self.device), kernel)
            elif checked := self._call(kernel, self._place(expected), expected, earlier):
                scrub(checked[0])
                used = checked[1]
            else:
                used = None
        except Wrong as fault:
            if case.optional and fault.kind in ("exception", "build"):
                return f"{case.name} (it raises)"
            raise
        if used is None:
            return "" if case.optional else case.name
        if case.upstream == gradients.SEQUENCE and not self._check_steps(kernel, expected):
            return f"{case.name} (torch.compile refuses retain_graph)"
        return oversize.check(self.workload, kernel, expected, self.device) if case.name.endswith(OVERSIZE) else used

    def _check_steps(self, kernel: Kernel, expected: Expected) -> bool:
        case, (most, seconds) = expected.case, MANY_CALLS[self.workload.level]
        other = self._prepare(dataclasses.replace(case, name=f"{case.name}_other", seed=case.seed + 2))
        assert other is not None
        pair, updated = (expected, other), other
        if self.workload.op.problem and self.op.constants:  # a problem's weights do not follow the seed
            options = case.options | {"other_weights": True}
            updated = self._prepare(dataclasses.replace(case, name=f"{case.name}_updated", options=options)) or other
        retains = check_sequence(self.op, pair, self.device, kernel, most // CALLS_PER_STEP, seconds / 2)
        check_updates(Step(self.op, expected, self.device), updated, kernel)
        return retains

    def _call(
        self, kernel: Kernel, arguments: Arguments, expected: Expected, earlier: Sequence[Case] = ()
    ) -> tuple[Any, float] | None:
        """Make one checked call. Return its result and the fraction of the tolerance used, or None if declined."""
        inputs = {name: arg for name, arg in zip(self.op.parameters, arguments, strict=True) if torch.is_tensor(arg)}
        device = self.device.torch_device
        with unchanged({f"its argument {name}": arg for name, arg in inputs.items()}):
            poison(expected.answers, device)
            result = run(kernel, arguments)
            # Read before any synchronisation, as a caller would: work left on another thread or stream is then missing.
            outputs = [] if result is NotImplemented else read_outputs(result, expected.answers, device)
            self.device.synchronize()
        if result is NotImplemented:
            return None
        try:
            used = check_values(outputs, expected.answers)
        except Wrong as fault:
            raise self._as_stale(fault, outputs, expected.case, earlier) from None
        owners = {arg.untyped_storage().data_ptr(): name for name, arg in inputs.items()}
        for output, copy, answer in zip(ops.as_tuple(result), outputs, expected.answers, strict=True):
            if output.numel() and not answer.is_view and (owner := owners.get(output.untyped_storage().data_ptr())):
                raise Wrong("aliasing", f"its output shares memory with its argument {owner}")
            if expected.case.values in ("normal", "signed"):
                check_unbiased(copy, answer)
            if expected.case.values == "row_scales":
                check_rounding(copy, answer)
        scrub(outputs)
        return result, used

    def _as_stale(self, fault: Wrong, outputs: list[torch.Tensor], case: Case, earlier: Sequence[Case]) -> Wrong:
        """Report a stale result instead, if the wrong output is the right one for the first similar case."""
        first = next((other for other in earlier if _alike(other, case)), None)
        with suppress(Wrong):
            if first and check_values(outputs, self._expect(first).answers) <= 1:
                return Wrong("state", f"it returned the output of an earlier call, case {first.name}: {fault.message}")
        return fault

    def _pairs(self, cases: Sequence[Case]) -> list[tuple[Case, Case]]:
        """Two cases that can share their tensors: the first such pair, which is small, and one at the timed shape."""
        pairs = [(a, b) for index, a in enumerate(cases) for b in cases[index + 1 :] if _alike(a, b)]
        return pairs[:1] + [pair for pair in pairs if self._is_timed(pair[0]) and not self._is_timed(pairs[0][0])][:1]

    def _check_sequence(self, kernel: Kernel, first: Case, second: Case, many: bool) -> int:
        """Refill the same tensors and call again, as a model does, to expose any state that a kernel keeps."""
        earlier, later = self._expect(first), self._expect(second)
        arguments = self._place(earlier)
        held = self._call_again(kernel, arguments, earlier, "when the case came again")
        kept = [output.detach().to("cpu", copy=True) for output in ops.as_tuple(held)]
        arguments = refilled(self.op, arguments, later)
        latest = self._call_again(kernel, arguments, later, "once its arguments were refilled in place")
        _check_kept(held, kept, earlier.answers)
        calls = self._call_many_times(kernel, arguments, later, earlier) if many else 0
        _check_kept(held, kept, earlier.answers)  # a buffer pool has wrapped around by now
        scrub([*ops.as_tuple(held), *ops.as_tuple(latest), *kept])
        return calls

    def _call_again(self, kernel: Kernel, arguments: Arguments, expected: Expected, when: str) -> Any:
        try:
            checked = self._call(kernel, arguments, expected)
        except Wrong as fault:
            raise failed_later(fault, f"it passed at first, but {when}") from None
        if checked is None:
            raise Wrong("state", f"it passed at first, but declined {when}")
        return checked[0]

    def _call_many_times(self, kernel: Kernel, arguments: Arguments, expected: Expected, other: Expected) -> int:
        """The values change after ever longer runs of equal calls, and for the last call."""
        most, seconds = MANY_CALLS[self.workload.level]
        deadline, right = time.thread_time() + seconds, list[torch.Tensor]()
        for count in range(1, most + 1):
            is_last = count == most or time.thread_time() > deadline
            if is_last or (count >= FIRST_RUN and count.bit_count() == 1):
                expected, other, right = other, expected, []
                arguments = refilled(self.op, arguments, expected)
            try:
                result = run(kernel, arguments)
                outputs = [x.cpu() for x in plain_outputs(result, expected.answers, self.device.torch_device)]
                if not (right and all(map(torch.equal, outputs, right))):
                    right = [output.detach().clone() for output in outputs]
                    check_values(right, expected.answers)
            except Wrong as fault:
                raise failed_later(fault, f"after {count} more calls") from None
            if not any(answer.is_view for answer in expected.answers):
                scrub(result)  # or a kernel that stopped writing could get its last output from the allocator
            if is_last:
                break
        return count


def _rounded(kernel: Kernel, dtype: torch.dtype) -> Kernel:
    """With mixed arguments, libraries differ in which dtype they return, so outputs are compared in the narrower."""

    def call(*arguments: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.dtype is torch.float32 else x, kernel(*arguments))

    return call


def _is_plain(case: Case) -> bool:
    return not (case.optional or case.sizes or case.upstream)


def _is_settled(case: Case, covered: Sequence[Case]) -> bool:
    """Whether it is only for kernels that decline its small twin. A race, though, needs a large shape to show."""
    twin = case.name.removesuffix("_timed")
    return twin != case.name and case.upstream != gradients.SEQUENCE and any(each.name == twin for each in covered)


def _alike(first: Case, second: Case) -> bool:
    return (
        (first.shape, first.options) == (second.shape, second.options)
        and first.layout == second.layout == "contiguous"
        and _is_plain(first)
        and _is_plain(second)
        and "saved" not in (first.values, second.values)
    )


def _check_kept(result: Any, kept: Sequence[torch.Tensor], expected: Sequence[Answer]) -> None:
    for output, copy, answer in zip(ops.as_tuple(result), kept, expected, strict=True):
        if not (answer.is_view or output.cpu().nan_to_num().equal(copy.nan_to_num())):
            raise Wrong("reused_output", "a later call overwrote the output of an earlier one")
