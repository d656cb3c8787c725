"""Convolutions in models. Most share a few epilogues, since each costs a build."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kexp import compiler
from kexp.kernels import aten
from kexp.kernels.conv_spec import Conv


class Net(nn.Module):
    def __init__(self, code, *layers):
        super().__init__()
        self.layers, self.code = nn.ModuleList(layers), code

    def forward(self, x):
        return self.code(x, *self.layers)


def norm(channels, kind=nn.BatchNorm2d):
    layer = kind(channels)
    for vector in (layer.weight, layer.bias, layer.running_mean):
        vector.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


def block(x, stem, first, main, second, shortcut, third):
    x = F.relu(first(stem(x)), inplace=True)
    out = second(main(x))
    out += third(shortcut(x))
    return F.relu(out)


def residual_block():
    convs = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 12, 3, 2, 1), nn.Conv2d(8, 12, 1, 2, bias=False)
    return Net(block, convs[0], norm(8), convs[1], norm(12), convs[2], norm(12))


def specs(model, x):
    found = compiler.find_regions(model.eval(), [((x,), {})])
    return [target.spec or target.label for target in compiler.targets(found.examples)]


def strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def assert_like_eager(model, eager, x):
    got, wanted = model(x), eager(x)
    assert_close(got, wanted, atol=2e-5, rtol=2e-5)
    assert strides(got) == strides(wanted)


def test_batch_norms_activations_and_residuals_become_epilogues():
    found = specs(residual_block(), torch.randn(2, 3, 9, 10))
    assert [spec.label for spec in found if not isinstance(spec, str)] == [
        "conv 3x3, 3 to 8, padding 1, then batch_norm+relu",
        "conv 1x1, 8 to 12, stride 2, no bias, then batch_norm",
        "conv 3x3, 8 to 12, stride 2, padding 1, then batch_norm+add+relu",
    ]
    assert {spec for spec in found if isinstance(spec, str)} <= {"views and copies"}


@pytest.mark.full
def test_a_residual_block_serves_other_sizes_and_follows_its_weights(accelerate):
    model = residual_block().eval()
    eager = copy.deepcopy(model)
    handle = accelerate(model, (torch.randn(2, 3, 9, 10),))
    for shape in ((2, 3, 9, 10), (1, 3, 1, 1), (3, 3, 20, 2), (1, 3, 33, 17)):
        assert_like_eager(model, eager, torch.randn(shape))
    for each in (model, eager):
        each.layers[2].weight.mul_(2)
        each.layers[3].running_var.add_(1)
    assert_like_eager(model, eager, torch.randn(2, 3, 9, 10))
    assert handle.calls == {"": 5}
    assert not handle.fallbacks
    assert_like_eager(model, eager, torch.randn(2, 3, 9, 10).contiguous(memory_format=torch.channels_last))


def then(code):
    return lambda x, layer: code(layer(x))


PLAIN = {
    "1d": (then(lambda y: y), lambda: nn.Conv1d(3, 5, 4, 3, 2), (2, 3, 17)),
    "3d": (then(lambda y: y), lambda: nn.Conv3d(3, 5, (1, 2, 3), (2, 1, 1)), (2, 3, 4, 5, 6)),
    "transposed": (then(lambda y: y), lambda: nn.ConvTranspose2d(4, 8, 3, 2, 1, 1, groups=2), (2, 4, 5, 6)),
    "from one pixel": (then(lambda y: y), lambda: nn.ConvTranspose2d(4, 5, 4), (2, 4, 1, 1)),
    "same": (then(lambda y: y), lambda: nn.Conv2d(3, 5, (2, 4), padding="same", dilation=(3, 1)), (2, 3, 7, 6)),
    "reflected": (then(lambda y: y), lambda: nn.Conv2d(3, 5, 3, padding=1, padding_mode="reflect"), (2, 3, 7, 6)),
    "padded first": (lambda x, layer: layer(F.pad(x, (0, 1, 2, 0))), lambda: nn.Conv2d(3, 5, 3, 2), (2, 3, 7, 6)),
    "padded with ones": (lambda x, layer: layer(F.pad(x, (1, 1), value=1)), lambda: nn.Conv2d(3, 5, 3), (2, 3, 7, 6)),
    "cropped": (lambda x, layer: layer(F.pad(x, (-1, 1))), lambda: nn.Conv2d(3, 5, 3), (2, 3, 7, 6)),
    "of a view": (lambda x, layer: layer(x.transpose(1, 2)[:, 1:4]), lambda: nn.Conv1d(3, 5, 3), (2, 9, 6)),
    "flattened": (then(lambda y: y.relu().view(y.size(0), -1)), lambda: nn.Conv2d(3, 5, 3), (2, 3, 7, 6)),
    "as tokens": (then(lambda y: y.flatten(2).transpose(1, 2)), lambda: nn.Conv2d(3, 5, 2, 2), (2, 3, 8, 6)),
    "gated": (then(lambda y: y * y.mean((2, 3), keepdim=True)), lambda: nn.Conv2d(3, 5, 3), (2, 3, 7, 6)),
    "joined": (lambda x, layer: torch.cat([x, layer(x)], 1), lambda: nn.Conv2d(3, 5, 3, padding=1), (2, 3, 7, 6)),
    "twice": (lambda x, layer: layer(layer(x)[:, 1:4]), lambda: nn.Conv2d(3, 5, 2), (2, 3, 7, 6)),
    "softmax": (then(lambda y: y.softmax(1)), lambda: nn.Conv2d(3, 5, 3), (2, 3, 7, 6)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", PLAIN)
def test_a_convolution_has_eagers_values_and_layout(name, accelerate):
    code, layer, shape = PLAIN[name]
    model = Net(code, layer()).eval()
    eager, x = copy.deepcopy(model), torch.randn(shape)
    assert any(isinstance(spec, Conv) for spec in specs(model, x))
    handle = accelerate(model, (x,))
    assert_like_eager(model, eager, x)
    assert_like_eager(model, eager, torch.randn(3, *shape[1:-1], shape[-1] + 3))
    assert handle.calls == {"": 2}
    assert any(label.startswith("conv") for label in handle.kernel_calls)
    for other in (x.movedim(1, -1).contiguous().movedim(-1, 1), x[:0]):
        if name == "flattened":
            with pytest.raises(RuntimeError, match=r"view size is not compatible|cannot reshape"):
                model(other)
        else:
            assert_like_eager(model, eager, other)


@pytest.mark.parametrize("side", ["input", "weight"])
def test_a_channels_last_model_gives_channels_last_results(side, accelerate):
    model, x = Net(then(lambda y: y), nn.Conv2d(3, 5, 3)).eval(), torch.randn(2, 3, 7, 6)
    if side == "weight":
        model.to(memory_format=torch.channels_last)
    given = x.contiguous(memory_format=torch.channels_last) if side == "input" else x
    eager = copy.deepcopy(model)
    handle = accelerate(model, (given,))
    assert_like_eager(model, eager, given)
    assert model(given).is_contiguous(memory_format=torch.channels_last)
    assert sum(handle.kernel_calls.values()) == 2
    for each in (model, eager):
        each.to(memory_format=torch.contiguous_format)
    assert_like_eager(model, eager, x)


class Constant(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.conv = nn.Parameter(torch.randn(1, 3, 7, 6)), nn.Conv2d(3, 5, 3)
        self.linear = nn.Linear(6, 32)

    def forward(self, x):
        return self.conv(self.image) + x, self.linear(self.image)


def test_a_weight_is_read_both_where_it_is_and_from_a_contiguous_copy(accelerate):
    model, x = Constant().eval().to(memory_format=torch.channels_last), torch.randn(1, 5, 5, 4)
    eager = copy.deepcopy(model)
    handle = accelerate(model, (x,))
    assert_close(model(x), eager(x))
    assert handle.calls == {"": 1} and len(handle.kernel_calls) == 2


@pytest.mark.parametrize("shape", [(2, 3, 2, 9), (2, 4, 7, 6)])
def test_an_input_that_does_not_fit_raises_as_in_eager(shape, accelerate):
    model = Net(then(lambda y: y), nn.Conv2d(3, 5, 3, 2))
    accelerate(model, (torch.randn(2, 3, 7, 6),))
    with pytest.raises(RuntimeError, match=r"Kernel size can't be greater|to have 3 channels"):
        model(torch.randn(shape))


@pytest.mark.parametrize("axis", [0, 2, None])
def test_a_weight_norm_is_packed_and_follows_both_its_weights(axis, accelerate):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 8, 3, groups=2), dim=axis)
    model, x = Net(then(lambda y: y), layer).eval(), torch.randn(2, 4, 9)
    eager, handle = copy.deepcopy(model), accelerate(model, (x,))
    for name in ("original0", "original1"):
        for each in (model, eager):
            getattr(each.layers[0].parametrizations.weight, name).add_(0.5)
        assert_like_eager(model, eager, x)
    assert handle.kernel_calls == {"conv 3, 4 to 8, 2 groups": 2}


@pytest.mark.parametrize("slopes", [1, 4])
def test_a_prelu_before_a_comparison_stays_in_torch(slopes):
    model = Net(then(lambda y: F.hardshrink(y, 0.1)), nn.PReLU(slopes))
    assert [getattr(spec, "label", spec) for spec in specs(model, torch.randn(2, 4, 6, 5))] == ["prelu", "hardshrink 5"]


def test_padding_by_nothing_is_folded_and_keeps_its_inputs_layout(accelerate):
    model = Net(lambda x, layer: layer(F.pad(x, (0, 0, 0, 0))), nn.Conv2d(3, 5, 1))
    x = torch.randn(2, 3, 5, 6)
    assert "pad" not in specs(model, x)
    model = Net(lambda x, layer: F.pad(x.relu(), (0, 0)), nn.Identity())
    eager = copy.deepcopy(model)
    accelerate(model, (x,))
    assert_like_eager(model, eager, x.transpose(2, 3))


def test_groups_too_narrow_for_a_vector_stay_in_torch():
    assert specs(Net(then(lambda y: y), nn.Conv2d(4, 4, 3, groups=2)), torch.randn(1, 4, 5, 5)) == ["conv2d"]


def test_a_promoted_kernel_of_another_family_is_called_with_tensors(accelerate):
    model, x = residual_block().eval(), torch.randn(2, 3, 9, 10)
    eager, convs = copy.deepcopy(model), [spec for spec in specs(model, x) if isinstance(spec, Conv)]
    handle = accelerate(model, (x,), kernels=lambda _: {spec: aten.baseline(spec.workload(4)) for spec in convs})
    assert_like_eager(model, eager, x)
    assert handle.kernel_calls == {spec.label: 1 for spec in convs}


@pytest.mark.full
def test_layers_of_different_sizes_take_turns_in_two_buffers(accelerate):
    widths = (3, 4, 9, 16, 6, 2)
    model = nn.Sequential(*(nn.Conv1d(widths[i], widths[i + 1], 1) for i in range(5))).eval()
    x = torch.randn(3, 3, 50)
    wanted, handle = model(x), accelerate(model, (torch.randn(2, 3, 20),))
    assert_close(model(x), wanted)
    assert (handle.calls, handle.scratch_bytes) == ({"": 1}, 3 * 50 * (16 + 9) * 4)
