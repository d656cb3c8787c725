import math
from dataclasses import replace
from importlib import resources
from types import SimpleNamespace

import pytest

from kexp.bench.roofline import work
from kexp.bench.roofline.cost import CostModel
from kexp.bench.roofline.roof import bytes_moved, working_set_bytes
from kexp.bench.roofline.work import work_of
from kexp.kernels.formula import Formula, Operation
from kexp.kernels.layer_specs import GroupNorm
from kexp.records import Candidate, Ceilings, DeviceSpec, OpSpec, ShapeResult, Workload
from kexp.search import context, hypothesis
from kexp.workflows.config.defaults import read_option

SIZES = (1 << 15, 1 << 21, 1 << 25, 1 << 29)
RATES = (200e9, 150e9, 50e9, 20e9)
CEILINGS = Ceilings(SIZES, RATES, RATES, {"float32": 300e9}, 1000, "native", False, 2000, SIZES[:3])
BENCH = SimpleNamespace(device=DeviceSpec("cpu", 2))


def model_of(op, shape, **measured):
    options = {key: value for key, value in read_option("op", op).items() if key not in ("name", "shape")}
    workload, ceilings = Workload(OpSpec(op, options), shape), replace(CEILINGS, **measured)
    sizes = (*bytes_moved(workload, ceilings), working_set_bytes(workload, ceilings, "hot"))
    return workload, CostModel(work_of(workload), ceilings, "float32", *sizes, 2)


@pytest.mark.parametrize(
    ("op", "shape", "limit", "level"),
    [
        ("gelu", (1, 768), "dispatch", "the L1 cache"),
        ("gelu", (128, 768), "compute", "the L2 cache"),  # by its FLOPs alone it would be bound by memory
        ("sum", (2048, 768), "memory", "the L3 cache"),
        ("gelu", (2048, 4096), "memory", "main memory"),
        ("pool", (1, 64, 112, 112), "compute", "the L3 cache"),
        ("cumsum", (128, 768), "compute", "the L2 cache"),
        ("conv", (1, 128, 28, 28), "compute", "the L2 cache"),
        ("group_norm", (1, 64, 7, 7), "dispatch", "the L1 cache"),
        ("matmul", (512, 768, 768), "compute", "the L3 cache"),
    ],
)
def test_the_hypothesis_names_the_limit_that_binds_and_where_the_data_is(op, shape, limit, level):
    workload, model = model_of(op, shape)
    claim = hypothesis.derive(workload, 0.01, model, 1e5)
    assert claim.limit == limit and level in claim.statement
    assert claim.predicted_speedup == pytest.approx(1e5 / claim.predicted_ns["candidate"])


def test_a_function_costs_what_it_was_measured_to_cost():
    slow, fast = (model_of("gelu", (100, 1000), function_per_s={"normal_cdf": rate})[1] for rate in (1e9, 2e9))
    assert slow.cost().compute - fast.cost().compute == pytest.approx(50_000)


def test_a_gemm_follows_the_measured_tile_and_not_the_peak():
    slow, fast = (model_of("linear", (100, 100, 100), tile_flops_per_s=rate)[1] for rate in (1e10, 2e10))
    assert slow.cost().compute == pytest.approx(2 * fast.cost().compute)
    assert 200_000 < slow.cost().compute < 250_000


@pytest.mark.parametrize(("op", "shape"), [("argmax", (8, 768)), ("softmax", (64, 16)), ("pool", (1, 8, 28, 28))])
def test_a_wait_is_shortened_by_the_clock_and_not_by_more_vector_units(op, shape):
    def compute_ns(flops, cycles):
        return model_of(op, shape, flops_per_s={"float32": flops}, cycles_per_s=cycles)[1].cost().compute

    waiting_ns = model_of(op, shape)[1].work.cycles
    assert waiting_ns > 0 and compute_ns(1e20, 1e9) == pytest.approx(waiting_ns)
    assert compute_ns(1e11, 1e9) - compute_ns(1e11, 2e9) == pytest.approx(waiting_ns / 2)


def test_the_prediction_is_the_median_of_three_so_one_slow_moment_does_not_set_it(monkeypatch):
    workload = model_of("gelu", (1, 768))[0]
    models, times_ns = (model_of("gelu", (1, 768), call_ns=each)[1] for each in (9000, 1000, 1000)), [4000, 9000, 4100]
    monkeypatch.setattr(context, "remeasured", lambda *arguments: next(models))
    monkeypatch.setattr(context, "steady_times_ns", lambda *arguments: {"eager": times_ns.pop(0)})
    model, eager_ns = context.prediction(BENCH, workload, None, CEILINGS, 1, budget=1)
    assert (model.ceilings.call_ns, eager_ns) == (1000, 4100)


