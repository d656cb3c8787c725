import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from kexp.kernels.cpp import gemm
from kexp.kernels.family import Unfit
from kexp.kernels.rowir import NotARowProgram
from kexp.kernels.rowir.leading import trace_epilogue
from kexp.kernels.spec import GemmChain, Layer
from kexp.records import OpSpec, Workload
from kexp.runtime import packed
from kexp.runtime.kernel import import_entry
from kexp.user.problem import problem_source

PROBLEM = """
import torch
import torch.nn.functional as F

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(40, 40)
        self.gain = torch.nn.Parameter(torch.randn(40))

    def forward(self, x):
        return {}

def get_inputs():
    return [torch.randn(9, 40)]

def get_init_inputs():
    return []
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_product(got, x, weight):
    torch.testing.assert_close(got, (x.double() @ weight.double().T).float(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_any_number_of_threads_covers_the_whole_result(threads, kernel_for):
    linear, matmul = kernel_for("linear"), kernel_for("matmul")
    problems = [(torch.randn(m, 530), torch.randn(n, 530)) for m, n in itertools.product([1, 9, 130, 601], [70, 450])]
    for x, weight in problems:
        b = weight.T.contiguous()
        torch.set_num_threads(threads)
        results = linear(x, weight, None), matmul(x, b)
        torch.set_num_threads(1)
        for got in results:
            assert_product(got, x, weight)


def test_weights_that_are_not_packed_follow_every_edit(kernel_for):
    linear, x = kernel_for("linear"), torch.randn(9, 50)
    with torch.inference_mode():
        weight = torch.randn(70, 50)
        linear(x, weight, None)
        assert_product(linear(x, weight.mul_(2), None), x, weight)
    assert packed.report([weight]).copies == 0


def test_callers_on_several_threads_share_one_kernel(kernel_for):
    linear, x, weights = kernel_for("linear"), torch.randn(9, 50), list(torch.randn(4, 70, 50))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda weight: linear(x, weight, None), weights * 25))
    for got, weight in zip(results, weights * 25, strict=True):
        assert_product(got, x, weight)
    assert packed.report(weights).copies == 4


def test_a_long_sum_of_positive_terms_stays_accurate(kernel_for):
    x, weight = torch.rand(7, 1 << 18), torch.rand(20, 1 << 18)
    exact = x.double() @ weight.double().T
    assert ((kernel_for("linear")(x, weight, None) - exact) / exact).abs().max() < 2e-6


@pytest.mark.parametrize(("m", "k"), [(1, 1), (7, 45), (130, 9001), (3, 1 << 20)])
def test_a_matrix_times_a_vector_is_accurate_at_any_stride(m, k, kernel_for):
    kernel, a, b = kernel_for("matmul"), torch.rand(m, k), torch.rand(k, 3)
    torch.set_num_threads(3)
    for vector in (b[:, :1], b[:, :1].contiguous()):
        torch.testing.assert_close(kernel(a, vector).double(), a.double() @ vector.double(), rtol=1e-6, atol=0)


def test_bfloat16_denormals_are_not_flushed(kernel_for):
    x, weight = torch.full((3, 64), 2.0**-130).bfloat16(), torch.ones(20, 64).bfloat16()
    assert kernel_for("linear", "bfloat16")(x, weight, None).double().unique().tolist() == [2.0**-124]


@pytest.mark.parametrize(
    ("x", "weight", "bias"),
    [((2, 5), (3, 4), None), ((2, 4), (4,), None), ((2, 4), (3, 4), (1,)), ((2, 0), (3, 0), None), ((), (3, 1), None)],
)
def test_other_shapes_are_declined(x, weight, bias, kernel_for):
    assert kernel_for("linear")(torch.ones(x), torch.ones(weight), bias and torch.ones(bias)) is NotImplemented


def test_an_epilogue_reads_elements_rows_columns_and_numbers(write):
    def finish(product, x, per_row, per_column, slope):
        return F.gelu(product) * per_column + x * slope - per_row

    def operands(*rows, n):
        return torch.randn(*rows, n), torch.randn(*rows, 1), torch.randn(n)

    layer = Layer("fused", trace_epilogue(finish, [torch.empty(5, 8), *operands(5, n=8), 0.5]), transposed=True)
    sources = gemm.build(GemmChain("float32", "a test", (layer,), ""), gemm.Config("6x4", 96, 512)).sources
    fused = import_entry(write(sources), "kernel.py:fused")
    x, weight, bias, others = torch.randn(2, 7, 33), torch.randn(33, 70), torch.randn(70), operands(2, 7, n=70)
    wanted = finish(x @ weight + bias, *others, 3.0)
    torch.testing.assert_close(fused(x, weight, bias, *others, 3.0), wanted, rtol=0, atol=1e-4)
    assert fused(x, weight, bias, *operands(2, 7, n=69), 3.0) is NotImplemented


def test_a_reduction_is_no_epilogue():
    with pytest.raises(NotARowProgram, match="elementwise"):
        trace_epilogue(lambda product: product.softmax(-1), [torch.empty(5, 8)])


def problem(tmp_path, forward):
    (tmp_path / "problem.py").write_text(PROBLEM.format(forward))
    return Workload(OpSpec("file", problem=problem_source(tmp_path / "problem.py", {})), (9, 40))


@pytest.mark.parametrize("forward", ["F.relu(self.linear(x), inplace=True) * self.gain + x", "x @ self.linear.weight"])
def test_a_problem_that_is_one_gemm_gets_its_kernel(forward, tmp_path, propose, load, validator):
    workload = problem(tmp_path, forward)
    [candidate] = propose(workload)
    trial = validator(workload).validate(load(candidate))
    assert (trial.status, trial.not_covered) == ("valid", ()), trial.reason


@pytest.mark.parametrize("forward", ["self.linear(x * 2)", "self.linear(self.linear(x))", "self.linear(x).softmax(1)"])
def test_any_other_problem_is_left_to_the_compiler(forward, tmp_path, propose):
    with pytest.raises(Unfit, match=r"Nor is it a linear layer|the compiler's"):
        propose(problem(tmp_path, forward))
