"""`offload` leaves only the packed weights in memory."""

import copy
import mmap
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from kexp.runtime import apply, binding, samples

X = torch.randn(2, 1024, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def served(bundle_of):
    model = nn.Sequential(nn.Linear(1024, 4096)).eval().requires_grad_(False)
    bundle = bundle_of(copy.deepcopy(model), lambda model: model(X))  # a trace shares its weights' storages
    with apply(model, bundle, strict=True) as handle:
        yield model, handle


def test_weights_are_packed_once_and_later_edits_are_followed(served, monkeypatch, tmp_path):
    (model, handle), packs, pack = served, [], binding.pack_panels
    monkeypatch.setattr(binding, "pack_panels", lambda *args: packs.append(1) or pack(*args))
    wanted = nn.functional.linear(X, model[0].weight, model[0].bias)
    handle.offload(tmp_path)
    torch.testing.assert_close(model(X), wanted)
    assert len(packs) == 1
    model[0].weight.data.zero_()
    assert model(X).equal(model[0].bias.expand(2, -1))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_guards_do_not_read_the_weights_back(served, tmp_path):
    if subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path], text=True).strip() == "tmpfs":
        pytest.skip("the temporary folder is in memory")
    model, handle = served
    handle.offload(tmp_path)
    model(X)
    files = (each for each in psutil.Process().memory_maps() if each.path.startswith(str(tmp_path)))
    [mapped] = [each for each in files if not Path(each.path).exists()]
    assert mapped.size == model[0].weight.nbytes and mapped.rss <= 2 * samples.LINES * mmap.PAGESIZE
