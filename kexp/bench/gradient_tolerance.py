"""The gradients that count as correct: those of float64 autograd, within the same kind of tolerance as an output.

A gradient's scale is found by experiment. Beside its row's largest value, it has the terms that cancel in it, which
show when every input, saved tensor and upstream gradient is perturbed, and its size on ordinary inputs, since a
derivative such as p - 1 loses as much where it saturates.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kexp import ops
from kexp.bench.tolerance import FLOAT32_ULP, Answer, allowed_error, as_float64, loop_ulps
from kexp.ops import gradients
from kexp.ops.op import Arguments, Op, row_peak
from kexp.records import Case, Workload
from kexp.user.problem import ProblemOp
from kexp.user.problem.discontinuities import leeway
from kexp.user.problem.reference import in_float64
from kexp.user.problem.variations import is_continuous

NUDGE = 2.0**-22  # about float32's own rounding, so that a row far from zero still responds linearly
SMALL = 1 << 16  # elements, under which perturbations are repeated: a row with few terms can hide one by luck
REPEATS = 4
LONE_TERMS = 1e3  # times the upstream gradient: what cancels exactly, and so unseen, in the norm of one element
NARROW = 16  # elements, under which a whole row's gradient is often small by luck
LEAST_ULPS = 16  # of float32: backward repeats the roundings of forward, and a derivative has more steps


def gradient_answers(
    workload: Workload, op: Op, case: Case, arguments: Arguments, upstreams: Sequence[torch.Tensor | None]
) -> list[Answer]:
    """What each trained argument's gradient should be, for these placed arguments and upstream gradients."""
    dtype, count = ops.DTYPES[workload.dtype], len(arguments)
    places = gradients.trained(op, arguments, case.frozen)
    differentiate = _differentiating(ops.op_of(workload, case).baseline, count, places)
    has_layers = isinstance(op, ProblemOp) or op.axes is not None
    exact = tuple(map(as_float64, (*arguments, *upstreams)))
    with np.errstate(all="ignore"), sdpa_kernel(SDPBackend.MATH):  # the fused one loses a row hidden by a finite mask
        references = in_float64(differentiate, *exact)
        scales = _scales(differentiate, exact, count, references, _ordinary(workload, case), dtype, has_layers)
        if op.gradient_terms:
            terms = op.gradient_terms(dtype, *exact)
            scales = [
                scale + np.nan_to_num(terms.get(op.parameters[place], 0))
                for scale, place in zip(scales, places, strict=True)
            ]
        leeways = leeway(differentiate, exact, references, dtype, kinks=True) if isinstance(op, ProblemOp) else None
    eagers = [x.cpu() for x in _differentiating(op.baseline, count, places)(*arguments, *upstreams)]
    careful = op.careful and _differentiating(op.careful, count, places)
    yardsticks = [x.cpu() for x in careful(*arguments, *upstreams)] if careful and dtype.itemsize == 2 else eagers

    largest = max(arguments[place].numel() for place in gradients.trained(op, arguments))
    summands = dataclasses.replace(case, values="constant") if case.upstream in gradients.ONE_SIDED_UPSTREAMS else case
    found = []
    for index, (reference, scale, eager) in enumerate(zip(references, scales, eagers, strict=True)):
        wanted = torch.from_numpy(np.require(reference, np.float64, ["C", "W"]))
        longest = op.summed_backward if isinstance(op, ProblemOp) else op.summed(case.shape)
        summed = max(longest, largest // max(eager.numel(), 1))
        layered = isinstance(op, ProblemOp) and dtype.itemsize == 2
        yardstick = yardsticks[index].to(dtype) if case.float32 else yardsticks[index]
        allowed = allowed_error(wanted, scale, yardstick, max(loop_ulps(summands, summed), LEAST_ULPS), layered)
        if leeways:  # a kernel may cross any few of the kinks that were crossed together
            jump = torch.from_numpy(row_peak(leeways[index]))
            allowed = allowed + 2 * (jump if wanted.dim() else jump[0])
        # Formulas differ in how far NaN spreads within a row, and agree that it stays there.
        undefined = ~wanted.isfinite().all(-1, keepdim=wanted.dim() > 0)
        found.append(Answer(wanted, allowed, eager, is_bare=False, ignored=undefined if undefined.any() else None))
    return found


def _differentiating(function: Callable[..., Any], count: int, places: Sequence[int]) -> Callable[..., Arguments]:
    step = gradients.training_step(function, count, places)
    return lambda *values: step(*(x.detach() if torch.is_tensor(x) else x for x in values))[-len(places) :]


def _ordinary(workload: Workload, case: Case) -> Arguments | None:
    """The case's arguments with ordinary values, or None if they have them already."""
    if case.values in ("normal", "saved"):
        return None
    return tuple(map(as_float64, ops.sample_arguments(workload, dataclasses.replace(case, values="normal"))))


def _scales(
    differentiate: Callable[..., Arguments],
    exact: Arguments,
    count: int,
    references: Sequence[np.ndarray],
    ordinary: Arguments | None,
    dtype: torch.dtype,
    has_layers: bool,
) -> list[np.ndarray]:
    generator = torch.Generator().manual_seed(0)

    def nudged(x: Any) -> Any:
        if not (torch.is_tensor(x) and x.is_floating_point()):
            return x
        noise = torch.rand(x.shape, generator=generator).sub_(0.5)
        return noise.add_(noise.sign(), alpha=0.5).double().mul_(NUDGE).add_(1).mul_(x)  # by half to all of NUDGE

    def with_upstreams_nudged(*values: Any) -> Arguments:
        return differentiate(*values[:count], *map(nudged, values[count:]))

    def with_saved_nudged_too(*values: Any) -> Arguments:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: nudged(x.detach()), lambda x: x):
            return with_upstreams_nudged(*values)

    def with_all_nudged(*values: Any) -> Arguments:
        return with_saved_nudged_too(*(nudged(x) if is_continuous(x) else x for x in values[:count]), *values[count:])

    def attempt(function: Callable[..., Arguments], values: Arguments) -> Sequence[np.ndarray]:
        try:
            return in_float64(function, *values)
        except RuntimeError:  # these values leave the model's domain, or change a selection's length
            return references

    def response(function: Callable[..., Arguments]) -> list[np.ndarray]:
        runs = [attempt(function, exact) for _ in range(REPEATS if max(map(np.size, references)) < SMALL else 1)]
        moved = (np.max([row_peak(run[i] - wanted) for run in runs], 0) for i, wanted in enumerate(references))
        return [by_row / NUDGE for by_row in moved]

    peaks = list(map(row_peak, references))
    usual = peaks if ordinary is None else list(map(row_peak, attempt(differentiate, (*ordinary, *exact[count:]))))
    # A half-precision kernel may round each term before it sums them. Between layers it may also save rounded results.
    if dtype.itemsize == 2:
        peaks = list(map(np.maximum, peaks, response(with_saved_nudged_too if has_layers else with_upstreams_nudged)))
        peaks = list(map(_at_least_typical, peaks)) if has_layers or exact[0].shape[-1] < NARROW else peaks
    if not has_layers and exact[0].shape[-1] == 1:
        upstream = max(float(np.abs(x).max(initial=0)) for x in exact[count:] if x is not None)
        peaks = [peak + LONE_TERMS * upstream for peak in peaks]
    precision = FLOAT32_ULP / torch.finfo(dtype).eps
    parts = zip(peaks, response(with_all_nudged), usual, strict=True)
    return [peak + precision * (_at_least_typical(moved) + _at_least_typical(size)) for peak, moved, size in parts]


def _at_least_typical(by_row: np.ndarray) -> np.ndarray:
    """In a row that a few terms dominate, they can cancel by luck, while their rounding errors do not."""
    return np.maximum(by_row, np.median(by_row)) if by_row.size else by_row
