"""A model's bundle of any format follows these changes, although format 1 stores no guard for them."""

import copy
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from kexp.runtime import apply
from kexp.runtime.kernel import import_entry

CHANGES = {
    "enum argument": "model.pool = Pool.MAX",
    "global tuple": "GAINS = (3.0, 1.0)",
    "class attribute": "Model.scale = 2.0",
    "helper replaced": "Helpers.squash = torch.tanh",
    "helper edited": "Helpers.squash.__code__ = (lambda x, limit: -x).__code__",
    "default": "Helpers.squash.__defaults__ = (0.1,)",
    "method of a submodule": "Head.shift = lambda self, x: x",
    "method on the instance": "model.head.shift = torch.neg",
    "environment": "patch.setenv('TRACKS_NEGATED', '1')",
    "patched torch": "patch.setattr(F, 'layer_norm', lambda x, *_: 3 * x)",
}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*/bundles")), ids=lambda path: path.parent.name)
def applied(request):
    torch.manual_seed(0)
    model = import_entry(request.param, "tracks.py:Model")().eval()
    with torch.no_grad(), apply(model, request.param / "tracks") as handle:
        yield model, handle


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed(applied, monkeypatch, name):
    (model, handle), x = applied, torch.randn(9, 32)
    before = model(x)
    assert handle.calls == {"": 1}
    names = vars(sys.modules[type(model).__module__])
    names |= {"model": model, "patch": monkeypatch}
    exec(CHANGES[name], names)
    assert_close(after := model(x), copy.deepcopy(model)(x))
    assert not torch.allclose(before, after)


def test_attention_without_keys_is_left_to_torch(applied):
    (model, handle), x = applied, torch.randn(1, 32)
    assert_close(model(x), copy.deepcopy(model)(x))
    assert "" not in handle.calls
