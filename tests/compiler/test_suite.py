"""kexp's own suite, at a batch of 2. Every problem is traced and lowered, and one of each style is run."""

import re
from pathlib import Path

import pytest

from kexp import devices
from kexp.bench import validate
from kexp.bench.validate import Validator
from kexp.compiler.problem import propose
from kexp.kernels.family import Request, Unfit
from kexp.records import DeviceSpec, OpSpec, Workload
from kexp.user.problem import define, problem_source
from kexp.user.problem.reading import stored_entry
from kexp.user.suite import read_suite

SUITE = read_suite(Path(__file__).parents[2] / "scripts/benchmarks/problems")
PATHS = {problem.name: problem.path for problem in SUITE.problems}
RUN = ["level1/15_attention.py", "level2/15_conv_transpose2d_batch_norm_tanh.py", "level3/2_digit_classifier.py"]


def candidate_for(name):
    source = problem_source(PATHS[name], {"batch_size": 2})
    workload = Workload(OpSpec("file", problem=source), define(source).shape)
    return workload, propose(Request(workload, DeviceSpec(), 1))[0]


def test_a_third_of_its_problems_with_convolutions_are_3d_or_transposed():
    layers = [re.findall(r"nn\.Conv(\w+)\(", path.read_text()) for path in PATHS.values()]
    rare = [kinds for kinds in layers if set(kinds) - {"1d", "2d"}]
    assert len(PATHS) >= 60 and not SUITE.unused
    assert 3 * len(rare) >= len(list(filter(None, layers)))


@pytest.mark.full
def test_all_but_a_few_problems_get_generated_kernels():
    without = {}
    for name in PATHS:
        try:
            assert candidate_for(name)[1].native_sources
        except Unfit as unfit:
            without[name] = str(unfit)
    assert len(without) <= 0.15 * len(PATHS), without


@pytest.mark.full
@pytest.mark.parametrize("name", RUN)
def test_a_generated_kernel_is_valid(name, monkeypatch):
    monkeypatch.setitem(validate.MANY_CALLS, "quick", (3, 1.0))
    workload, candidate = candidate_for(name)
    trial = Validator(workload, devices.make(DeviceSpec())).validate(stored_entry(candidate))
    assert (trial.status, trial.not_covered) == ("valid", ()), trial.reason
