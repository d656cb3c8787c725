"""An exported kernel is a `torch.library` operator, with a fake implementation and a gradient."""

import dataclasses

import pytest
import torch

from kexp import ops
from kexp.compiler.problem import compile_problem
from kexp.kernels import cpp
from kexp.kernels.family import Request
from kexp.records import DeviceSpec, OpSpec, Workload
from kexp.search.bundling import write_bundle
from kexp.user import kernels
from tests.user import test_in_place, test_problem
from tests.workflows.export.test_export import install  # noqa: F401

pytestmark = pytest.mark.full

NORM = Workload(OpSpec("add_rmsnorm", {"eps": 1e-5}), (8, 32))
OWN = """
import torch

class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.softmax(-1))
        return y

    @staticmethod
    def backward(ctx, g):
        [y] = ctx.saved_tensors
        return 2 * y * (g - (y * g).sum(-1, True))  # doubled, which shows that this is what ran

kernel = Softmax.apply
"""


@pytest.fixture
def ship(promoted, exported, install):  # noqa: F811
    def package(name, workload, kernel=None):
        kernel = kernel or cpp.propose(Request(workload, DeviceSpec(), 1))[0]
        promoted("optimize", lambda folder: write_bundle(folder, DeviceSpec(), [(workload, kernel)], {}))
        result = exported(package=name)
        function = install(result).load()
        return eval(result["operator"]), function, torch.compile(function, fullgraph=True, backend="aot_eager")

    with torch.enable_grad():
        yield package


def step(function, *arguments):
    outputs = ops.as_tuple(function(*arguments))
    leaves = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
    return outputs, torch.autograd.grad(sum(output.sin().sum() for output in outputs), leaves)


@pytest.mark.parametrize("backward", [True, False])
def test_a_generated_kernel_passes_opcheck_and_compiles_whole(ship, backward):
    operator, function, compiled = ship(f"shipped_norm{backward:d}", dataclasses.replace(NORM, backward=backward))
    x, residual, weight = torch.randn(32, 5).T, torch.randn(5, 32), torch.randn(32)
    arguments = x.requires_grad_(), residual, weight.requires_grad_(), 1e-3
    torch.library.opcheck(operator.default, arguments)
    for each in (operator, function, compiled):
        torch.testing.assert_close(step(each, *arguments), step(ops.load(NORM.op).baseline, *arguments))
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: operator(x, residual, residual[0], 1e-3), (residual,), (residual,))


def test_a_users_own_backward_is_the_operators(ship, tmp_path):
    (tmp_path / "k.py").write_text(OWN)
    workload = Workload(OpSpec("softmax"), (8, 32), backward=True)
    _, _, compiled = ship("shipped_own", workload, kernels.propose(str(tmp_path / "k.py"), workload)[0])
    x = torch.randn(3, 7, requires_grad=True)
    torch.testing.assert_close(step(compiled, x)[1][0], 2 * step(lambda x: x.softmax(-1), x)[1][0])


def test_a_problem_compiles_with_its_own_weights(ship, tmp_path):
    workload = test_problem.workload_of(tmp_path, *test_problem.PROBLEMS["layer_norm"])
    _, _, compiled = ship("shipped_problem", workload)
    x = torch.randn(72, 40, requires_grad=True)
    torch.testing.assert_close(step(compiled, x), step(lambda x: torch.nn.functional.layer_norm(x, (40,)), x))


def test_an_op_that_works_in_place_declares_its_write(ship, tmp_path):
    workload = test_in_place.workload_of(tmp_path)
    kernel = test_in_place.candidate(tmp_path, workload, test_in_place.RIGHT)
    operator, _, compiled = ship("shipped_write", workload, kernel)
    cache, key, slots = ops.sample_arguments(workload, ops.timed_case(workload))
    torch.library.opcheck(operator.default, (cache.clone(), key, slots))
    assert compiled(cache, key, slots) is cache and cache[slots].equal(key)


@pytest.mark.filterwarnings("error:A kernel of")
def test_a_compiled_problem_is_exported_with_its_flat_forward(ship, tmp_path):
    workload = test_problem.workload_of(tmp_path, "self.fc(x.flip(0))", test_problem.LINEAR[1])
    _, function, compiled = ship("shipped_problem", workload, compile_problem(workload))
    x, weight, bias = torch.randn(72, 40), torch.randn(24, 40), torch.randn(24)
    with torch.profiler.profile() as profile:
        result = function(x, weight, bias)
    assert {"aten::flip", "aten::linear"} & {event.name for event in profile.events()} == {"aten::flip"}
    torch.testing.assert_close(result, x.flip(0) @ weight.T + bias, rtol=0, atol=1e-4)
    assert compiled(x, weight, bias).equal(result)
