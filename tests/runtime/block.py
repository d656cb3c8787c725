"""An attention block with merged Q, K and V: the model of the stored format 1 bundle."""

from pathlib import Path

import torch
from torch.testing import assert_close

from kexp.runtime.kernel import import_entry

STORED = Path(__file__).parents[1] / "formats/1/bundles"
Block = import_entry(STORED, "model.py:Model")
X = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0))


def make(seed=0):
    torch.manual_seed(seed)
    return Block().eval().requires_grad_(False)


def assert_like(model, eager):
    assert_close(model(X), eager(X), rtol=1e-4, atol=1e-4, equal_nan=True)
