"""Sizes other than the example's: empty, negative, broadcast, or such that eager raises."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kexp import compiler
from kexp.runtime.flat import Scratch, fresh_address


class Around(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.linear, self.code = nn.Linear(8, 8), code

    def forward(self, *args):
        return self.code(self, *args)


def rows(*leading):
    return torch.randn(*leading, 8)


def outcome(model, *args):
    try:
        return model(*args), None
    except (RuntimeError, IndexError, ZeroDivisionError) as error:
        return None, repr(error)


def assert_alike(model, eager, *args):
    ours, theirs = outcome(model, *args), outcome(eager, *args)
    assert ours[1] == theirs[1]
    assert_close(ours[0], theirs[0])


def earlier_keys(self, x):
    keys = self.linear(x)[:-1].view(1, 1, x.shape[0] - 1, 8)
    return F.scaled_dot_product_attention(x[None, None], keys, keys)


def cancelling(self, x):
    steps = x.shape[0] - 1
    return self.linear(x)[: steps * 2 // steps]


def unused(code):
    return lambda self, x: (code(self, x), self.linear(x))[1]


def caught_division(self, x):
    try:
        return self.linear(x)[: 8 // (x.shape[0] - 5)]
    except ZeroDivisionError:
        return self.linear(x)


ONE_ROW_DIFFERS = {
    "differences": lambda self, x: self.linear(x[1:] - x[:-1]).view(x.shape[0] - 1, 2, 4),
    "empty_view": lambda self, x: self.linear(x[1:].view(x.shape[0] - 1, 8)),
    "minus_one_is_inferred": lambda self, x: self.linear(x[-3:].reshape(x.shape[0] - 2, 8)),
    "no_keys": earlier_keys,
    "division_that_cancels": cancelling,
    "caught_division": caught_division,
    "unused_index": unused(lambda self, x: x[3]),
    "unused_lookup": unused(lambda self, x: F.embedding(torch.tensor([3]), x)),
    "unused_division": unused(lambda self, x: 7 // (x.shape[0] - 1)),
    "symbolic_axis": lambda self, x: torch.cat([self.linear(x)] * 2, x.shape[0] % 2 - x.shape[0] // 5),
    "symbolic_maximum": lambda self, x: self.linear(x) * torch.sym_max(x.shape[0], 3),
    "shifts": lambda self, x: self.linear(x) * ((x.shape[0] << 1) + (64 >> x.shape[0]) + (x.shape[0] & 4)),
    "integer_methods": lambda self, x: self.linear(x) * (x.shape[0].bit_length() + math.ceil(+x.shape[0])),
    "divmod": lambda self, x: self.linear(x) * sum(divmod(copy.deepcopy(x.shape[0]), 2)),
}


@pytest.mark.parametrize("name", ONE_ROW_DIFFERS)
def test_other_sizes_give_what_eager_gives(accelerate, name):
    eager = copy.deepcopy(model := Around(ONE_ROW_DIFFERS[name]))
    handle = accelerate(model, (rows(5),), rewrites=())
    assert_alike(model, eager, rows(5))
    assert handle.calls == {"": 1}
    for count in (0, 1, 2, 6):
        assert_alike(model, eager, rows(count))


@pytest.mark.parametrize("count", [0, -1, -2, 9])
def test_a_size_that_is_read_from_a_tensor_may_be_anything(accelerate, count):
    model = Around(lambda self, x, length: self.linear(x[: (n := length.item())].view(n, 8)))
    eager, handle = copy.deepcopy(model), accelerate(model, (rows(5), torch.tensor(3)))
    assert_alike(model, eager, rows(4), torch.tensor(2))
    assert handle.calls == {"": 1}
    assert_alike(model, eager, rows(4), torch.tensor(count))


@pytest.mark.parametrize("queries", [1, 70])
def test_keys_that_no_kernel_made_may_be_none(accelerate, queries):
    def code(self, x, track):
        steps = track[1:] - track[:-1]
        assert steps.shape[1] == 8
        keys = steps.view(1, 1, track.shape[0] - 1, 8)
        return F.scaled_dot_product_attention(self.linear(x)[None, None], keys, keys)

    eager = copy.deepcopy(model := Around(code))
    handle = accelerate(model, (rows(5), rows(4)))
    assert_alike(model, eager, rows(queries), rows(2))
    assert_alike(model, eager, rows(queries), rows(1))
    assert handle.calls[""] == 1


def test_bmm_does_not_broadcast(accelerate):
    model = Around(lambda self, x, y: torch.bmm(self.linear(x), y.mT))
    eager, handle = copy.deepcopy(model), accelerate(model, (rows(1, 5), rows(1, 5)))
    assert_alike(model, eager, rows(3, 4), rows(3, 2))
    assert_alike(model, eager, rows(3, 4), rows(1, 2))
    assert handle.calls[""] == 1


def test_an_axis_under_its_numpy_name_is_not_ignored(accelerate):
    model = Around(lambda self, x: self.linear(x).unbind(axis=1))
    eager, handle = copy.deepcopy(model), accelerate(model, (rows(8),))
    assert_alike(model, eager, rows(8))
    assert handle.calls == {"": 1}


def test_an_operator_of_another_library_is_not_taken_for_torchs(accelerate):
    with torch.library._scoped_library("elsewhere", "DEF") as library:
        library.define("linear(Tensor x, Tensor weight) -> Tensor")
        library.impl("linear", lambda x, weight: x @ weight, "CPU")
        model = Around(lambda self, x: torch.ops.elsewhere.linear(self.linear(x), self.linear.weight))
        eager, handle = copy.deepcopy(model), accelerate(model, (rows(2),))
        assert_alike(model, eager, rows(3))
    assert handle.calls == {"": 1}


def test_a_torch_call_whose_error_the_model_catches_is_a_graph_break():
    def code(self, x):
        try:
            return self.linear(x).view(3, -1)
        except RuntimeError:
            return self.linear(x)

    assert "view raised RuntimeError" in compiler.find_regions(Around(code).eval(), [((rows(2),), {})]).refused[""]


@pytest.mark.parametrize(
    "allocate",
    [lambda scratch: scratch.address(0, 0), lambda scratch: scratch.address(0, -32), lambda _: fresh_address(rows(0))],
)
def test_a_stored_forward_gets_no_address_for_an_empty_result(allocate):
    (scratch := Scratch()).address(0, 64)
    with pytest.raises(ValueError, match="empty"):
        allocate(scratch)