@pytest.mark.parametrize(("budget", "seconds", "samples"), [(1, 60, 3), (9, 60, 9), (500, 60, 15), (9, -1, 3)])
def test_a_larger_search_samples_its_prediction_more_often_unless_eager_is_slow(monkeypatch, budget, seconds, samples):
    (workload, model), seeds = model_of("gelu", (1, 768)), []
    monkeypatch.setattr(context, "PREDICTING_S", seconds)
    monkeypatch.setattr(context, "remeasured", lambda *arguments: model)
    monkeypatch.setattr(context, "steady_times_ns", lambda *arguments: seeds.append(arguments[-1]) or {"eager": 4000})
    context.prediction(BENCH, workload, None, CEILINGS, 1, budget)
    assert seeds == list(range(samples))


@pytest.mark.parametrize(
    ("shape", "share"),
    [
        ((1, 128, 7, 7), 1),
        ((1, 128, 1, 201), 1),
        ((1, 128, 1, 200), 4 / 9 * 2),
        ((2, 128, 7, 7), 4 / 9 * 64 / 49),
        ((1, 128, 28, 28), 4 / 9),
    ],
)
def test_a_convolution_is_priced_by_the_method_that_its_kernel_takes(shape, share):
    workload, model = model_of("conv", shape)
    direct = 2 * 9 * math.prod(shape) * workload.op.options["out_channels"]
    assert model.work.gemm_flops == pytest.approx(work.INDIRECT * share * direct)


def test_attention_pays_to_transpose_its_queries_and_not_its_keys():
    workload = model_of("attention", (1, 12, 16, 64))[0]
    few, many = (
        work_of(replace(workload, op=OpSpec("attention", workload.op.options | {"keys": keys}))) for keys in (16, 4096)
    )
    assert many.instructions - few.instructions == work.SCORE * 12 * 16 * (4096 - 16)


def test_a_group_norm_pays_for_its_epilogue():
    silu = Formula((("element", "float32"),), (Operation("F.silu", ("element0",), ()),), ("value0",), 64)
    plain, fused = (
        work_of(GroupNorm("float32", 64, 8, 1e-5, True, True, epilogue).workload(784)) for epilogue in (None, silu)
    )
    assert not plain.functions and fused.functions["exp"] == 64 * 784
    assert fused.instructions > plain.instructions


def test_the_cost_model_and_the_kernel_agree_on_the_smallest_image_for_winograd():
    header = resources.files("kexp.kernels.cpp") / "include" / "winograd.h"
    assert f"MIN_TILES = {work.MIN_WINOGRAD_TILES};" in header.read_text()


@pytest.mark.parametrize(
    ("op", "is_streamed"), [("sum", True), ("gelu", True), ("rmsnorm", False), ("logsumexp", False)]
)
def test_arithmetic_hides_behind_memory_only_in_a_single_pass(op, is_streamed):
    assert (model_of(op, (2048, 768))[1].work.overlap == work.STREAMED) == is_streamed


@pytest.mark.parametrize(
    ("shape", "streaming_speedup", "order"),
    [
        ((1, 64), 1, "aaa"),
        ((4096, 1024), 0.4, "ttt"),
        ((4096, 1024), 0.6, "ttsts"),
        ((4096, 1024), 1.7, "sststt"),
        ((4096, 1024), 2.5, "sss"),
    ],
)
def test_the_measured_costs_decide_which_threads_and_stores_are_tried_first(shape, streaming_speedup, order):
    _, model = model_of(
        "softmax", shape, waking_ns=4000, flops_per_s={"float32": 3e12}, streaming_speedup=streaming_speedup
    )
    variants = {"alone": {"threads": 1}, "team": {}, "streaming": {"stream": True}}
    candidates = [Candidate("cpp", name, {}, params=params) for name, params in variants.items() for _ in range(3)]
    assert "".join(each.name[0] for each in hypothesis.worth_trying(candidates, model)).startswith(order)


@pytest.mark.parametrize(
    ("shape", "slowdown", "faults", "outputs", "points_to"),
    [
        ((512, 768), 0.5, 0, 1, "model"),
        ((512, 768), 1.0, 0, 1, "machine"),
        ((512, 768), 3.0, 90, 1, "allocation"),
        ((512, 768), 3.0, 0, 3, "memory"),
        ((512, 768), 3.0, 0, 1, "compute"),
        ((1, 768), 3.0, 0, 1, "dispatch"),
    ],
)
def test_a_failed_hypothesis_says_what_the_measurements_point_to(shape, slowdown, faults, outputs, points_to):
    workload, model = model_of("gelu", shape)
    claim = hypothesis.derive(workload, 0.01, model, 1e5)
    times_ns = {"candidate": slowdown * claim.predicted_ns["candidate"], "eager": 2e5}
    peaks = {"candidate": outputs * model.bytes_written}
    result = ShapeResult(shape, "promoted", "", claim, time_ns=times_ns, peak_bytes=peaks)
    assert hypothesis.finding(result, model, faults).points_to == points_to
