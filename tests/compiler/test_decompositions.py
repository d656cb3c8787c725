"""Losses, whole-tensor reductions and a layer norm over several axes become row kernels on large tensors."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kexp import compiler

LARGE = (256, 300)


class Of(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code, self.norm = code, nn.LayerNorm((3, 100))
        for tensor in self.norm.parameters():
            nn.init.normal_(tensor)

    def forward(self, x, y):
        return self.code(self, x, y)


DECOMPOSED = {
    "mean": lambda self, x, y: torch.mean((x - y) ** 2),
    "sum": lambda self, x, y: (x * y).abs().sum(),
    "frobenius": lambda self, x, y: x / torch.norm(x, p="fro"),
    "taxicab": lambda self, x, y: (x + y).norm(1),
    "l1": lambda self, x, y: F.l1_loss(x, y, reduction="sum"),
    "mse": lambda self, x, y: F.mse_loss(x, y),
    "huber": lambda self, x, y: F.huber_loss(x, y, delta=1.5),
    "smooth l1": lambda self, x, y: F.smooth_l1_loss(x, y, beta=0.5),
    "smooth l1, tiny": lambda self, x, y: F.smooth_l1_loss(x * 1e-20, y * 1e-20, beta=1e-28) * 1e20,
    "kl": lambda self, x, y: F.kl_div(x, y.relu(), reduction="batchmean"),
    "triplet": lambda self, x, y: F.triplet_margin_loss(x, y, -y, margin=0.7),
    "cross entropy": lambda self, x, y: F.cross_entropy(x, y[:, :3].argmax(1), ignore_index=1),
    "layer norm": lambda self, x, y: self.norm(x.view(-1, 3, 100)).relu_(),
}
KEPT = {
    "in float64": lambda self, x, y: x.sum(dtype=torch.float64),
    "another order": lambda self, x, y: x.norm(p=math.inf),
    "no reduction": lambda self, x, y: F.mse_loss(x, y, reduction="none"),
    "a beta of 0": lambda self, x, y: F.smooth_l1_loss(x, y, beta=0.0),
    "a beta that is 0 in float32": lambda self, x, y: F.smooth_l1_loss(x, y, beta=1e-50),
    "a log target": lambda self, x, y: F.kl_div(x, y, reduction="sum", log_target=True),
    "swapped": lambda self, x, y: F.triplet_margin_loss(x, y, x, swap=True),
    "probabilities": lambda self, x, y: F.cross_entropy(x, y),
}


def kernels_of(code, shape):
    found = compiler.find_regions(Of(code).eval(), [((torch.randn(shape), torch.randn(shape)), {})])
    assert not found.refused
    return [target.spec for target in compiler.targets(found.examples) if target.spec]


@pytest.mark.parametrize("name", [pytest.param(x, marks=[] if x == "huber" else pytest.mark.full) for x in DECOMPOSED])
def test_it_agrees_with_eager_at_any_size_and_on_values_that_are_not_finite(accelerate, name):
    model = Of(DECOMPOSED[name])
    calls = [(torch.randn(rows, 300), torch.randn(rows, 300)) for rows in (256, 7, 9, 11)]
    calls[2][0][3, 4], calls[3][0][3, 4] = math.inf, math.nan
    wanted, handle = [model(*call) for call in calls], accelerate(model, calls[0])
    assert_close([model(*call) for call in calls], wanted, rtol=2e-5, atol=1e-5, equal_nan=True, check_stride=True)
    assert handle.calls == {"": len(calls)} and handle.kernel_calls


def test_an_l1_loss_keeps_its_weight(accelerate):
    model = Of(lambda self, x, y: F.l1_loss(x.relu() * 2, y, weight=y.abs()))
    x, y = torch.randn(LARGE), torch.randn(LARGE)
    wanted, handle = model(x, y), accelerate(model, (x, y))
    assert_close(model(x, y), wanted)
    assert handle.calls == {"": 1}


@pytest.mark.parametrize("name", KEPT)
def test_other_options_stay_with_torch(name):
    assert not kernels_of(KEPT[name], LARGE)


def test_a_small_tensor_stays_with_torch():
    assert kernels_of(DECOMPOSED["mse"], LARGE) and not kernels_of(DECOMPOSED["mse"], (8, 300))
