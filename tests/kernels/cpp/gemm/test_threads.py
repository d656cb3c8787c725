"""Kernels on far more threads than there are cores, and how plans divide work among 64."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from kexp.kernels.cpp.sources import HERE
from kexp.ops.attention import attention
from kexp.records import OpSpec, Workload
from kexp.runtime import native

THREADS = Path("/proc/self/task")
HEADERS = {path.name: path.read_text() for path in (HERE / "include").iterdir()}
MATRIX_PLANS = """
#define KEXP_TILE_ROWS 6
#define KEXP_TILE_VECTORS (64 / LANES)
#include "attention.h"
#include "gemm.h"
using namespace kexp;

extern "C" int gemm_threads(int m, int n, int k, int available) {
    return Plan(m, Weight<float>{nullptr, n, k, k, 1}, true, {264, 512, false}, available).split.threads;
}

extern "C" int attention_threads(int heads, int queries, int keys, int available) {
    const Attention<float> a{{}, {}, {}, {}, {}, 1, heads, 1, queries, keys, 64, 64};
    return (queries == 1 ? decode_split(a, available) : attention_split(a, available)).threads;
}

// The members of a team come one after another.
extern "C" void share(int* done_by, int count, int threads, int team, int members) {
    Tasks tasks(count, threads);
    for (int thread = 0; thread < members; thread++) tasks.work(thread, team, [&](int64_t task) { done_by[task]++; });
}

extern "C" int nested_teams(int threads) {
    int members = 0;
    parallel(threads, [&](int, int) {
        Barrier barrier;
        parallel(threads, [&](int, int team) {
            barrier.wait(team);
            __atomic_add_fetch(&members, 1, __ATOMIC_RELAXED);
        });
    });
    return members;
}
"""
ROW_PLAN = """
#include "rows.h"
extern "C" int row_threads(int rows, int width, int reduces, int available) {
    return kexp::RowPlan(rows, width, reduces, available).threads;
}
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def plans(write):
    return native.load(write(HEADERS | {"plans.cpp": MATRIX_PLANS}) / "plans.cpp")


@pytest.fixture
def softmax(propose, load):
    return load(propose(Workload(OpSpec("softmax"), (8, 64)))[0])


def on_threads(threads, kernel, *arguments):
    torch.set_num_threads(threads)
    results = kernel(*arguments), kernel(*arguments)
    torch.set_num_threads(1)
    assert_close(*results, rtol=0, atol=0, equal_nan=True)
    return results[0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("threads", [3, 16])
def test_kernels_between_torchs_own_ops_create_no_threads(threads, kernel_for, softmax):
    linear, attend, large = kernel_for("linear"), kernel_for("attention"), torch.ones(1 << 20)
    x, q, k = torch.randn(16, 96), torch.randn(1, 2, 64, 32), torch.randn(1, 2, 100, 32)
    calls = [
        lambda: linear(x, torch.ones(128, 96), None),
        lambda: attend(q, k, k, None, False, None),
        lambda: attend(q[:, :, :1], *[large.view(1, 2, -1, 32)[:, :, :500]] * 2, None, False, None),
        lambda: softmax(torch.ones(2, 2000)),
        lambda: softmax(torch.ones(1, 40_000)),
    ]
    torch.set_num_threads(threads)
    large.neg_()
    before = set(THREADS.iterdir())
    for call in calls:
        call()
        large.neg_()
        assert set(THREADS.iterdir()) <= before


@pytest.mark.parametrize(("m", "n", "k"), [(1, 576, 1536), (1, 1536, 576), (16, 384, 384), (4, 64, 100_000)])
def test_a_gemm_of_few_rows_keeps_most_of_64_threads_busy(m, n, k, plans):
    assert 32 < plans.gemm_threads(m, n, k, 64) <= 64


@pytest.mark.parametrize(("heads", "queries"), [(1, 1), (9, 1), (32, 1), (9, 20)])
def test_a_long_cache_keeps_most_of_64_threads_busy(heads, queries, plans):
    assert 56 <= plans.attention_threads(heads, queries, 8192, 64) <= 64


def test_little_work_wakes_no_thread(plans):
    assert plans.gemm_threads(1, 64, 64, 64) == plans.attention_threads(2, 1, 16, 64) == 1


def test_more_threads_never_leave_rows_with_fewer(write):
    plan = native.load(write(HEADERS | {"plan.cpp": ROW_PLAN}) / "plan.cpp").row_threads
    assert [plan(1, 1 << 17, True, threads) for threads in (2, 8, 64)] == [2, 8, 8]
    assert plan(100, 384, False, 64) == 19


def test_a_thread_looks_at_four_counters_and_a_smaller_team_still_does_every_task(plans):
    def done(team, members):
        plans.share(counts := (ctypes.c_int * 128)(), 128, 64, team, members)
        return list(counts)

    assert sum(done(team=64, members=1)) == 4 * 2
    for team in (1, 5, 64):
        assert done(team, team) == [1] * 128


def test_a_team_inside_another_does_not_wait_for_threads_that_it_lacks(plans):
    torch.set_num_threads(4)
    assert plans.nested_teams(3) == 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 70, 3001), (13, 130, 777), (30, 7, 2051)])
def test_a_gemm_split_along_k_is_exact_on_small_integers(m, n, k, dtype, kernel_for):
    x, weight, bias = (torch.randint(-2, 3, shape).to(getattr(torch, dtype)) for shape in [(m, k), (n, k), (n,)])
    product = x.double() @ weight.double().T
    assert on_threads(16, kernel_for("linear", dtype), x, weight, bias).equal((product + bias).to(x.dtype))
    assert on_threads(16, kernel_for("matmul", dtype), x, weight.T.contiguous()).equal(product.to(x.dtype))


@pytest.mark.parametrize("queries", [1, 2, 21, 70])
@pytest.mark.parametrize("visible", [None, slice(0), slice(0, 5), slice(1500, None)])
def test_attention_split_along_the_keys_agrees_with_eager(queries, visible, kernel_for):
    q, k, v = torch.randn(1, 2, queries, 40), torch.randn(1, 1, 2003, 40), torch.randn(1, 1, 2003, 21)
    mask = None
    if visible:
        mask = torch.zeros(queries, 2003, dtype=torch.bool)
        mask[:, visible] = True
    q[0, 1, 0, 0] = 3 if visible else torch.nan
    got = on_threads(16, kernel_for("attention"), q, k, v, mask, False, None)
    assert_close(got, attention(q, k, v, mask, False, None), equal_nan=True)


def test_callers_on_several_threads_each_have_their_own_barrier_and_partial_sums(kernel_for, softmax):
    linear, rows, weight = kernel_for("linear"), torch.randn(6, 1, 50_000), torch.randn(20, 50_000)

    def both(x):
        torch.set_num_threads(5)  # three of which share the softmax's row
        return linear(softmax(x), weight, None)

    with ThreadPoolExecutor(3) as pool:
        got = torch.stack(list(pool.map(both, rows)))
    assert_close(got, rows.softmax(-1) @ weight.T, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("threads", "keys"), [(2, 319), (2, 321), (4, 777)])
def test_decoding_with_heads_that_do_not_divide_among_the_threads(threads, keys, kernel_for):
    q, k, v = torch.randn(1, 9, 1, 64), torch.randn(1, 3, keys, 64), torch.randn(1, 3, keys, 64)
    mask = (torch.arange(keys) > keys // 2 + 20).view(1, keys)
    for one in (None, mask):
        got = on_threads(threads, kernel_for("attention"), q, k, v, one, False, None)
        assert_close(got, attention(q, k, v, one, False, None))
