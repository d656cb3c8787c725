"""Memory, mappings, threads and forks around an applied model."""

import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from kexp.runtime import apply, flat, load, native, packed
from kexp.runtime.binding import OUT_OF_MEMORY, Binder
from tests.runtime.block import STORED, Block, X, assert_like, make


def held():
    gc.collect()
    libraries = [line for line in Path("/proc/self/maps").read_text().splitlines() if ".so" in line]
    return len(libraries), len(list(Path("/proc/self/fd").iterdir())), len(sys.modules), len(packed._copies)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_applying_and_undoing_leaks_nothing(any_bundle):
    model, counts = make(), []
    for rounds in (1, 4):
        for _ in range(rounds):
            with apply(model, any_bundle) as handle:
                model(X)
            assert (handle.calls, handle.packed_bytes, handle.scratch_bytes) == ({"": 1}, 0, 0)
        counts.append(held())
    assert counts[0] == counts[1]


def failing(function, error, after):
    calls = iter(range(after))

    def fail(*args):
        if next(calls, None) is None:
            raise error
        return function(*args)

    return fail


@pytest.mark.parametrize("error", [OSError, MemoryError, RuntimeError])
@pytest.mark.parametrize("after", [0, 1])
def test_without_memory_for_copies_weights_are_read_in_place(generated, monkeypatch, error, after):
    handle = apply(model := make(), generated)
    with monkeypatch.context() as patch:
        patch.setattr(packed, "allocate", failing(packed.allocate, error, after))
        assert_like(model, make())
        assert_like(model, make())
    assert (handle.kernel_calls["linear 64 to 64"], handle.packed_bytes) == (8, 0)
    assert set(handle.fallbacks) == {OUT_OF_MEMORY}
    handle.refresh()
    model(X)
    assert handle.packed_bytes


def test_an_op_bundle_without_memory_reads_the_weight_in_place(monkeypatch):
    monkeypatch.setattr(packed, "allocate", failing(packed.allocate, OSError, 0))
    layer = make().out
    assert_close(load(STORED / "linear")(X, layer.weight, layer.bias), layer(X))


def too_large(*_):
    return torch.empty(1 << 60, dtype=torch.uint8)


def test_without_memory_for_scratch_the_copies_make_room(generated, monkeypatch):
    handle = apply(model := make(), generated)
    model(X)
    monkeypatch.setattr(flat.Scratch, "address", too_large)
    assert_like(model, make())
    assert (handle.packed_bytes, handle.scratch_bytes) == (0, 0)
    assert OUT_OF_MEMORY in handle.fallbacks


def test_a_call_that_eager_cannot_fit_either_costs_later_calls_nothing(generated):
    handle = apply(model := make(), generated)
    with pytest.raises(RuntimeError, match="memory"):
        model(X[:1, :1].expand(1 << 20, 1 << 20, 64))
    assert_like(model, make())
    assert handle.calls[""] == 1
    assert handle.packed_bytes


def test_threads_may_call_while_another_refreshes_and_undoes(any_bundle):
    model, wanted, done = make(), make()(X), threading.Event()

    def call():
        while not done.is_set():
            assert_close(model(X), wanted, rtol=1e-4, atol=1e-4)

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call) for _ in range(2)]
        try:
            for _ in range(8):
                with apply(model, any_bundle) as handle:
                    for drop in (handle.refresh, lambda: packed.refresh(model.parameters())):
                        model(X)
                        drop()
                assert handle.calls[""] >= 2
        finally:
            done.set()
        for caller in callers:
            caller.result()


def test_a_running_forward_survives_another_call_and_undo_from_inside_it(generated, monkeypatch):
    handle, address, litter = apply(model := make(), generated), flat.Scratch.address, []

    def interrupt(*args):
        monkeypatch.setattr(flat.Scratch, "address", address)
        model(2 * X)
        handle.undo()
        litter.extend(torch.full((size,), torch.nan) for size in (192, 64 * 64, 192 * 64) * 8)
        return address(*args)

    monkeypatch.setattr(flat.Scratch, "address", interrupt)
    assert_like(model, make())
    assert handle.calls == {"": 2}


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_child_that_is_forked_while_another_thread_packs_uses_the_bundle(generated, monkeypatch):
    handle, allocate, wanted = apply(model := make(), generated), packed.allocate, make()(X)
    packing, forked = threading.Event(), threading.Event()

    def pause(nbytes):
        monkeypatch.setattr(packed, "allocate", allocate)
        packing.set()
        forked.wait()
        return allocate(nbytes)

    monkeypatch.setattr(packed, "allocate", pause)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model, X)
        assert packing.wait(60)
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)  # ends a deadlock
                torch.set_num_threads(1)  # OpenMP's threads are not forked
                os._exit(0 if torch.allclose(model(X), wanted, atol=1e-4) and handle.calls == {"": 1} else 1)
            finally:
                os._exit(2)
        forked.set()
    assert os.waitpid(child, 0)[1] == 0


def test_a_gemm_is_not_run_on_zero_rows(stored):
    layer, out = Block().out, torch.ones(64)
    kernels, weight = {"gemm": native.load(next(stored.rglob("linear_e*.cpp")))}, layer.weight
    spec = {"function": "run_linear", "tile": "6x4", "blocking": [264, 512, False], "transposed": False}
    binder = Binder(layer, {id(weight)}, kernels, packed.Owner(True), {}.get)
    gemm = binder.bind("product", spec | {"file": "gemm", "weights": [["weight"]], "biases": []})
    gemm(X.data_ptr(), 0, 1, out.data_ptr())
    assert out.equal(torch.ones(64))
    gemm(X.data_ptr(), 1, 1, out.data_ptr())
    assert_close(out, weight @ X[0, 0])
