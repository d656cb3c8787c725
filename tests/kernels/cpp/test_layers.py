"""Pooling, norms over channels, reductions, running sums and batched matmul: their references and their C++."""

import functools
import itertools
import math
import random
import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from kexp import devices, ops
from kexp.bench import validate
from kexp.bench.tolerance import as_float64
from kexp.errors import KexpError
from kexp.kernels import cpp
from kexp.kernels.family import Request
from kexp.records import DeviceSpec, OpSpec, Workload
from kexp.runtime import isa
from kexp.runtime.kernel import import_entry
from kexp.workflows.config.defaults import configure, read_option
from kexp.workflows.config.schema import OptimizeConfig
from kexp.workflows.config.workloads import workloads
from tests.kernels.cpp.gemm.test_neon import COMPILER, EMULATOR, MAIN

DEVICE, full = DeviceSpec(threads=2), pytest.mark.full
WINDOW = (3, 2, 1, 1, False, False, None, False)  # the options of `pool` between its kind and its layout
VARIANTS = {
    "max_pool": ("pool", {}),
    "avg_pool": ("pool", {"kind": "avg"}),
    "group_norm": ("group_norm", {"groups": 4}),
    **{name: (name, {}) for name in ("instance_norm", "batch_norm", "argmax", "cumsum", "bmm", "logsumexp")},
    **{f"reduce_{kind}": ("reduce", {"kind": kind}) for kind in ("sum", "mean", "amax", "amin", "argmin", "logsumexp")},
}


