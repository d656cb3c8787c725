"""In-place edits of the tensors that an argument holds, as a static KV cache gets."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kexp import compiler
from kexp.runtime import edits


class Cache:
    def __init__(self):
        self.rows, self.other, self.length = torch.zeros(6, 8), torch.ones(6, 8), torch.tensor(0)


class Decoder(nn.Module):
    def __init__(self, code=None):
        super().__init__()
        self.linear, self.code = nn.Linear(8, 8), code or append

    def forward(self, x, cache):
        return self.code(self.linear(x), cache)


def append(y, cache):
    places = torch.arange(y.shape[0]) + cache.length
    cache.length.add_(y.shape[0])
    if cache.length < 4:
        cache.rows.index_copy_(0, places, y)
    if cache.length % 2:
        cache.other[places] = y
    return cache.rows.sum(0) + cache.other.sum(0), cache.rows


X = torch.linspace(-1, 1, 8)[None]


def both(accelerate, code=None):
    eager = copy.deepcopy(model := Decoder(code))
    return model, eager, accelerate(model, lambda model: model(X, Cache()))


def test_tracing_leaves_the_cache_as_one_call_does():
    (model := Decoder().eval())(X, wanted := Cache())
    found = compiler.find_regions(model, [((X, cache := Cache()), {})])
    assert not found.refused
    assert_close(vars(cache), vars(wanted), rtol=0, atol=0)


def test_rows_are_written_in_place_and_taken_back_when_a_later_guard_fails(accelerate, monkeypatch):
    (model, eager, handle), ours, theirs = both(accelerate), Cache(), Cache()
    rows, logged, close = ours.rows, [], edits.UndoLog.close

    def spy(log, undo):
        logged.append((undo, [args[-1].numel() for _, args in log.entries]))
        close(log, undo)

    monkeypatch.setattr(edits.UndoLog, "close", spy)
    for step in range(3):
        result = model(X + step, ours)
        assert_close((result, vars(ours)), (eager(X + step, theirs), vars(theirs)))
        assert result[1] is ours.rows is rows
    assert logged == [(False, [8, 8]), (True, [8]), (False, [8, 8])]
    assert handle.calls == {"": 2, "linear": 1}


def test_an_exception_leaves_what_eager_leaves(accelerate):
    def code(y, cache):
        cache.rows[cache.length[None]] = y + cache.other[0]
        cache.other.index_copy_(0, cache.length[None] + 3, y)
        cache.length += 1

    (model, eager, handle), ours, theirs = both(accelerate, code), Cache(), Cache()
    for one, cache in ((model, ours), (eager, theirs)):
        with pytest.raises(IndexError):
            for _ in range(4):
                one(X, cache)
    assert_close(vars(ours), vars(theirs))
    assert handle.calls[""] == 3


def in_inference_mode(cache, model):
    with torch.inference_mode():
        cache.length = torch.tensor(0)


@pytest.mark.filterwarnings("ignore:Use of index_put_ on expanded")
@pytest.mark.parametrize(
    "change",
    [
        lambda cache, model: setattr(cache, "other", cache.rows),
        lambda cache, model: setattr(cache, "other", torch.from_numpy(cache.rows.numpy())[1:]),
        lambda cache, model: setattr(cache, "rows", model.linear.weight.data[:6]),
        lambda cache, model: setattr(cache, "other", torch.ones(8).expand(6, 8)),
        in_inference_mode,
    ],
)
def test_a_cache_that_shares_memory_or_cannot_be_edited_falls_back(accelerate, change):
    (model, eager, handle), seen = both(accelerate), []
    for one in (model, eager):
        change(cache := Cache(), one)
        try:
            seen.append((one(X, cache), vars(cache), one.state_dict()))
        except RuntimeError:
            seen.append((vars(cache), one.state_dict()))
    assert_close(*seen)
    assert "" not in handle.calls


def test_a_cache_made_in_inference_mode_is_traced_and_served(accelerate):
    run = torch.inference_mode()(lambda model: (model(X, cache := Cache()), vars(cache)))
    eager, handle = copy.deepcopy(model := Decoder()), accelerate(model, run)
    assert_close(run(model), run(eager))
    assert handle.calls == {"": 1}


def test_values_that_were_read_before_an_edit_stay_the_old_ones(accelerate):
    def code(y, cache):
        old = cache.rows * 2
        cache.rows[:1] = y
        return (old + cache.rows).relu()

    model, eager, handle = both(accelerate, code)
    assert_close((model(X, ours := Cache()), vars(ours)), (eager(X, theirs := Cache()), vars(theirs)))
    assert handle.calls == {"": 1}


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (lambda y, cache: cache.rows[0].add_(1), "what may be a view"),
        (lambda y, cache: cache.rows.contiguous().add_(1), "what may be a view"),
        (lambda y, cache: cache.rows.t_(), "in place"),
        (lambda y, cache: cache.rows.add_(1)[0], "keeps or inspects a view"),
        (lambda y, cache: (cache.rows[0], cache.rows.add_(1)), "through a view"),
    ],
)
def test_an_edit_that_involves_a_view_is_a_graph_break(code, reason):
    (model := Decoder(code).eval())(X, wanted := Cache())
    found = compiler.find_regions(model, [((X, cache := Cache()), {})])
    assert reason in found.refused[""]
    assert_close(vars(cache), vars(wanted), rtol=0, atol=0)
