"""Functions that nobody wrote a kernel for, held to themselves in float64."""

import pytest
import torch
import torch.nn.functional as F

from kexp.kernels.cpp.rows.render import Tuning, render
from kexp.kernels.rowir import trace
from kexp.runtime.kernel import import_entry

ROWS, IMAGE, CHANNELS = (9, 37), (3, 6, 5, 7), (6,)
LABELS, PIXEL_LABELS, MASK = "labels", "pixel labels", "mask"


def gemma_rmsnorm(x, weight):
    return (x.float() * (x.float().pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + weight.float())).type_as(x)


def in_place(x):
    y = x * 2
    flat = y.view(-1)
    flat += 1
    return F.relu(y, inplace=True)


# Several outputs to a function, so that one build checks many rules.
QUICK = {
    "activations": (
        lambda x: (
            *(f(x) for f in (F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.celu, F.silu, F.mish, F.softplus)),
            *(f(x) for f in (F.hardtanh, F.hardsigmoid, F.hardswish, F.softsign, F.logsigmoid, torch.sigmoid)),
            *(f(x) for f in (torch.tanh, F.tanhshrink, F.softshrink, F.hardshrink, torch.erf, torch.sign, in_place)),
            F.softplus(x, 2, 3),
            F.threshold(x, 0.5, -2.0),
            x.clamp(-0.5, 2) ** 3,
            0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.044715 * torch.pow(x, 3.0)))),
        ),
        [ROWS],
    ),
    "over_channels": (
        lambda x: (x.softmax(1), x.log_softmax(1), x / x.norm(2, 1, True), x.sum(1), x.max(1)[0], x.logsumexp(1)),
        [IMAGE],
    ),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), [IMAGE, CHANNELS, CHANNELS]),
    "batch_norm": (lambda x, m, v, w, b: F.batch_norm(x, m, v * v, w, b), [IMAGE, *[CHANNELS] * 4]),
    "frobenius": (lambda x: x / torch.norm(x, p="fro"), [(3, 70001)]),
    "mean_cross_entropy": (F.cross_entropy, [ROWS, LABELS]),
    "masked_softmax": (lambda x, mask: (x * 0.3).masked_fill(mask, -1e9).softmax(-1), [IMAGE, MASK]),
}
MORE = {
    "gemma_rmsnorm": (gemma_rmsnorm, [ROWS, ROWS[1:]]),
    "prelu": (F.prelu, [IMAGE, CHANNELS]),
    "layer_norm_3_axes": (lambda x, w, b: F.layer_norm(x, IMAGE[1:], w, b), [IMAGE, IMAGE[1:], IMAGE[1:]]),
    "rms_over_channels": (lambda x: x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 1e-5), [IMAGE]),
    "channels_first_norm": (
        lambda x, w: (x - x.mean(1, True)) / x.std(1, keepdim=True) * w[:, None, None],
        [IMAGE, CHANNELS],
    ),
    "l1_norm": (lambda x: (x / x.abs().mean(1, keepdim=True), F.normalize(x, 1), F.normalize(x)), [ROWS]),
    "instance_norm": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), [IMAGE, CHANNELS, CHANNELS]),
    "batch_statistics": (lambda x: F.batch_norm(x, None, None, training=True), [IMAGE]),
    "batch_norm_1d": (lambda x, m, v: F.batch_norm(x, m, v * v), [ROWS, ROWS[1:], ROWS[1:]]),
    "first_axis": (lambda x: (x.mean(0), x.min(0).values, x.var(0), x.softmax(0)), [(70, 1100)]),
    "separate_axes": (lambda x: (x.amax((1, 3)), x.sum((0, 2), keepdim=True), x.mean((2, 3))), [IMAGE]),
    "whole_tensor": (lambda x: (x.sum(), x.max(), x.min(), x.std(), x - x.mean()), [(3, 70001)]),
    "regression_losses": (
        lambda a, b: (F.mse_loss(a, b), F.l1_loss(a, b), F.huber_loss(a, b, delta=0.5), F.smooth_l1_loss(a, b)),
        [ROWS, ROWS],
    ),
    "hinge": (lambda x, y: torch.clamp(1 - x * y, min=0).mean(), [ROWS, ROWS[1:]]),
    "kl_div": (lambda a, b: F.kl_div(a.softmax(-1).log(), b.softmax(-1), reduction="batchmean"), [ROWS, ROWS]),
    "cosine": (lambda a, b: (1 - F.cosine_similarity(a, b, dim=1)).mean(), [ROWS, ROWS]),
    "triplet": (F.triplet_margin_loss, [ROWS] * 3),
    "binary": (
        lambda a, b: (
            F.binary_cross_entropy_with_logits(a, b.sigmoid()),
            F.binary_cross_entropy((a / 4).sigmoid(), b.sigmoid()),
        ),
        [ROWS, ROWS],
    ),
    "weighted_classes": (lambda x, t, w: F.cross_entropy(x, t, w * w, ignore_index=2), [ROWS, LABELS, ROWS[1:]]),
    "smoothed_labels": (lambda x, t: F.cross_entropy(x, t, label_smoothing=0.1), [ROWS, LABELS]),
    "soft_labels": (lambda x, t: F.cross_entropy(x, t.softmax(1)), [ROWS, ROWS]),
    "pixel_labels": (lambda x, t: F.nll_loss(x.log_softmax(1), t, reduction="none"), [IMAGE, PIXEL_LABELS]),
    "outer_product": (lambda a, b: (a[:, None] * b).tanh(), [(9,), (37,)]),
}


