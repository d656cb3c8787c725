"""An op that has a row kernel gets one in a model: on its own, or as a GEMM's epilogue."""

import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kexp import compiler
from kexp.bench.validate import Validator
from kexp.devices.cpu import Cpu
from kexp.kernels import aten, cpp
from kexp.records import DeviceSpec
from kexp.runtime.kernel import import_entry
from kexp.search.bundling import write_kernel


class Around(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.linear, self.norm, self.code = nn.Linear(24, 24), nn.BatchNorm1d(24), code
        self.planes = nn.BatchNorm2d(24)
        self.slope = nn.Parameter(torch.rand(24))
        for tensor in (x for norm in (self.norm, self.planes) for x in norm.state_dict().values() if x.dim()):
            tensor.uniform_(0.5, 2)

    def forward(self, x, mask):
        return self.code(self, x, mask)


def example(rows):
    x = torch.randn(rows, 24)
    x[0, :4] = torch.tensor([0.0, 0.1, -0.1, 30.0])
    return x, torch.rand(rows, 24) < 0.5


def leaky(self, x):
    return torch.where(x > 0, x, self.slope * x)


# The code, and the kernels that one call runs.
CASES = {
    "log_softmax": (lambda self, x, mask: F.log_softmax(x, dim=-1), ["log_softmax 24"]),
    "normalize": (lambda self, x, mask: F.normalize(x, dim=-1), ["normalize 24"]),
    "statistics": (
        lambda self, x, mask: (x - x.logsumexp(-1, True)) / x.std(-1, keepdim=True) + x.norm(dim=-1, keepdim=True),
        None,
    ),
    "comparison": (lambda self, x, mask: leaky(self, x), ["gt+mul+where 24"]),
    "constant": (lambda self, x, mask: torch.where((x == 0.1) | ~(x < 1e300), 7.0, x), ["eq+lt+invert+or+where 24"]),
    "mask": (lambda self, x, mask: torch.where(mask, x, -math.inf).softmax(-1), ["where+softmax 24"]),
    "masked_fill": (lambda self, x, mask: x.masked_fill(mask, -1e9).softmax(-1), ["masked_fill+softmax 24"]),
    "column mask": (lambda self, x, mask: (x * mask[0]).tanh(), ["mul+tanh 24"]),
    "returned condition": (lambda self, x, mask: F.layer_norm(x, (24,)) > 0, ["layer_norm 24"]),
    "batch_norm": (lambda self, x, mask: self.norm(x).relu(), ["batch_norm+relu 24"]),
    "comparison in an epilogue": (
        lambda self, x, mask: leaky(self, self.linear(x)),
        ["linear 24 to 24"],
    ),
    "mask in an epilogue": (
        lambda self, x, mask: torch.where(mask, self.linear(x), x),
        ["linear 24 to 24"],
    ),
    "batch_norm in an epilogue": (
        lambda self, x, mask: self.norm(self.linear(x)).relu(),
        ["linear 24 to 24"],
    ),
    "batch_norm of sequences": (
        lambda self, x, mask: (self.norm(y := x[:, :, None].repeat(1, 1, 7)) + y).relu(),
        ["batch_norm+add+relu 24x7"],
    ),
    "batch_norm of images": (
        lambda self, x, mask: self.planes(x[:, :, None, None].repeat(1, 1, 2, 3).cumprod(-1)).relu(),
        None,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_row_op_runs_in_a_kernel(accelerate, tmp_path, name):
    code, kernels = CASES[name]
    model = Around(code).eval()
    eager, handle = copy.deepcopy(model), accelerate(model, example(5))
    for rows in (5, 1, 9):
        arguments = example(rows)
        assert_close(model(*arguments), eager(*arguments))
    assert not handle.fallbacks
    assert list(handle.kernel_calls.values()) == [3] and (kernels is None or list(handle.kernel_calls) == kernels)
    forward = min(tmp_path.rglob("forwards/*.py")).read_text()
    assert not any(f"{op}(" in forward for op in ("torch.where", "F.batch_norm", ".relu"))


@pytest.mark.parametrize("name", CASES)
def test_its_kernel_passes_the_op_validator_and_a_promoted_one_can_replace_it(accelerate, tmp_path, name):
    model = Around(CASES[name][0]).eval()
    found = compiler.find_regions(model, [(example(5), {})])
    [spec] = [target.spec for target in compiler.targets(found.examples) if target.spec]
    kernel, workload = cpp.default_kernel(spec), spec.workload(9)
    loaded = import_entry(tmp_path, write_kernel(tmp_path, kernel))
    trial = Validator(workload, Cpu(DeviceSpec())).validate(loaded)
    assert trial.status == "valid", trial.reason

    eager, handle = (
        copy.deepcopy(model),
        accelerate(model, example(5), kernels=lambda _: {spec: aten.baseline(workload)}),
    )
    assert_close(model(*(arguments := example(7))), eager(*arguments))
    assert handle.kernel_calls == {spec.label.partition(", then")[0]: 1}


def test_one_batch_norm_kernel_takes_images_of_any_size(accelerate):
    model = nn.Sequential(nn.BatchNorm2d(5), nn.ReLU()).eval()
    model[0].running_mean.normal_()
    eager, handle = copy.deepcopy(model), accelerate(model, (torch.randn(2, 5, 4, 6),))
    for shape in ((2, 5, 4, 6), (1, 5, 9, 5), (3, 5, 1, 1)):
        assert_close(model(x := torch.randn(shape)), eager(x))
    assert handle.kernel_calls == {"batch_norm+relu 5x24": 3}


TIES = {
    "scaled maximum": lambda self, x, y: x.masked_fill(x * 0.3 - x.amax(-1, True) * 0.3 < 0, 0.0),
    "difference": lambda self, x, y: torch.where(x * 0.3 - y == 0, x, x + 5),
    "two tensors": lambda self, x, y: torch.where((x * 0.3 - y).relu() == y * 0, x, x + 5),
    "widened": lambda self, x, y: torch.where((x / 1000).sigmoid().float() > 0.5, 5.0, 0.0) + x,
    "shifted": lambda self, x, y: torch.where((x / 1000).sigmoid() - 0.5 > 0, x + 5, x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", TIES)
def test_a_tie_falls_on_eagers_side(accelerate, name, dtype):
    model, x = Around(TIES[name]), torch.randn(9, 24, dtype=dtype)
    wanted = model(x, x * 0.3)
    accelerate(model, (x, x * 0.3))
    assert_close(model(x, x * 0.3), wanted)


def test_without_default_kernels_a_promoted_target_is_called_although_its_neighbour_lost():
    model = Around(lambda self, x, mask: F.layer_norm(self.linear(x) + x, (24,))).eval()
    found = compiler.find_regions(model, [(example(5), {})])
    gemm, norm = (target.spec for target in compiler.targets(found.examples))
    kernels = compiler.Kernels({norm: aten.baseline(norm.workload(5))}, defaults_on=None)
    variants = json.loads(compiler.generate(found, kernels).sources["regions.json"])["variants"]
    assert gemm.epilogue and variants[0]["kernel_calls"] == {"layer_norm 24": 1}
