"""Generated convolutions: through the validator, on random geometries, and on many threads."""

import dataclasses
import random

import pytest
import torch
from torch.testing import assert_close

from kexp import ops
from kexp.errors import KexpError
from kexp.kernels import FAMILIES
from kexp.kernels.conv_spec import Conv
from kexp.kernels.family import Request
from kexp.kernels.formula import Formula, Operation
from kexp.ops.conv import conv
from kexp.records import Case, DeviceSpec, OpSpec, Workload
from kexp.runtime import isa, native

full = pytest.mark.full


def with_options(workload, **options):
    return dataclasses.replace(workload, op=OpSpec(workload.op.name, workload.op.options | options))


def assert_covers_all(trial):
    assert (trial.status, trial.not_covered) == ("valid", ()), trial.reason


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("conv", "float32"),
        ("conv_transpose", "float32"),
        pytest.param("conv", "bfloat16", marks=full),
        pytest.param("conv_transpose", "float16", marks=full),
    ],
)
def test_first_candidate_passes_every_case(name, dtype, workload, kernel_for, validator):
    assert_covers_all(validator(workload(name, dtype)).validate(kernel_for(name, dtype)))


@full
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_a_depthwise_kernel_passes_its_own_cases_and_declines_the_rest(name, workload, propose, load, validator):
    depthwise = with_options(workload(name), out_channels=32, groups=32)
    trial = validator(depthwise).validate(load(propose(depthwise)[0]))
    assert trial.status == "valid", trial.reason
    assert "stem_first" in trial.not_covered
    assert not [case for case in trial.not_covered if case.startswith("depthwise")]


@full
@pytest.mark.skipif("avx2" not in native.cpu_features(), reason="the level is x86's")
def test_narrower_vectors_pass(monkeypatch, workload, kernel_for, validator):
    monkeypatch.setattr(native, "cpu_features", lambda: isa.AVX2.features)
    assert_covers_all(validator(workload("conv")).validate(kernel_for("conv")))


@full
def test_an_epilogue_passes_at_every_width(workload, propose, load, validator):
    operations = [("mul", "element0", "column1"), ("add", "value0", "element2"), ("relu", "value1")]
    calls = tuple(Operation(f"torch.{name}", tuple(args), ()) for name, *args in operations)
    formula = Formula((("element", "float32"), ("column", "float32"), ("element", "float32")), calls, ("value2",), 64)
    fused = dataclasses.replace(Conv.of(workload("conv")), epilogue=formula).workload(100)
    assert_covers_all(validator(fused).validate(load(propose(fused)[0])))


@pytest.mark.parametrize("name", ["conv", pytest.param("conv_transpose", marks=full)])
def test_vendor_implementations_pass(name, workload, load, validator):
    candidates, check = FAMILIES["torch"][0](Request(workload(name), DeviceSpec(), 8)), validator(workload(name))
    assert {check.validate(load(candidate)).status for candidate in candidates} == {"valid"}


def random_workload(name, rng, is_depthwise):
    rank, groups = rng.randint(1, 3), rng.choice((1, 1, 1, 2, 3))

    def each(*choices):
        return [rng.choice(choices) for _ in range(rank)]

    options = {"kernel": each(1, 2, 3, 3, 5), "stride": each(1, 1, 2, 3), "dilation": each(1, 1, 1, 2, 3)}
    if rng.random() < 0.3:  # for Winograd
        options = {"kernel": 3, "stride": 1, "dilation": 1}
    options |= {"padding": each(0, 1, 1, 4), "out_channels": groups * rng.randint(1, 70), "groups": groups}
    options |= {"output_padding": each(0, 0, 1)} if name == "conv_transpose" else {}
    options |= {"has_bias": rng.random() < 0.5, "channels_last": rng.random() < 0.5}
    size = (rng.randint(1, {1: 900, 2: 40, 3: 9}[rank]) for _ in range(rank))
    channels = groups * rng.choice((1, 3, 7, 16, 35))
    if is_depthwise:
        channels = rng.choice((2, 16, 35, 144))
        options |= {"out_channels": channels, "groups": channels, "kernel": each(2, 3, 3, 5, 7)}
    return Workload(OpSpec(name, options), (rng.randint(1, 3), channels, *size))


@pytest.mark.parametrize(("name", "is_depthwise"), [("conv", False), ("conv_transpose", False), ("conv", True)])
def test_random_geometries_agree_with_torch_on_any_number_of_threads(name, is_depthwise, workload, propose, load):
    groups = {"out_channels": 32, "groups": 32} if is_depthwise else {}
    kernel, rng, tried = load(propose(with_options(workload(name), **groups))[0]), random.Random(0), 0
    while tried < 60:
        drawn = random_workload(name, rng, is_depthwise)
        try:
            arguments = ops.sample_arguments(drawn, Case("random", drawn.shape, seed=tried))
        except KexpError:
            continue
        alone, tried = kernel(*arguments), tried + 1
        assert_close(alone, ops.load(drawn.op).baseline(*arguments), atol=2e-5, rtol=2e-5, msg=str(drawn))
        torch.set_num_threads(rng.choice((3, 7, 64)))
        assert kernel(*arguments).equal(alone), drawn
        torch.set_num_threads(1)


def test_an_infinite_pixel_stays_infinite_where_winograd_would_give_nan(kernel_for):
    x, weight = torch.randn(1, 16, 12, 12), torch.randn(16, 16, 3, 3)
    x[0, 3, 5, 6] = torch.inf
    arguments = x, weight, None, (1, 1), (1, 1), (1, 1), 1, False
    out = kernel_for("conv")(*arguments)
    assert out.isinf().sum() == 16 * 9
    assert_close(out, conv(*arguments), atol=1e-4, rtol=1e-4)


def test_what_a_causal_mask_hides_has_no_effect(kernel_for):
    x, weight, kernel = torch.randn(1, 16, 16, 16), torch.randn(16, 16, 3, 3), kernel_for("conv")
    weight[:, :, 2] = 0
    before = kernel(x, weight, None, (1, 1), (1, 1), (1, 1), 1, False)
    x[:, :, 9:] = 1e9
    assert kernel(x, weight, None, (1, 1), (1, 1), (1, 1), 1, False)[:, :, :9].equal(before[:, :, :9])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 5}, "it must divide 32 channels"),
        ({"kernel": [3, 3, 3]}, "a list of 2"),
        ({"stride": 0}, "1 or more"),
        ({"kernel": 16}, "leaves no output"),
    ],
)
def test_a_geometry_that_torch_refuses_is_named(options, message, workload):
    with pytest.raises(KexpError, match=message):
        ops.counts(with_options(workload("conv"), **options))
