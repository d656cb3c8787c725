"""Tolerances: the outputs that count as correct for one case. They are fixed before any candidate runs.

An element passes when |got - reference| <= share * scale, where the op defines the scale per row and

    share = max(4 * eager's own worst error on the case, 4 ulp of the dtype, the error of a sequential float32 sum).

docs/validation.md has the measurements behind the last term.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from kexp import ops
from kexp.ops.inputs import ONE_SIDED
from kexp.ops.op import Arguments, Op
from kexp.records import Case, Status
from kexp.user.problem import ProblemOp

EAGER_ERRORS = 4
ULPS = 4
FLOAT32_ULP = torch.finfo(torch.float32).eps
MAX_LOOP_ULPS = 2**15  # 0.4%; a loop that loses more is too long for one accumulator
CHUNK = 1 << 17  # elements compared at a time, so that the float64 temporaries stay in cache
NO_UPDATES = 'put KEXP = {"in_place": []} in its file'


class Wrong(Exception):
    """A candidate's fault, of one of the kinds that `Failure` records."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message

    @property
    def status(self) -> Status:
        return "build_error" if self.kind in ("build", "environment") else "wrong"


@dataclass(frozen=True)
class Answer:
    """One output. The tensors are on the CPU, and `allowed` broadcasts to the others."""

    reference: torch.Tensor  # float64
    allowed: torch.Tensor
    eager: torch.Tensor
    is_view: bool = False  # eager's output aliases one of its arguments, so a kernel's may
    is_bare: bool = True  # eager returns it alone, not in a tuple
    ignored: torch.Tensor | None = None  # the rows in which any value passes
    updated: str = ""  # the argument whose new value it is, for an op that works in place

    @property
    def nbytes(self) -> int:
        return self.reference.nbytes + self.allowed.nbytes + self.eager.nbytes

    def check(self, got: torch.Tensor, label: str = "output") -> float:
        """Return the largest error as a fraction of the tolerance. Raise `Wrong` for the worst element above 1."""
        got = got if self.ignored is None else got.where(~self.ignored, self.eager)
        worst = max((float(used.max()) for used in self._budget_used(got)), default=0.0)
        if worst <= 1:
            return worst
        used = torch.cat([chunk.flatten() for chunk in self._budget_used(got)])
        index = tuple(int(axis) for axis in np.unravel_index(int(used.argmax()), got.shape))
        value, wanted, eager = (float(tensor[index]) for tensor in (got, self.reference, self.eager))
        within = f" within {float(self.allowed.expand(got.shape)[index]):.2g}" if math.isfinite(wanted) else ""
        off = f", off by {abs(eager - wanted):.2g}" if math.isfinite(eager - wanted) else ""
        way_out = f". If updating {self.updated} is not the problem's purpose, {NO_UPDATES}" if self.updated else ""
        raise Wrong(
            "value" if math.isfinite(value) and math.isfinite(wanted) else "non_finite",
            f"{label}{list(index)} is {value:.9g}, wanted {wanted:.9g}{within}; eager gives {eager:.9g}{off} "
            f"({int((used > 1).sum())} of {got.numel()} elements are wrong){way_out}",
        )

    def _budget_used(self, got: torch.Tensor) -> Iterator[torch.Tensor]:
        for value, reference, allowed, eager in _chunks(got, self.reference, self.allowed, self.eager):
            used = value.to(torch.float64, copy=True).sub_(reference).abs_().div_(allowed)
            if not used.max() <= 1:  # only now is it worth looking at non-finite values
                # A replacement for eager may overflow where it does, or break a tie as it does.
                excused = _same(value, reference.to(value.dtype)) | _same(value, eager)
                if value.is_floating_point():  # within tolerance of the dtype's maximum, infinity is right too
                    beyond = reference * value.sign() + allowed > torch.finfo(value.dtype).max
                    excused |= value.isinf() & beyond
                used = used.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(excused, 0)
            yield used


def _same(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left == right) | (left.isnan() & right.isnan())


