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
