"""Pooling, group norm and reductions along any axis get kernels in a model, in the layout that they are handed."""

import copy
import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kexp import compiler
from kexp.bench import validate
from kexp.compiler.capture.strides import EagerStrides
from kexp.devices.cpu import Cpu
from kexp.kernels import aten, cpp
from kexp.kernels.layer_specs import LayerSpec
from kexp.kernels.spec import spec_of
from kexp.models import extraction
from kexp.records import DeviceSpec
from kexp.runtime.kernel import import_entry
from kexp.search.bundling import write_kernel
from kexp.workflows.config.defaults import configure
from kexp.workflows.config.schema import OptimizeConfig
from kexp.workflows.config.workloads import workloads

full = pytest.mark.full
CONV = "conv 3x3, 6 to 6, padding 1"


class Around(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.conv, self.norm, self.prelu, self.code = (
            nn.Conv2d(6, 6, 3, padding=1),
            nn.GroupNorm(2, 6),
            nn.PReLU(6),
            code,
        )
        self.linear, self.shift = nn.Linear(6, 6), nn.Parameter(torch.randn(6, 1, 1))
        for tensor in (self.norm.weight, self.norm.bias, self.prelu.weight):
            nn.init.normal_(tensor)

    def forward(self, x):
        return self.code(self, x)


# The code, and the kernels that one call runs.
CASES = {
    "max pool": (
        lambda self, x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        ["max pool 3x3, stride 2x2, padding 1x1, ceil mode"],
    ),
    "pools after a convolution": (
        lambda self, x: F.adaptive_avg_pool2d(F.max_pool2d(self.conv(x), 2), 1).flatten(1),
        [CONV, "max pool 2x2, channels last", "avg pool to 1x1, channels last"],
    ),
    "pools of other ranks": (
        lambda self, x: (
            F.avg_pool1d(x.flatten(2), 4, 3, 2, True, False),
            F.adaptive_max_pool3d(x[:, None], (2, 3, 4)),
        ),
        ["avg pool 4, stride 3, padding 2, ceil mode, padding not counted", "max pool to 2x3x4"],
    ),
    "group norm and a residual": (
        lambda self, x: F.silu(self.norm(x)) + x,
        ["group norm 6 in 2, eps 1e-05, then silu+add"],
    ),
    "group norm after a convolution": (
        lambda self, x: (self.prelu(self.norm(self.conv(x))) + self.shift).mean((2, 3)),
        [CONV, "group norm 6 in 2, eps 1e-05, channels last, then prelu+add", "mean over an axis"],
    ),
    "instance norm of sequences": (
        lambda self, x: F.instance_norm(self.linear(x.flatten(2).mT).mT),
        ["linear 6 to 6", "group norm 6 in 6, eps 1e-05, channels last"],
    ),
    "over channels": (
        lambda self, x: self.conv(x).min(1, keepdim=True)[0].tanh(),
        [CONV, "amin+tanh 6"],
    ),
    "values and indices": (
        lambda self, x: (*torch.max(x.round(), dim=2), self.conv(x).mean(2).argmax(1, keepdim=True)),
        ["amax over an axis", "argmax over an axis", CONV, "mean over an axis"],
    ),
    "cumsum": (lambda self, x: (x.cumsum(-1), self.conv(x).cumsum(2)), ["cumsum", CONV]),
    "to a single number": (lambda self, x: x.flatten().round().min(0).indices, ["argmin over an axis"]),
    "axes that are apart": (lambda self, x: self.conv(x).sum((0, 3)), [CONV]),
}
NAMES = [pytest.param(name, marks=[] if name == "max pool" else [full]) for name in CASES]


@pytest.mark.parametrize("name", NAMES)
def test_one_forward_gives_eagers_values_and_strides_at_any_size(accelerate, name):
    code, kernels = CASES[name]
    model = Around(code).eval()
    eager, handle = copy.deepcopy(model), accelerate(model, (torch.randn(2, 6, 9, 8),))
    for shape in ((2, 6, 9, 8), (3, 6, 4, 21), (5, 6, 7, 7)):
        x = torch.randn(shape)
        x[1, 2, 3, 4] = math.nan
        assert_close(model(x), eager(x), equal_nan=True, check_stride=name != "values and indices")
    assert handle.calls == {"": 3} and sorted(handle.kernel_calls) == sorted(kernels)


@full
@pytest.mark.parametrize("name", CASES)
def test_its_kernels_pass_the_validator_and_promoted_ones_can_replace_them(accelerate, tmp_path, monkeypatch, name):
    monkeypatch.setitem(validate.MANY_CALLS, "quick", (3, 1.0))
    model, x = Around(CASES[name][0]).eval(), torch.randn(2, 6, 9, 8)
    found = compiler.find_regions(model, [((x,), {})])
    specs = [target.spec for target in compiler.targets(found.examples) if isinstance(target.spec, LayerSpec)]
    for spec in specs:
        workload = spec.workload(9)
        assert spec_of(workload)[0] == spec
        kernel = import_entry(tmp_path, write_kernel(tmp_path, cpp.default_kernel(spec)))
        trial = validate.Validator(workload, Cpu(DeviceSpec())).validate(kernel)
        assert (trial.status, trial.not_covered) == ("valid", ()), trial.reason
    wanted = model(x)
    handle = accelerate(model, (x,), kernels=lambda _: {spec: aten.baseline(spec.workload(9)) for spec in specs})
    assert_close(model(x), wanted)
    assert handle.calls == {"": 1} and {spec.label for spec in specs} <= set(handle.kernel_calls)


@full
@pytest.mark.parametrize("name", CASES)
def test_a_saved_target_is_searched_as_the_spec_that_the_model_calls(tmp_path, name):
    found = compiler.find_regions(Around(CASES[name][0]).eval(), [((torch.randn(2, 6, 9, 8),), {})])
    for target in (each for each in compiler.targets(found.examples) if isinstance(each.spec, LayerSpec)):
        op, _ = extraction._save(target, shape := next(iter(target.arguments)), 0, path := tmp_path / "target.pt")
        [workload] = workloads(configure(OptimizeConfig, {"op": op, "op.inputs": str(path), "device": "cpu"}))
        assert spec_of(workload) == (target.spec, shape)


@full
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_channels_last_result_is_made_contiguous_without_torch(accelerate, tmp_path, dtype):
    model = Around(lambda self, x: (x.cumsum(2), x.argmax(3), F.max_pool2d(x, 2).flatten(1).cumsum(1)))
    x, other = (torch.randint(-1, 2, shape).to(dtype).movedim(-1, 1) for shape in ((2, 4, 5, 3), (3, 67, 5, 131)))
    wanted, handle = model(other), accelerate(model, (x,))
    assert_close(model(other), wanted, rtol=0, atol=0, check_stride=True)
    assert handle.calls == {"": 1} and min(tmp_path.rglob("forwards/*.py")).read_text().count("run_transpose(") == 3


@full
@pytest.mark.parametrize(
    ("dtype", "side", "kernels"),
    [(torch.bfloat16, 5, {"bmm": 3}), (torch.float32, 5, {}), (torch.float32, 33, {"bmm": 3})],
)
def test_a_matmul_of_two_activations_gets_a_kernel_unless_it_is_narrow_in_float32(accelerate, dtype, side, kernels):
    model = Around(lambda self, x: (x @ x.mT, x.mT @ x, x @ x[0, 0].T))
    x = torch.randint(-3, 4, (3, 2, side, side + 2)).to(dtype)  # its sums are exact
    wanted, handle = model(x), accelerate(model, (x[:2, :, :-1].clone(),))
    assert_close(model(x), wanted, rtol=0, atol=0, check_stride=True)
    assert handle.kernel_calls == kernels


@full
@pytest.mark.parametrize(
    ("code", "shape"),
    [
        (lambda self, x: F.max_pool2d(x, 3).sum(1), (2, 6, 2, 8)),
        (lambda self, x: F.avg_pool3d(x[:, None], 3, padding=1).sum(1), (2, 6, 2, 8)),
        (lambda self, x: F.instance_norm(self.norm(x)), (2, 6, 1, 1)),
        (lambda self, x: F.group_norm(self.norm(x), 6), (1, 6, 1, 1)),
    ],
)
def test_a_size_that_torch_refuses_still_raises(accelerate, code, shape):
    handle = accelerate(model := Around(code), (x := torch.randn(2, 6, 9, 8),))
    model(x)
    assert handle.calls == {"": 1}
    with pytest.raises((RuntimeError, ValueError)):
        model(torch.randn(shape))


def test_a_window_as_large_as_a_dynamic_size_leaves_that_size_dynamic():
    model = Around(lambda self, x: F.max_pool1d(x, x.size(2))).eval()
    [region] = compiler.find_regions(model, [((torch.randn(2, 6, 9),), {})]).regions
    assert not region.traces[0].known


@full
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_predicted_strides_are_eagers(monkeypatch, rank):
    """A prediction that the example contradicts is dropped, but an example with sizes of 1 could not contradict it."""
    fits, verdicts = EagerStrides._fits_example, []
    monkeypatch.setattr(EagerStrides, "_fits_example", lambda *args: verdicts.append(fits(*args)) or verdicts[-1])
    pools = [getattr(F, f"{kind}_pool{rank}d") for kind in ("max", "avg", "adaptive_max", "adaptive_avg")]
    calls = [
        *(lambda x, pool=pool: pool(x, 2) for pool in pools),
        *(functools.partial(call, dim=-1) for call in (torch.max, torch.argmin, torch.cumsum, torch.logsumexp)),
        *(lambda x: F.group_norm(x, 2), F.instance_norm, lambda x: F.prelu(x, torch.ones(6))),
    ]
    x = torch.randn(2, 6, *(4, 5, 7)[:rank])
    for order, call in itertools.product(itertools.permutations(range(1, rank + 2)), calls):
        strided = torch.empty_permuted(x.shape, (0, *order)).copy_(x)
        model = Around(lambda self, x, call=call: call(x[:, :6] * torch.ones(6, *[1] * rank))).eval()
        compiler.find_regions(model, [((strided,), {})])
    assert verdicts and all(verdicts)
