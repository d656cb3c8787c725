"""`fits` in C answers as the one in Python does. test_kv_cache.py covers `grown`."""

import itertools
import shutil

import torch
from torch import nn

from kexp.kernels.cpp.sources import HERE
from kexp.runtime import flat, native, shortcuts


class Subclass(torch.Tensor):
    pass


def values():
    x, freed = torch.ones(2, 3), torch.ones(2, 3)
    freed.untyped_storage().resize_(0)
    with torch.inference_mode():
        unversioned = x.clone()
    yield from (x, x.t(), x[0], x[:0], torch.empty(0, 3), torch.tensor(1.0), torch.ones((1,) * 6), freed, unversioned)
    yield from (x.to(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.bool))
    yield from (
        x.to("meta"),
        x.to_sparse(),
        x._neg_view().data,
        x.as_subclass(Subclass),
        torch._efficientzerotensor(2, 3),
    )
    yield from (x.clone().requires_grad_(), nn.Parameter(x), nn.Parameter(x, False), None, 1, [x], x.numpy())


def test_fits_gives_the_same_answers(tmp_path):
    for file in ("include/host.h", "templates/shortcuts.cpp"):
        shutil.copy(HERE / file, tmp_path)
    fits = shortcuts.in_c(native.load(tmp_path / "shortcuts.cpp"))["fits"]
    dtypes, devices = (*shortcuts.DTYPES, torch.float64, torch.bool), (shortcuts.CPU, torch.device("meta"))
    for *arguments, has_gradients in itertools.product(values(), dtypes, (0, 1, 2, 6), devices, (True, False)):
        with torch.set_grad_enabled(has_gradients):
            assert fits(*arguments) == flat.fits(*arguments)
