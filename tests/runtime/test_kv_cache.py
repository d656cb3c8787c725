"""A KV cache grows in place, and its owner can tell only by the strides."""

import copy
import io
import itertools
import mmap
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kexp import compiler
from kexp.runtime import apply, flat, kv_cache

LONG = kv_cache.MIN_BYTES // (2 * 2 * 8 * 4) + 10  # tokens


class Cache:
    def __init__(self, length):
        generator = torch.Generator().manual_seed(0)
        self.keys, self.values = (torch.randn(2, 2, length, 8, generator=generator) for _ in range(2))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))

    def heads(self, x):
        return (f(x).unflatten(-1, (2, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))

    def forward(self, x, cache):
        q, k, v = self.heads(x)
        cache.keys, cache.values = torch.cat([cache.keys, k], 2), torch.cat([cache.values, v], 2)
        return F.scaled_dot_product_attention(q, cache.keys, cache.values)


def step(model, cache, seed=0, tokens=1):
    return model(torch.randn(2, tokens, 16, generator=torch.Generator().manual_seed(seed)), cache)


def address(cache):
    return cache.keys.data_ptr()


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def growing(tmp_path_factory):
    found = compiler.find_regions(Attention().eval(), [lambda model: step(model, Cache(3), tokens=2)])
    compiler.write_bundle(folder := tmp_path_factory.mktemp("bundle"), compiler.generate(found), {})
    return folder


@pytest.fixture
def model(growing):
    apply(model := Attention().eval(), growing, strict=True)
    return model


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_long_cache_is_copied_only_when_its_room_runs_out(model, mode):
    eager, ours, theirs, moves = Attention(), Cache(LONG), Cache(LONG), 0
    with mode():
        for seed in range(60):
            before = address(ours)
            assert_close(step(model, ours, seed, 1 + seed % 3), step(eager, theirs, seed, 1 + seed % 3))
            moves += address(ours) != before
    assert_close(vars(ours), vars(theirs))
    assert (moves, ours.keys.is_inference(), ours.keys._base) == (2, theirs.keys.is_inference(), None)


def test_a_short_cache_keeps_eagers_strides(model):
    step(model, cache := Cache(LONG // 2))
    assert cache.keys.is_contiguous()


def with_autograd(cache):
    with torch.enable_grad():
        weight = torch.ones((), requires_grad=True)
        product = (cache.keys * weight).sum()
    return lambda: torch.autograd.grad(product, weight)[0] / 1000


def from_storage(cache):
    storage, layout = cache.keys.untyped_storage(), (0, cache.keys.shape, cache.keys.stride())
    return lambda: torch.empty(0).set_(storage, *layout)


def on_foreign_memory(cache):
    memory, layout = mmap.mmap(-1, cache.keys.untyped_storage().nbytes()), (cache.keys.shape, cache.keys.stride())

    def view():
        return torch.frombuffer(memory, dtype=torch.float32).as_strided(*layout).detach()

    cache.keys = view().copy_(cache.keys)
    return view


def holding(take, show=lambda kept: kept):
    return lambda cache: lambda kept=take(cache): show(kept)  # noqa: B008


KEEPERS = {  # each takes hold of a cache's keys, and returns a function that reads them later
    "tensor": holding(lambda cache: cache.keys),
    "view": holding(lambda cache: cache.keys[:, :, -2:]),
    "data": holding(lambda cache: cache.keys.data),
    "array": holding(lambda cache: cache.keys.numpy(), torch.from_numpy),
    "capsule": holding(lambda cache: torch.to_dlpack(cache.keys), torch.from_dlpack),
    "shallow copy": holding(copy.copy, lambda kept: kept.keys),
    "autograd": with_autograd,
    "storage": from_storage,
    "foreign memory": on_foreign_memory,
}


def after_steps(model, count):
    """The first step copies the cache, the second appends in Python, and later ones in C."""
    cache = Cache(LONG)
    for _ in range(count):
        step(model, cache)
    return cache


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_usual_step_checks_and_grows_the_cache_in_c(model, monkeypatch, mode):
    with mode():
        cache = after_steps(model, 2)
        monkeypatch.setattr(flat, "is_plain", None)
        monkeypatch.setattr(kv_cache, "_holders", None)
        for _ in range(3):
            step(model, cache)
    assert cache.keys.shape[2] == LONG + 5


@pytest.mark.parametrize("modes", list(itertools.permutations([torch.no_grad, torch.inference_mode])))
def test_a_grown_cache_is_an_inference_tensor_only_in_inference_mode(model, modes):
    with modes[0]():
        cache = after_steps(model, 3)
    with modes[1]():
        step(model, cache)
    assert cache.keys.is_inference() is (modes[1] is torch.inference_mode)


@pytest.mark.parametrize("earlier", [1, 3])
@pytest.mark.parametrize("name", KEEPERS)
def test_what_the_caller_kept_does_not_see_later_steps_or_edits(model, name, earlier):
    seen = []
    for one in (model, Attention()):
        cache = after_steps(one, earlier)
        read = KEEPERS[name](cache)
        step(one, cache, 1)
        cache.keys.add_(1)
        seen.append((step(one, cache, 2), vars(cache), read()))
    assert_close(*seen)


def test_memory_that_another_process_may_see_is_not_appended_to(model):
    cache = after_steps(model, 3)
    shared = cache.keys.share_memory_().data_ptr()
    step(model, cache)
    assert address(cache) != shared and not cache.keys.is_shared()


def changed(change):
    def fork(cache):
        other = copy.copy(cache)
        other.keys, other.values = change(cache.keys), change(cache.values)
        return other

    return fork


def saved(cache):
    torch.save(cache, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "fork",
    [
        copy.copy,
        copy.deepcopy,
        saved,
        lambda cache: pickle.loads(pickle.dumps(cache)),
        changed(lambda x: x[:, :, :-3]),
        changed(lambda x: x[:, :, 3:]),
        changed(lambda x: x[:1].expand_as(x)),
        changed(lambda x: x.index_select(0, torch.tensor([1, 1]))),
    ],
)
@pytest.mark.parametrize("keeps_first", [True, False])
def test_two_continuations_of_one_cache_stay_apart(model, fork, keeps_first):
    seen = []
    for one in (model, Attention()):
        cache = after_steps(one, 3)
        caches = [cache, fork(cache)][not keeps_first :]
        del cache
        results = [step(one, caches[seed % len(caches)], seed) for seed in range(1, 6)]
        seen.append((results, list(map(vars, caches))))
    assert_close(*seen)


def test_the_room_for_later_tokens_holds_zeros(model):
    torch.full((2, 2, LONG * 9 // 8 + 33, 8), 7.0)  # freed at once, for the cache to get
    step(model, cache := Cache(LONG))
    whole = torch.empty(0).set_(cache.keys.untyped_storage())
    assert whole.numel() > cache.keys.numel() == whole.count_nonzero()


class InLists(Attention):
    def forward(self, x, caches, mask):
        q, k, v = self.heads(x)
        for cache, new in zip(caches, (k, v), strict=True):
            cache[0] = torch.cat([cache[0], new], 2)
        y = F.scaled_dot_product_attention(q, caches[0][0], caches[1][0])
        return y if mask.all() else -y


def test_a_guard_that_fails_after_the_append_leaves_one_token_more(bundle_of):
    def run(model, masks):
        caches, x = [[tensor] for tensor in vars(Cache(LONG)).values()], torch.ones(2, 1, 16)
        steps = [
            (model(x + seed, caches, torch.tensor(mask)), caches[0][0].data_ptr()) for seed, mask in enumerate(masks)
        ]
        return ([y for y, _ in steps], caches), [at for _, at in steps]

    model, masks = InLists().eval(), (True, True, False, True)
    wanted, _ = run(model, masks)
    handle = apply(model, bundle_of(model, lambda model: run(model, [True])))
    found, addresses = run(model, masks)
    assert_close(found, wanted)
    assert (handle.calls[""], addresses[0]) == (3, addresses[1])
    model(torch.ones(2, 1, 16), [shared := [Cache(3).keys], shared], torch.tensor(True))
    assert shared[0].shape[2] == 5  # one list under two names gets both appends
