"""Problems with convolutions: another order of summation passes, and small faults do not."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from kexp import devices
from kexp.bench import mutants, validate
from kexp.bench.validate import Validator
from kexp.records import DeviceSpec, OpSpec, Workload
from kexp.user.problem import define, problem_source, reference, work

PROBLEM = """
import torch
from torch.nn import *

class Model(Sequential):
    def __init__(self):
        super().__init__({layers})

    def forward(self, x):
        return super().forward(x){rest}

def get_inputs():
    return [torch.rand({shape})]

def get_init_inputs():
    return []
"""
PLAIN = "*(m for _ in range({}) for m in (Conv1d(4, 4, 3, padding=1), ReLU()))"
NORMED = "*(m for _ in range(24) for m in (Conv1d(4, 4, 1), BatchNorm1d(4), LeakyReLU(0.5)))"
# name: (layers, the input's shape, what follows)
PROBLEMS = {
    "pooled": ("Conv2d(3, 5, 3), BatchNorm2d(5), ReLU(), MaxPool2d(2)", (4, 3, 10, 10), ""),
    "volume": ("Conv3d(3, 4, (1, 3, 2), padding=1), AvgPool3d(2)", (4, 3, 3, 5, 7), ""),
    "transposed": ("ConvTranspose2d(6, 4, 3, 2, groups=2), Tanh(), AdaptiveAvgPool2d(1)", (4, 6, 5, 5), ""),
    "argmax": ("Conv1d(3, 21, 3), Tanh()", (4, 3, 300), ".argmax(1)"),
    "deep": (PLAIN.format(20), (2, 4, 8), ""),
    "deep_with_norms": (NORMED, (2, 4, 8), ""),
    "large_image": ("Conv2d(3, 1, 3), ReLU()", (1, 3, 1024, 1024), ""),
}


class Changed(TorchFunctionMode):
    """Runs a model with its convolutions summed one tap at a time and its norms folded, and with a fault if named."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.convolutions = fault, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.batch_norm:
            return self.folded(*args, **kwargs)
        return self.by_tap(func, *args) if func.__name__.startswith("conv") else func(*args, **kwargs or {})

    def by_tap(self, func, x, weight, bias, *rest):
        self.convolutions += 1
        if self.convolutions == 1 and self.fault == "edge":
            x = F.pad(x[..., :-1], (0, 1))
        if self.convolutions == 1 and self.fault == "tf32":
            x, weight = mutants._coarse(x), mutants._coarse(weight)
        taps = torch.eye(weight[0, 0].numel()).view(-1, *weight.shape[2:]).flip(0)
        return sum((func(x, weight * tap, None, *rest) for tap in taps), bias.view(-1, *[1] * (x.dim() - 2)))

    def folded(self, x, mean, variance, weight, bias, eps, **_):
        scale = weight / (variance + (0.9 * eps if self.fault == "eps" else eps)).sqrt()
        shift = bias - mean * (1 if self.fault == "mean" else scale)
        return (x.movedim(1, -1) * scale + shift).movedim(-1, 1)


@pytest.fixture(scope="module")
def validator_of(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("problems"), itertools.count()

    @functools.cache
    def validator(layers, shape, rest):
        (path := folder / f"{next(numbers)}.py").write_text(PROBLEM.format(layers=layers, shape=shape, rest=rest))
        source = problem_source(path, {})
        define(source).check_meaningful(torch.float32)
        return Validator(Workload(OpSpec("file", problem=source), shape), devices.make(DeviceSpec()))

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setitem(validate.MANY_CALLS, "quick", (1, 1.0))
        yield validator


def trial(validator, fault=None, only=None):
    def kernel(*arguments):
        with Changed(fault):
            return validator.op.baseline(*arguments)

    return validator.validate(kernel, only=only)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize("name", ["pooled", "volume", "transposed", "argmax", slow("deep"), slow("deep_with_norms")])
def test_another_order_of_summation_and_a_folded_norm_pass(validator_of, name):
    found = trial(validator_of(*PROBLEMS[name]))
    assert found.status == "valid", found.reason


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *itertools.product(["pooled", "volume", "transposed", "argmax"], ["edge", "tf32"]),
        ("pooled", "mean"),
        ("pooled", "eps"),
    ],
)
def test_a_small_fault_fails(validator_of, name, fault):
    assert trial(validator_of(*PROBLEMS[name]), fault).failure.kind == "value"


@pytest.mark.parametrize(("name", "fault"), [slow("deep", "edge"), slow("deep_with_norms", "eps")])
def test_amplified_weights_show_a_fault_that_fades_in_a_deep_network(validator_of, name, fault):
    validator = validator_of(*PROBLEMS[name])
    assert trial(validator, "edge", "own_inputs").status == "valid"
    assert trial(validator, fault, "other_weights_amplified").failure.kind == "value"


@pytest.mark.full
def test_a_network_whose_own_weights_lose_its_input_is_not_refused(validator_of):
    assert trial(validator_of(PLAIN.format(60), (2, 4, 8), ""), only="own_inputs").status == "valid"


@pytest.mark.full
def test_a_large_image_does_not_let_tf32_pass(validator_of):
    assert trial(validator_of(*PROBLEMS["large_image"]), "tf32", "own_inputs").failure.kind == "value"


def test_an_activation_does_not_lengthen_a_convolutions_sums():
    layers = [torch.nn.Conv1d(3, 2, 3), torch.nn.BatchNorm1d(2), torch.nn.Hardswish(), torch.nn.ReLU(inplace=True)]
    model, x = torch.nn.Sequential(*layers, torch.nn.MaxPool1d(2)).eval(), torch.randn(1, 3, 5000)
    with torch.no_grad(), work.Sums() as sums:
        out = model(x)
        assert sums.longest == 9
        out.mean(-1)
    assert sums.longest == 2499


def test_the_reference_convolves_a_large_batch_in_parts(monkeypatch):
    x, weight, sizes = torch.rand(5, 3, 8, 8), torch.rand(2, 3, 3, 3), []

    class Watched(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            sizes.extend([len(args[0])] if func is F.conv2d else [])
            return func(*args, **kwargs or {})

    monkeypatch.setattr(reference, "UNFOLDED_BYTES", 2 * 9 * x[0].double().nbytes)
    with Watched():
        [found] = reference.in_float64(F.conv2d, x, weight)
    assert sizes == [2, 2, 1]
    torch.testing.assert_close(torch.from_numpy(found), F.conv2d(x.double(), weight.double()))
