"""Derivatives of row programs, rendered as C++ and held to autograd in float64, at kinks and ties too."""

import pytest
import torch
import torch.nn.functional as F

from kexp.kernels.cpp.rows.render import Tuning, render
from kexp.kernels.rowir import trace
from kexp.kernels.rowir.differentiation import backward_of
from kexp.runtime.kernel import import_entry

PLAIN = Tuning(unroll=1, accumulators=1)


def autograd(function, arguments, upstreams):
    leaves = [x.double().requires_grad_() for x in arguments]
    with torch.enable_grad():
        return torch.autograd.grad(function(*leaves), leaves, [g.double() for g in upstreams])


def built(function, arguments, folder, tuning=PLAIN):
    outputs = function(*arguments)
    derivative = backward_of(function, range(len(arguments)), len(outputs))
    for name, text in render("module", "", trace(derivative, [*arguments, *outputs], True), tuning).items():
        (folder / name).write_text(text)
    return import_entry(folder, "kernel.py:kernel")


def assert_differentiates(kernel, function, arguments):
    """Each output in turn, so that a failure names it."""
    outputs = function(*arguments)
    for place, output in enumerate(outputs):
        upstreams = [torch.zeros_like(each) for each in outputs]
        upstreams[place] = torch.randn(output.shape, generator=torch.Generator().manual_seed(place))
        for ours, theirs in zip(kernel(*arguments, *upstreams), autograd(function, arguments, upstreams), strict=True):
            within = 1e-5 * max(float(theirs.abs().max()), 1)
            torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=within, msg=lambda m, n=place: f"{n}: {m}")


def activations(x):
    kinked = (F.relu, F.relu6, F.hardtanh, F.hardsigmoid, F.hardswish, F.leaky_relu, F.hardshrink, F.softshrink, abs)
    smooth = (F.sigmoid, F.silu, F.gelu, F.mish, F.softplus, F.logsigmoid, F.tanh, F.softsign, torch.erf, torch.erfc)
    others = (x.clamp(-1, 3), x.clamp_min(0), x.clamp_max(1), x.maximum(-x), F.threshold(x, 1, 2), x.logaddexp(-x))
    return (
        *(function(x) for function in (*kinked, *smooth, F.elu, F.selu, F.celu)),
        *others,
        *(F.gelu(x, approximate="tanh"), x.abs() ** 1.5, x * x.detach(), F.relu(x + 1, inplace=True)),
        *(x.xlogy(x * x + 1), F.binary_cross_entropy((x.abs() + 1) / 128, (x / 30).sigmoid(), reduction="none") * x),
    )


def reductions(x):
    norms = (x.norm(2, -1), x.norm(1, -1), x.norm(3, -1), x.norm(torch.inf, -1), F.normalize(x, eps=1).sum(-1))
    return (*norms, x.amax(-1), x.max(-1)[0], x.min(-1)[0], x.std(-1), x.var(-1), x.logsumexp(-1))


@pytest.mark.parametrize("function", [activations, pytest.param(reductions, marks=pytest.mark.full)])
def test_kinks_ties_and_far_values_get_pytorchs_gradient(function, tmp_path):
    points = torch.tensor([0, 0.5, 1, 3, 6, 20, 0.3, 2.2, 100, 100])
    x = torch.stack([points, -points, 0 * points, points.clamp(max=3), points.sin()])
    assert_differentiates(built(function, [x], tmp_path), function, [x])


def channels(x, weight, bias):
    return F.group_norm(x, 2, weight, bias), F.prelu(x, weight), F.instance_norm(x)


def last_axis(x, weight, bias):
    moved = F.layer_norm(x.permute(0, 2, 1), (6,), weight, bias).permute(0, 2, 1)
    return moved, F.smooth_l1_loss(x, weight[:, None].expand_as(x)), x.max()


@pytest.mark.full
@pytest.mark.parametrize("function", [channels, last_axis])
def test_broadcasts_along_any_axes_are_summed(function, tmp_path):
    generator = torch.Generator().manual_seed(0)
    arguments = [torch.randn(shape, generator=generator) for shape in ((3, 6, 7), (6,), (6,))]
    assert_differentiates(built(function, arguments, tmp_path), function, arguments)


def norm(x, weight, bias):
    return (F.layer_norm(x, x.shape[-1:], weight, bias),)


@pytest.mark.parametrize(
    "tuning",
    [
        Tuning(unroll=1, accumulators=1, overlap=True, keep=True, rows_per_task=5),
        pytest.param(Tuning(lanes=8, stream=True), marks=pytest.mark.full),
    ],
)
def test_a_weights_gradient_sums_every_row_once_however_threads_share_them(tuning, tmp_path):
    def draw(rows, width):
        return [torch.randn(shape) for shape in ((rows, width), (width,), (width,))]

    threads, kernel = torch.get_num_threads(), built(norm, draw(9, 40), tmp_path, tuning)
    torch.manual_seed(0)
    try:
        for team, shape in ((1, (131, 33)), (3, (257, 65)), (3, (2, 70001)), (5, (7, 2100))):
            torch.set_num_threads(team)
            assert_differentiates(kernel, norm, draw(*shape))
    finally:
        torch.set_num_threads(threads)
