import pytest
import torch

from kexp.kernels import cpp
from kexp.kernels.formula import Formula, Operation
from kexp.kernels.spec import Gemm
from kexp.ops.linear_bfloat16 import linear_bfloat16
from kexp.ops.linear_int8 import linear_int8
from kexp.runtime import isa, native, packed


def arguments(m=29, n=200, k=300):
    torch.manual_seed(0)
    return torch.randn(m, k), torch.randn(n, k), None, torch.rand(k) + 0.5


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("linear_int8", "float32"),
        pytest.param("linear_int8", "bfloat16", marks=pytest.mark.full),
        pytest.param("linear_bfloat16", "float32", marks=pytest.mark.full),
    ],
)
def test_the_kernel_passes_the_validator(name, dtype, workload, kernel_for, validator):
    trial = validator(workload(name, dtype)).validate(kernel_for(name, dtype))
    assert (trial.status, trial.not_covered) == ("valid", ()), trial.reason


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("linear_int8", lambda x, weight, bias, smoothing: torch.nn.functional.linear(x, weight, bias)),
        ("linear_int8", lambda x, weight, bias, smoothing: linear_int8(x, weight, bias, torch.ones_like(smoothing))),
        ("linear_bfloat16", torch.nn.functional.linear),
    ],
)
def test_the_validator_holds_a_kernel_to_the_very_rounding(name, kernel, workload, validator):
    assert validator(workload(name)).validate(kernel).failure.kind == "value"


@pytest.mark.full
def test_a_result_that_is_stored_in_bfloat16_passes_the_validator(load, validator):
    steps = Operation("F.gelu", ("element0",), ()), Operation("torch.Tensor.bfloat16", ("value0",), ())
    spec = Gemm("float32", 96, 64, True, Formula((("element", "float32"),), steps, ("value1",), 96), "bfloat16")
    trial = validator(spec.workload(37)).validate(load(cpp.default_kernel(spec)))
    assert (trial.status, trial.not_covered) == ("valid", ()), trial.reason


@pytest.mark.parametrize(("n", "k"), [(1, 300), (70, 45)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bfloat16_gemm_takes_x_before_or_after_rounding(n, k, dtype, kernel_for):
    x, weight, *_ = arguments(n=n, k=k)
    got = kernel_for("linear_bfloat16")(x.to(dtype), weight, None)
    torch.testing.assert_close(got, linear_bfloat16(x, weight, None), rtol=0, atol=1e-4)


def test_a_row_depends_on_no_other_row_and_no_thread_count(kernel_for):
    kernel, (x, *constants) = kernel_for("linear_int8"), arguments()
    alone = torch.cat([kernel(row[None], *constants) for row in x])
    padded = torch.cat([x, torch.full((3, 300), 1e9), torch.full((1, 300), torch.nan)])
    for threads in (1, 3, 16):
        torch.set_num_threads(threads)
        assert kernel(padded, *constants)[:29].equal(alone)


@pytest.mark.full
@pytest.mark.parametrize("level", [isa.AVX512, isa.AVX_VNNI, isa.AVX2, isa.BASELINE], ids=lambda level: level.name)
def test_every_instruction_set_gives_the_same_bits(level, kernel_for, workload, validator, monkeypatch):
    if not level.features <= isa.cpu_features():
        pytest.skip(f"needs {level.name}")
    wanted = kernel_for("linear_int8")(*arguments())
    monkeypatch.setattr(native, "cpu_features", lambda: level.features)
    kernel = kernel_for("linear_int8")
    assert kernel(*arguments()).equal(wanted)
    assert validator(workload("linear_int8")).validate(kernel, only="saturating").status == "valid"


def test_new_smoothing_packs_the_weight_again(kernel_for):
    kernel, given = kernel_for("linear_int8"), arguments()
    kernel(*given)
    given[3].mul_(torch.rand(300) + 1)
    torch.testing.assert_close(kernel(*given), linear_int8(*given), rtol=0, atol=1e-4)


@pytest.mark.parametrize("checkpoint", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 29])
def test_a_16_bit_checkpoint_is_packed_in_half_the_bytes_until_it_is_trained(checkpoint, rows, kernel_for):
    kernel, (x, weight, *_) = kernel_for("linear"), arguments(rows)
    weight, sizes = weight.to(checkpoint).float(), []
    for _ in range(2):
        torch.testing.assert_close(kernel(x, weight, None).double(), x.double() @ weight.double().T, rtol=0, atol=1e-4)
        sizes.append(packed.report([weight]).nbytes)
        weight[-1, -1] += 1e-3 / 3
    assert sizes[0] == pytest.approx(sizes[1] / 2, rel=0.01)
