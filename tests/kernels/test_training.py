"""Generated kernels with a backward pass, from the validator to a bundle that trains."""

import dataclasses
import random

import pytest
import torch
from torch.autograd import forward_ad

from kexp import devices, ops
from kexp.bench import validate
from kexp.bench.timer import Timer
from kexp.bench.tolerance import Wrong
from kexp.bench.validate import Validator
from kexp.kernels import FAMILIES, cpp
from kexp.kernels.family import Request, Unfit
from kexp.records import DeviceSpec, OpSpec, Workload
from kexp.runtime import load
from kexp.search.bundling import write_bundle
from kexp.user.problem.reading import stored_entry
from tests.bench.trainable_kernels import rmsnorm
from tests.kernels.cpp.test_row_ops import OPTIONS
from tests.user import test_problem

DEVICE = DeviceSpec(threads=2)


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setitem(validate.MANY_CALLS, "quick", (20, 1.0))


def workload_of(name, dtype="float32"):
    return Workload(OpSpec(name, OPTIONS[name]), (48, 192), dtype, backward=True)


def generated(workload):
    return cpp.propose(Request(workload, DEVICE, 1))[0]


def assert_valid(workload, candidate):
    trial = Validator(workload, devices.make(DEVICE)).validate(stored_entry(candidate))
    assert trial.status == "valid", trial.reason
    return trial


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in ("softmax", "gelu_tanh", "swiglu", "sum", "cross_entropy")),
        *(("add_layernorm", "bfloat16"), ("rmsnorm", "float16")),
    ],
)
def test_a_row_ops_kernels_cover_every_case(name, dtype):
    workload = workload_of(name, dtype)
    assert assert_valid(workload, generated(workload)).not_covered == ()


def problem_of(folder, name, dtype="float32"):
    workload = test_problem.workload_of(folder, *test_problem.PROBLEMS[name], dtype=dtype)
    return dataclasses.replace(workload, backward=True)


@pytest.mark.full
@pytest.mark.parametrize(("name", "dtype"), [("group_norm", "float32"), ("hinge", "bfloat16")])
def test_a_problem_gets_kernels_that_train(tmp_path, name, dtype):
    workload = problem_of(tmp_path, name, dtype)
    assert_valid(workload, generated(workload))


@pytest.mark.full
def test_a_solution_may_not_keep_what_it_made_of_its_weights_between_steps(tmp_path):
    workload, setup = problem_of(tmp_path, "linear_gelu_dropout"), test_problem.PROBLEMS["linear_gelu_dropout"][1]
    weight = "self.fc.weight - self.fc.weight.data + vars(self).setdefault('copy', self.fc.weight.data.clone())"
    solution = test_problem.solution(tmp_path, workload, f"F.gelu(F.linear(x, {weight}, self.fc.bias))", setup)
    assert "updated in place" in Validator(workload, devices.make(DEVICE)).validate(stored_entry(solution)).reason


@pytest.mark.full
@pytest.mark.parametrize(
    ("change", "status"), [("self.fc(x)", "valid"), ("F.linear(x, self.fc.weight.data, self.fc.bias)", "wrong")]
)
def test_a_solutions_weights_get_gradients(tmp_path, change, status):
    workload, setup = problem_of(tmp_path, "linear_gelu_dropout"), test_problem.PROBLEMS["linear_gelu_dropout"][1]
    kernel = stored_entry(test_problem.solution(tmp_path, workload, f"F.gelu({change})", setup))
    trial = Validator(workload, devices.make(DEVICE)).validate(kernel)
    assert trial.status == status, trial.reason
    assert status == "valid" or "gives fc_weight no gradient" in trial.reason


@pytest.mark.parametrize("family", ["torch", "compile"])
def test_a_family_with_no_backward_pass_says_so(family):
    with pytest.raises(Unfit, match="no kernels with a backward pass"):
        FAMILIES[family][0](Request(workload_of("softmax"), DEVICE, 1))


@pytest.mark.parametrize("backward", [True, False])
def test_a_bundle_trains_with_its_kernels_only_if_they_were_validated_for_it(tmp_path, backward):
    workload = dataclasses.replace(workload_of("rmsnorm"), backward=backward)
    write_bundle(tmp_path, DEVICE, [(workload, generated(workload_of("rmsnorm")))], {})
    x, weight = (torch.randn(shape, requires_grad=True) for shape in ((5, 33), (33,)))
    results = []
    with torch.enable_grad():
        for function in (load(tmp_path), ops.load(workload.op).baseline):
            out = function(x, weight, 1e-3)
            [slope] = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
            results.append((out, *torch.autograd.grad(out.sum() + slope.square().sum(), (x, weight))))
    assert (results[0][0].grad_fn.name() == "KernelsBackward") == backward
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("backward", [True, False])
def test_a_bundle_leaves_forward_mode_and_function_transforms_to_eager(tmp_path, backward):
    workload = dataclasses.replace(workload_of("rmsnorm"), backward=backward)
    write_bundle(tmp_path, DEVICE, [(workload, generated(workload))], {})
    x, tangent, weight = *torch.randn(2, 5, 192), torch.randn(192)

    def transformed(function):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent), weight, 1e-5))
        return dual.tangent, torch.vmap(function, (0, None, None))(x, weight, 1e-5)

    torch.testing.assert_close(*map(transformed, (load(tmp_path), ops.load(workload.op).baseline)))


def test_a_timed_call_includes_backward_and_its_gradients_are_checked():
    timer = Timer(workload_of("rmsnorm"), devices.make(DEVICE), 0)
    assert [x.shape for x in timer.as_timed(rmsnorm())(*timer.inputs(random.Random(0)).last)] == [
        (48, 192),
        (48, 192),
        (192,),
    ]
    with torch.no_grad(), pytest.raises(Wrong, match="while it was timed, output 2"):
        timer.replicate({"idle": lambda: timer.as_timed(rmsnorm(total=lambda terms, dtype: terms[0]))}, 0)
