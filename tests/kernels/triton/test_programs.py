"""Programs that nobody wrote a kernel for in advance, given as users give them."""

import pytest

from kexp.records import OpSpec, Workload
from kexp.user.problem import problem_source

PROBLEM = """
import torch
import torch.nn.functional as F


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(24, 40)
        self.row = torch.nn.Parameter(torch.randn(6, 1))

    def forward(self, x):
        return {body}


def get_inputs():
    return [torch.randn({shape})]


def get_init_inputs():
    return []
"""
PROGRAMS = {
    "middle_axis": ("x.softmax(1)", (3, 20, 37)),
    "middle_minimum": ("x.amin(1)", (3, 20, 37)),
    "deviation": ("x.std(-1)", (9, 40)),
    "whole_tensor": ("x / x.square().sum().sqrt()", (12, 50)),
    "weight_by_channel": ("torch.relu(x * self.row)", (5, 6, 33)),
    "conditions": ("torch.where((x > 0) & ~(x > 1), x.tanh(), F.elu(-x)) + F.softplus(x)", (9, 40)),
    "epilogue": ("F.gelu(self.linear(x)) * 0.5", (9, 24)),
    "product_then_rows": ("self.linear(x).softmax(-1)", (9, 24)),
}
QUICK = ("middle_minimum", "epilogue")


@pytest.fixture
def problem(tmp_path):
    def make(name, dtype="float32"):
        body, shape = PROGRAMS[name]
        (path := tmp_path / "problem.py").write_text(PROBLEM.format(body=body, shape=shape))
        return Workload(OpSpec("file", problem=problem_source(path, {})), shape, dtype)

    return make


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.full) for n in PROGRAMS])
def test_each_layout_passes_the_validator(interpreter, propose, problem, name):
    workload = problem(name)
    for candidate in {found.params["layout"]: found for found in propose(workload)[::-1]}.values():
        trial = interpreter(workload, candidate)
        assert trial.status == "valid", f"{candidate.name}: {trial.reason}"


@pytest.mark.parametrize("driver", [90], indirect=True)
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_layout_compiles(driver, propose, problem, name):
    workload = problem(name, "bfloat16")
    for candidate in {found.params["layout"]: found for found in propose(workload)[::-1]}.values():
        assert {kernel.spilled_bytes for kernel in driver.compile(workload, candidate)} == {0}, candidate.name


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_passes_the_validator_on_a_gpu(on_gpu, propose, problem, name):
    workload = problem(name)
    trial = on_gpu(workload, propose(workload)[0])
    assert trial.status == "valid", trial.reason