def _chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching pieces of tensors that broadcast together, in row-major order."""
    whole = torch.broadcast_tensors(*map(torch.atleast_1d, tensors))
    size, length = whole[0].numel(), len(whole[0])
    if size > CHUNK * length:
        for parts in zip(*whole, strict=True):
            yield from _chunks(*parts)
    elif size:
        yield from zip(*(tensor.split(CHUNK * length // size) for tensor in whole), strict=True)


def as_float64(argument: Any) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    values = argument.detach().cpu()
    return (values.to(torch.float64, copy=True) if values.is_floating_point() else values.clone()).numpy()


def loop_ulps(case: Case, summed: int) -> float:
    """Return the error in ulps of a sequential float32 sum, which eager's tree reduction avoids.

    Its roundings cancel like a random walk, except on values for which they all go the same way.
    """
    one_sided = any(kind in ONE_SIDED for kind in case.values.split("+"))
    return max(math.sqrt(summed), min(summed / 4, MAX_LOOP_ULPS) if one_sided else 0)


def _errors(eager: torch.Tensor, wanted: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
    return eager.to(torch.float64, copy=True).sub_(wanted).abs_().div_(size).nan_to_num_(nan=0, posinf=0)


def allowed_error(
    wanted: torch.Tensor, scale: np.ndarray, eager: torch.Tensor, loop: float, layered: bool
) -> torch.Tensor:
    """Return the absolute tolerance. `layered` is for a half-precision problem, which rounds between layers."""
    if not eager.is_floating_point():
        return torch.tensor(0.5, dtype=torch.float64)
    info = torch.finfo(eager.dtype)
    # Below the smallest normal number, an ulp stops shrinking.
    size = torch.as_tensor(scale, dtype=torch.float64).nan_to_num(nan=0, posinf=0).clamp(min=info.tiny)
    size = size.reshape(()) if wanted.dim() == 0 else size
    worst = max((float(_errors(*chunk).max()) for chunk in _chunks(eager, wanted, size)), default=0.0)
    floor, half_the_digits = max(ULPS * info.eps, loop * FLOAT32_ULP), math.sqrt(info.eps) / EAGER_ERRORS
    allowed = max(EAGER_ERRORS * min(worst, half_the_digits), floor) * size
    if layered and worst > floor:  # later layers amplify rounding, and eager may be lucky in one row
        allowed = allowed.clamp(min=EAGER_ERRORS * float(_errors(eager, wanted, torch.ones(())).max()))
    if worst <= half_the_digits:
        return allowed
    # Eager is far off somewhere, as at a discontinuity or after an overflow. Loosen only those rows.
    errors = _errors(eager, wanted, size)
    by_row = errors.amax(-1, keepdim=True) if size.dim() and size.shape[-1] == 1 else errors
    return torch.maximum(allowed, EAGER_ERRORS * by_row * size)


def answers(op: Op, case: Case, arguments: Arguments, dtype: torch.dtype) -> list[Answer]:
    """What each output should be for these placed arguments."""
    exact = tuple(map(as_float64, arguments))
    with np.errstate(all="ignore"):  # cases hold infinities and NaN on purpose
        references = ops.as_tuple(op.reference(*exact))
        scales = op.scale(exact, references, FLOAT32_ULP / torch.finfo(dtype).eps)
        leeways = op.leeway(exact, references, dtype) if isinstance(op, ProblemOp) and op.leeway else []
    with torch.no_grad():
        result = op.baseline(*arguments)
    given = [argument.untyped_storage().data_ptr() for argument in arguments if isinstance(argument, torch.Tensor)]
    found = []
    for reference, scale, output, leeway in zip_longest(references, scales, ops.as_tuple(result), leeways):
        wanted, eager = torch.from_numpy(np.require(reference, np.float64, ["C", "W"])), output.cpu()
        at_a_step = leeway is not None and leeway.any()
        layered = isinstance(op, ProblemOp) and dtype.itemsize == 2 and not at_a_step
        allowed = allowed_error(wanted, scale, eager, loop_ulps(case, op.summed(case.shape)), layered)
        allowed = allowed + torch.from_numpy(leeway) if at_a_step else allowed
        found.append(Answer(wanted, allowed, eager, output.untyped_storage().data_ptr() in given, output is result))
    for place, name in enumerate(op.updates, -len(op.updates)):
        found[place] = replace(found[place], updated=name)
    return found