def draw(kind, generator):
    if kind == LABELS:
        return torch.randint(ROWS[1], ROWS[:1], generator=generator)
    if kind == PIXEL_LABELS:
        return torch.randint(IMAGE[1], (IMAGE[0], *IMAGE[2:]), generator=generator)
    if kind == MASK:
        return torch.rand(IMAGE[0], 1, 1, IMAGE[3], generator=generator) < 0.3
    return 2 * torch.randn(kind, generator=generator) + 0.5


def compiled(function, arguments, folder, **tuning):
    for name, text in render("module", "", trace(function, arguments), Tuning(**tuning)).items():
        (folder / name).write_text(text)
    return import_entry(folder, "kernel.py:kernel")


def assert_matches(kernel, function, arguments):
    got, wanted = kernel(*arguments), function(*(x.double() if x.is_floating_point() else x for x in arguments))
    assert isinstance(got, tuple) == isinstance(wanted, tuple)
    for ours, theirs in zip(got, wanted, strict=True) if isinstance(got, tuple) else [(got, wanted)]:
        assert ours.dtype is torch.float32
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=1e-6 * float(theirs.abs().max()))


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.full) for name in MORE)])
def test_a_traced_function_gets_a_kernel_that_matches_it(name, tmp_path):
    function, kinds = (QUICK | MORE)[name]
    generator = torch.Generator().manual_seed(0)
    arguments = [draw(kind, generator) for kind in kinds]
    assert_matches(compiled(function, arguments, tmp_path, keep=True, unroll=1, accumulators=1), function, arguments)


def test_a_kernel_for_one_batch_size_serves_others_and_declines_other_channels(tmp_path):
    function, kinds = QUICK["group_norm"]
    generator = torch.Generator().manual_seed(0)
    x, *weights = [draw(kind, generator) for kind in kinds]
    kernel = compiled(function, [x, *weights], tmp_path, keep=True, unroll=1, accumulators=1)
    assert_matches(kernel, function, [draw((11, *IMAGE[1:]), generator), *weights])
    assert kernel(x[:0], *weights).shape == (0, *IMAGE[1:])
    assert kernel(x[:, :4], *(weight[:4] for weight in weights)) is NotImplemented


def test_gemma_scales_in_float32_before_it_rounds(tmp_path):
    x, weight = torch.tensor([[1.0, -1.0]]).bfloat16(), torch.full((2,), 15.8125).bfloat16()

    def scale_less_sixteen(x, weight):
        factor = 1 + weight.float()
        return (x.float() * factor - 16).type_as(x), x * factor.to(x.dtype) - 16

    kept, rounded = compiled(scale_less_sixteen, [x, weight], tmp_path)(x, weight)
    assert (kept[0, 0].item(), rounded[0, 0].item()) == (0.8125, 0.75)


def test_a_scaled_softmax_of_huge_values_stays_finite(tmp_path):
    x = torch.tensor([[3e15, 1e15, -7e14]])
    kernel = compiled(lambda x: (x * 0.3).softmax(-1), [x], tmp_path)
    assert kernel(x).tolist() == [[1, 0, 0]]


def test_a_long_sum_does_not_drift(tmp_path):
    x = torch.full((1 << 22,), 0.1)
    assert compiled(lambda x: x.mean(), [x], tmp_path)(x).item() == pytest.approx(0.1, rel=5e-7)
