"""Embeddings, whose rows a flat forward copies in C."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions, self.norm = nn.Embedding(50, 24), nn.Embedding(9, 24), nn.LayerNorm(24)
        self.first = nn.Embedding(50, 5)

    def forward(self, ids, positions):
        return self.norm(self.words(ids) + self.positions(positions)), self.first(ids[:, 0]), self.first(ids[0, 0])


IDS, POSITIONS = torch.arange(21).view(3, 7) * 2, torch.arange(7).view(1, 7)


@pytest.fixture
def models(accelerate):
    eager = copy.deepcopy(model := Embeddings().eval())
    handle = accelerate(model, (IDS, POSITIONS))
    return model, eager, handle


@pytest.mark.parametrize("threads", [1, 3])
def test_any_layout_of_indices_and_of_the_table(models, threads):
    model, eager, handle = models
    torch.set_num_threads(threads)
    many = torch.randint(50, (400, 7))
    calls = [(IDS, POSITIONS), (IDS.t().contiguous().t(), IDS % 9), (IDS[:1].expand(3, 7), POSITIONS), (many, many % 9)]
    for arguments in calls:
        assert_close(model(*arguments), eager(*arguments))
    for one in (model, eager):
        one.words.weight.data = one.words.weight.data.t().contiguous().t()
        one(IDS, POSITIONS)
        one.words.weight.data[4] = 1  # which no version counts
    assert_close(model(IDS, POSITIONS), eager(IDS, POSITIONS))
    assert handle.calls == {"": 6}


@pytest.mark.parametrize("wrong", [-1, 50, 1 << 40])
def test_an_index_out_of_range_raises_as_in_eager(models, wrong):
    model, eager, handle = models
    with pytest.raises(IndexError, match="index out of range"):
        model(IDS.where(IDS != 40, wrong), POSITIONS)
    assert_close(model(IDS, POSITIONS), eager(IDS, POSITIONS))
    assert (handle.calls, handle.fallbacks) == ({"": 1}, {"IndexError in a flat forward": 1})


class Shifted(Embeddings):
    def forward(self, positions, x):
        looked_up = self.positions(positions)
        return self.norm(x.roll(1, 0) + looked_up)  # the sizes of a roll are read from its result


def test_positions_broadcast_to_a_tensor_that_is_made_after_them(accelerate):
    eager, x = copy.deepcopy(model := Shifted().eval()), torch.randn(3, 7, 24)
    handle = accelerate(model, (POSITIONS[0], x))
    for arguments in ((POSITIONS[0], x), (POSITIONS[0], x[:1]), (POSITIONS[0, :5], x[:2, :5])):
        assert_close(model(*arguments), eager(*arguments))
    assert (handle.calls, handle.fallbacks) == ({"": 3}, {})


class Placed(Embeddings):
    def forward(self, positions, x):
        return self.norm(x + self.positions(positions))


def test_positions_that_broadcast_another_way_than_was_traced_fall_back(accelerate):
    eager, x = copy.deepcopy(model := Placed().eval()), torch.randn(3, 7, 24)
    handle = accelerate(model, (POSITIONS, x))
    for arguments in ((POSITIONS, x), (IDS % 9, x), (POSITIONS[:, 3:4], x), (IDS % 9, x[:1]), (IDS % 9, x[:, :1])):
        assert_close(model(*arguments), eager(*arguments))
    assert handle.calls == {"": 2, "norm": 3}