def workload(variant, dtype="float32"):
    name, options = VARIANTS[variant]
    defaults = {key: value for key, value in read_option("op", name).items() if key not in ("name", "shape")}
    return Workload(OpSpec(name, defaults | options), (2, 12, 9, 10), dtype)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder of a variant's candidate: the family's first, or its last, which has the narrowest vectors."""

    @functools.cache
    def write(variant, dtype="float32", place=0):
        folder = tmp_path_factory.mktemp(variant)
        for name, text in cpp.propose(Request(workload(variant, dtype), DEVICE, 2))[place].sources.items():
            (folder / name).write_text(text)
        return folder

    return write


@pytest.fixture(scope="module")
def kernel(written):
    return functools.cache(lambda *variant: import_entry(written(*variant), "kernel.py:kernel"))


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@full
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_reference_is_what_torch_gives_in_float64(variant):
    """The validator trusts eager where the two differ, so it would not show a wrong reference."""
    op = ops.load((tried := workload(variant)).op)
    for case in ops.all_cases(tried):
        arguments = [x.double() if torch.is_tensor(x) else x for x in ops.sample_arguments(tried, case)]
        with np.errstate(all="ignore"):
            reference = op.reference(*map(as_float64, arguments))
        np.testing.assert_allclose(reference, op.baseline(*arguments), rtol=1e-6, atol=1e-6, err_msg=case.name)


@pytest.mark.parametrize(
    ("variant", "dtype", "place"),
    [
        ("max_pool", "float32", 0),
        *(pytest.param(name, "float32", 0, marks=full) for name in VARIANTS if name != "max_pool"),
        *(pytest.param(name, "bfloat16", -1, marks=full) for name in ("avg_pool", "group_norm", "argmax")),
        pytest.param("bmm", "bfloat16", 0, marks=full),
        *(pytest.param(name, "float16", -1, marks=full) for name in ("max_pool", "reduce_logsumexp", "cumsum")),
    ],
)
def test_every_case_is_right(kernel, monkeypatch, variant, dtype, place):
    monkeypatch.setitem(validate.MANY_CALLS, "quick", (9, 1.0))
    trial = validate.Validator(workload(variant, dtype), devices.make(DEVICE)).validate(kernel(variant, dtype, place))
    assert trial.status == "valid", trial.reason
    assert variant == "batch_norm" or not trial.not_covered  # a row program holds its sizes but for the batch


@full
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_random_poolings_are_torchs_or_are_declined_where_it_raises(kernel, kind):
    rng, eager, compared = random.Random(0), ops.load(OpSpec("pool")).baseline, 0
    for _ in range(1500):
        rank, is_last = rng.randint(1, 3), rng.random() < 0.5
        size, stride, padding, dilation = (
            tuple(rng.randint(low, high) for _ in range(rank))
            for low, high in ((1, 5), (1, 4), (0, 1), (1, 3 if kind == "max" else 1))
        )
        x = torch.randn(2, rng.choice((1, 3, 17)), *(rng.randint(1, 9) for _ in range(rank - 1)), rng.randint(1, 40))
        for special in (math.nan, math.inf, -math.inf):
            x[torch.rand(x.shape) < 0.01] = special
        ceil_mode, counts_padding, adaptive = (rng.random() < share for share in (0.5, 0.5, 0.2))
        divisor = rng.choice((None, 3, -2)) if kind == "avg" and rank > 1 and not adaptive else None
        options = kind, size, stride, padding, dilation, ceil_mode, counts_padding, divisor, adaptive, is_last
        got = kernel(f"{kind}_pool")(x := x.movedim(1, -1).contiguous() if is_last else x, *options)
        try:
            wanted = eager(x, *options)
        except RuntimeError:
            assert got is NotImplemented, (x.shape, options)
            continue
        exact = {"rtol": 0, "atol": 0} if kind == "max" else {}
        assert_close(got, wanted, equal_nan=True, **exact, msg=f"{x.shape} {options}")
        compared += 1
    assert compared > 700


@pytest.mark.parametrize("variant", ["max_pool", pytest.param("group_norm", marks=full)])
def test_a_channels_last_tensor_gives_a_channels_last_result(kernel, variant):
    x = torch.randn(2, 12, 9, 10).contiguous(memory_format=torch.channels_last)
    arguments = (x, "max", *WINDOW, False) if variant == "max_pool" else (x, None, None, 1e-5, False, 4)
    assert_close(kernel(variant)(*arguments), ops.load(workload(variant).op).baseline(*arguments), check_stride=True)


@full
@pytest.mark.parametrize("variant", ["avg_pool", "group_norm", "argmax", "reduce_mean", "cumsum", "bmm"])
def test_any_number_of_threads_shares_the_work_correctly(kernel, set_threads, variant):
    op, tried = ops.load(workload(variant).op), workload(variant)
    shapes = [(1, 12, 150, 160), (3, 4, 90, 401), (1, 200_004, 3)] if variant != "bmm" else [(9, 70, 80, 90)]
    changes = [{"channels_last": True}] if "channels_last" in op.options else [{"dim": 1}] if variant != "bmm" else []
    for shape, change in itertools.product(shapes, [{}, *changes]):
        sized = Workload(OpSpec(tried.op.name, tried.op.options | change), shape)
        arguments = ops.sample_arguments(sized, ops.timed_case(sized))
        wanted = op.baseline(*(x.double() if torch.is_tensor(x) else x for x in arguments))
        for threads in (3, 7):
            set_threads(threads)
            assert_close(kernel(variant)(*arguments).double(), wanted.double(), rtol=1e-5, atol=1e-5)


@full
def test_a_long_mean_is_as_accurate_as_a_short_one(kernel):
    x = torch.full((1, 1_000_003, 3), 0.1)
    assert_close(kernel("reduce_mean")(x, 1), torch.full((1, 3), 0.1), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"op": "pool", "shape": "8x8"}, "3 to 5 sizes"),
        ({"op": "pool", "shape": "1x3x4x4", "op.size": 9}, "does not fit 1x3x4x4"),
        ({"op": "pool", "op.size": [2, 2, 2]}, "one for each of 2 axes"),
        ({"op": "pool", "op.size": 0, "op.adaptive": True}, "sizes of 1 or more"),
        ({"op": "pool", "op.kind": "avg", "op.dilation": 2}, "Only max pooling has a dilation"),
        ({"op": "pool", "op.kind": "median"}, "op.kind is 'median'"),
        ({"op": "group_norm", "op.groups": 7}, "does not divide the 320 channels"),
        ({"op": "cumsum", "op.dim": 2}, "no such axis"),
    ],
)
def test_options_that_do_not_fit_the_shape_are_refused(keys, message):
    with pytest.raises(KexpError, match=message):
        workloads(configure(OptimizeConfig, keys | {"device": "cpu"}))


# Each variant's calls in C++ on x of 2x18x7x39, and the same in torch. A second call reads x as channels-last.
AXES = "1, 1, 1, 1, 0, 1, {0}, ({0} + 1) / 2, 3, 2, 1, 1, {1}, ({1} + 1) / 2, 3, 2, 1, 1, false, 0, 1"
POOLS = [f"run_pool(x, out, 36, 1, {AXES.format(7, 39)})", f"run_pool(x, out, 2, 39, {AXES.format(18, 7)})"]
NORMS = [f"run_group_norm(x, 0, 0, out, 2, {rest}, 1)" for rest in ("18, 273, 3, 1e-5, 0", "39, 126, 3, 1e-5, 1")]


def along_two_axes(name):
    return [f"run_{name}(x, out, {sizes}, 1)" for sizes in ("252, 39, 1", "2, 18, 273")]


PLAIN_CALLS = {
    **{f"{kind}_pool": (POOLS, [(kind, *WINDOW, is_last) for is_last in (False, True)]) for kind in ("max", "avg")},
    "group_norm": (NORMS, [(None, None, 1e-5, is_last, 3) for is_last in (False, True)]),
    "argmax": (along_two_axes("argmax"), [(3,), (1,)]),
    "cumsum": (along_two_axes("cumsum"), [(3,), (1,)]),
    "reduce_logsumexp": (along_two_axes("logsumexp"), [(3, "logsumexp"), (1, "logsumexp")]),
}


@full
@pytest.mark.parametrize(
    ("variant", "level"), [*((name, "neon") for name in PLAIN_CALLS), ("max_pool", "avx2"), ("group_norm", "avx2")]
)
def test_other_instruction_sets_agree_with_torch(written, variant, level):
    if level == "neon" and not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.skip("needs an Arm toolchain")
    if level == "avx2" and not isa.AVX2.features <= isa.cpu_features():
        pytest.skip("needs AVX2")
    x, folder, (calls, arguments) = torch.randn(2, 18, 7, 39), written(variant), PLAIN_CALLS[variant]
    x[1, 2, 3, 4], x[1, 9, 3, 38] = math.nan, -math.inf
    wanted = [ops.load(workload(variant).op).baseline(x, *each).flatten() for each in arguments]
    body = f"T* x = receive<T>({x.numel()}); auto* out = new {'int64_t' if variant == 'argmax' else 'T'}[{x.numel()}];"
    body += "".join(
        f"{call}; fwrite(out, sizeof *out, {len(y)}, stdout);" for call, y in zip(calls, wanted, strict=True)
    )
    (folder / "main.cpp").write_text('#include "kernel.cpp"\n' + MAIN.format(body))
    build, run = ([COMPILER, "-static"], [EMULATOR]) if level == "neon" else (["g++", "-march=x86-64-v3"], [])
    subprocess.run([*build, "-std=c++17", "-O1", "main.cpp", "-o", "main"], cwd=folder, check=True)
    done = subprocess.run([*run, folder / "main"], input=x.numpy().tobytes(), capture_output=True, check=True)
    assert_close(torch.frombuffer(bytearray(done.stdout), dtype=wanted[0].dtype), torch.cat(wanted), equal_nan=True)
