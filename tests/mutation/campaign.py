"""Validates every mutant of the correct kernels, and finds out whether a survivor changes a result at all."""

import dataclasses
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from unittest.mock import patch

import torch

from kexp import devices, ops
from kexp.bench.validate import MANY_CALLS, Validator
from kexp.ops import gradients
from kexp.ops.cases import OVERSIZE
from kexp.ops.random_cases import random_cases
from kexp.records import DeviceSpec, OpSpec, Workload
from kexp.user.problem.reference import Float64Mode
from kexp.workflows.config.defaults import read_option
from tests.mutation import mutator

SHAPES = {None: (96, 200), "MxNxK": (64, 48, 80), "BxHxSxD": (1, 2, 32, 16)}
PROBE_SEED = 12345  # not the validator's


@dataclass(frozen=True)
class Verdict:
    op: str
    dtype: str
    mutant: mutator.Mutant
    outcome: str  # quick or full, the level that killed it; or survived, or equivalent


def workload_of(subject, dtype, level):
    name = subject.__name__
    options = {key: value for key, value in read_option("op", name).items() if key not in ("name", "shape")}
    shape = SHAPES[ops.load(OpSpec(name)).axes]
    return Workload(OpSpec(name, options), shape, dtype, level, backward=inspect.isclass(subject))


def verdicts(subject, dtype, seed=0) -> Iterator[Verdict]:
    quick, full = (Validator(workload_of(subject, dtype, level), devices.make(DeviceSpec())) for level in MANY_CALLS)
    full.cases = [case for case in full.cases if not case.name.endswith(OVERSIZE)]  # it would take many GiB
    sound = mutator.original(subject).load()
    for validator in (quick, full):
        with _calls(validator, 3):
            trial = validator.validate(sound)
        assert trial.status == "valid", trial.reason

    def kills(validator, mutant):
        with _calls(validator, None if "calls" in mutant.condition else 3):  # no other mutant has state
            return validator.validate(mutant.load()).status == "wrong"

    for mutant in mutator.mutants(subject, seed):
        if kills(quick, mutant):
            outcome = "quick"
        elif changes_a_result(quick.workload, mutant, sound):
            outcome = "full" if kills(full, mutant) else "survived"
        else:
            outcome = "equivalent"
        yield Verdict(subject.__name__, dtype, mutant, outcome)


def _calls(validator, count):
    """With no time limit, so that no verdict depends on the machine's speed."""
    level = validator.workload.level
    return patch.dict(MANY_CALLS, {level: (count or MANY_CALLS[level][0], math.inf)})


def changes_a_result(workload, mutant, sound):
    """A new branch does by construction, and a rounding mode if it moves any bit. Any other change must, on some random
    case, add an ulp of the largest output to twice the kernel's own error: reordering a sum does not count.
    """
    if mutant.condition:
        return True
    op, kernel = ops.load(workload.op), mutant.load()
    for place, case in enumerate(random_cases(op, workload, op.cases(workload.shape), PROBE_SEED)):
        values = ops.sample_arguments(workload, case := dataclasses.replace(case, seed=PROBE_SEED + place))
        try:
            ours, theirs = (_results(workload, case, each, values) for each in (kernel, sound))
        except (RuntimeError, IndexError, ValueError):
            return True
        if all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(ours, theirs, strict=True)):
            continue
        with Float64Mode():
            exact = _results(workload, case, op.baseline, [x.double() if _is_float(x) else x for x in values])
        if mutant.kind == "rounding" or any(map(_is_worse, ours, theirs, exact)):
            return True
    return False


def _is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def _results(workload, case, kernel, values):
    outputs = ops.as_tuple(kernel(*values))
    if not workload.backward:
        return outputs
    rounded = [torch.empty(output.shape, dtype=ops.DTYPES[workload.dtype]) for output in outputs]
    upstreams = [x.to(outputs[0].dtype) for x in gradients.sample_upstreams(case, rounded)]
    step = gradients.training_step(kernel, len(values), gradients.trained(ops.load(workload.op), values))
    return step(*(x.detach() if torch.is_tensor(x) else x for x in values), *upstreams)


def _is_worse(ours, theirs, exact):
    if ours.shape != theirs.shape or not ours.isnan().equal(theirs.isnan()):
        return True
    mutated, own, peak = (x.abs().nan_to_num(0, 0).max() for x in (ours - exact, theirs - exact, exact))
    return mutated > 2 * own + torch.finfo(ours.dtype).eps * max(peak, torch.finfo(ours.dtype).tiny)


def killed_share(found, levels):
    outcomes = [verdict.outcome for verdict in found]
    return sum(map(outcomes.count, levels)) / (len(outcomes) - outcomes.count("equivalent") or math.nan)
