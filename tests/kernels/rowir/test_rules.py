"""Views and the rarer operators, rendered as C++ and held to PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F

from kexp.kernels.cpp.rows.render import Tuning, render
from kexp.kernels.rowir import trace
from kexp.runtime.kernel import import_entry


def built(function, arguments, folder):
    for name, text in render("module", "", trace(function, arguments), Tuning(unroll=1, accumulators=1)).items():
        (folder / name).write_text(text)
    return import_entry(folder, "kernel.py:kernel")


def views(x, weight):
    return (
        F.layer_norm(x.permute(0, 2, 3, 1), (6,), weight).permute(0, 3, 1, 2),
        x.permute(2, 0, 3, 1).amax((0, 1)).T,
        F.glu(x, 1),
    )


def rarer(x, weight):
    rows, signs = x.view(-1, 6), weight.sign()
    return (
        *(F.rrelu(x), torch.erfc(x), x.abs() ** -1.7, 3**x, torch.logaddexp(x, x * x), x.norm(3, -1), x[:, :, -1]),
        *torch.std_mean(x, -1),
        *torch.aminmax(x, dim=-1),
        F.hinge_embedding_loss(rows, signs),
    )


@pytest.mark.parametrize("function", [views, pytest.param(rarer, marks=pytest.mark.full)])  # a build each
def test_the_kernel_matches_pytorch(function, tmp_path):
    generator = torch.Generator().manual_seed(0)
    arguments = [torch.randn(shape, generator=generator) for shape in ((3, 6, 4, 7), (6,))]
    got = built(function, arguments, tmp_path)(*arguments)
    for ours, theirs in zip(got, function(*(x.double() for x in arguments)), strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=1e-6 * float(theirs.abs().max()))


def moments(x, y):
    return (*torch.std_mean(x.abs(), -1), x.var(-1), x.std(-1), x.norm(-2, -1), F.cosine_similarity(x, y))


def moments_across_rows(x, y):
    return x.std(), x.var(), x.std(0), torch.dist(x, y), x.abs().mean()


def elementwise(x, y):
    powers = (x**-3, x**-8, x.abs() ** -1.5, x**3)
    scaled = (torch.addcmul(x.abs(), x, x, value=1e-20), torch.addcdiv(x.abs(), x.abs(), x * 0 + 1e-9, value=1e-20))
    return (*powers, *scaled, torch.lerp(x, y.sign(), 1.0), x.erfc(), F.softplus(x), F.silu(x), x.logaddexp(x))


@pytest.mark.parametrize("function", [moments, elementwise, pytest.param(moments_across_rows, marks=pytest.mark.full)])
def test_no_intermediate_leaves_the_range_of_float32_where_eager_is_right(function, tmp_path):
    x, y = torch.randn(2, 8, 67, generator=torch.Generator().manual_seed(0)).clamp(-3, 3)
    kernel = built(function, [x, y], tmp_path)
    for scale in (10.0**power for power in range(-38, 39)):
        arguments = x * scale, y * scale
        answers = zip(kernel(*arguments), function(*arguments), function(*(x.double() for x in arguments)), strict=True)
        for place, (ours, eager, exact) in enumerate(answers):
            size = 1e-38 + (exact.abs() if function is elementwise else exact.abs().max())
            eager_is_right = (eager - exact).abs() < 2e-6 * size
            assert ((ours - exact).abs() < 2e-5 * size)[eager_is_right].all(), (place, scale)


def spreads(x):
    return x.std(-1), x.var(-1)


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1.3e-6), (torch.bfloat16, 1.6e-2)])  # torch's defaults
def test_each_row_has_eagers_spread_whatever_its_size(dtype, rtol, tmp_path):
    x = torch.randn(1021, generator=torch.Generator().manual_seed(0))
    scaled = [x * scale for scale in (1e-30, 1e-19, 1, 1e19, 1e30)]
    constant = [torch.full_like(x, value) for value in (0, 0.1, 1.1e30, 3.3e33, 3e38)]
    special = [x.index_fill(0, torch.tensor(5), value) for value in (3e20, torch.inf, torch.nan)]
    rows = torch.stack([*scaled, *constant, *special, x + 1e4]).to(dtype)
    for ours, eager in zip(built(spreads, [rows], tmp_path)(rows), spreads(rows), strict=True):
        torch.testing.assert_close(ours, eager, rtol=rtol, atol=0, equal_nan=True)
