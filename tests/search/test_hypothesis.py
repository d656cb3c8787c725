from dataclasses import replace

import pytest

from kexp.bench.roofline.cost import CostModel
from kexp.bench.roofline.roof import working_set_bytes
from kexp.bench.roofline.work import work_of
from kexp.records import Candidate, Ceilings, OpSpec, ShapeResult, Workload
from kexp.search import hypothesis

SIZES = (1 << 15, 1 << 21, 1 << 25, 1 << 29)
RATES = (200e9, 150e9, 50e9, 20e9)
CEILINGS = Ceilings(SIZES, RATES, RATES, {"float32": 300e9}, 1000, "native", False, 2000, SIZES[:3])


def model_of(op, shape):
    workload = Workload(OpSpec(op), shape)
    return workload, CostModel(work_of(workload), CEILINGS, "float32", working_set_bytes(workload, CEILINGS, "hot"), 2)


@pytest.mark.parametrize(
    ("op", "shape", "limit", "level"),
    [
        ("gelu", (1, 768), "dispatch", "the L1 cache"),
        ("gelu", (128, 768), "compute", "the L2 cache"),  # by its FLOPs alone it would be bound by memory
        ("sum", (2048, 768), "memory", "the L3 cache"),
        ("gelu", (2048, 4096), "memory", "main memory"),
        ("matmul", (512, 768, 768), "compute", "the L3 cache"),
    ],
)
def test_the_hypothesis_names_the_limit_that_binds_and_where_the_data_is(op, shape, limit, level):
    workload, model = model_of(op, shape)
    claim = hypothesis.derive(workload, 0.01, model, 1e5)
    assert claim.limit == limit and level in claim.statement
    assert claim.predicted_speedup == pytest.approx(1e5 / claim.predicted_ns["candidate"])


@pytest.mark.parametrize(
    ("shape", "kept"),
    [((1, 64), ["alone"]), ((128, 768), ["alone", "team"]), ((4096, 1024), ["team", "streaming"])],
    ids=["a call", "in L2", "in L3"],
)
def test_only_threads_and_stores_that_can_win_are_tried(shape, kept):
    _, model = model_of("softmax", shape)
    model = replace(model, ceilings=replace(CEILINGS, waking_ns=4000, flops_per_s={"float32": 3e12}))
    variants = {"alone": {"threads": 1}, "team": {}, "streaming": {"stream": True}}
    candidates = [Candidate("cpp", name, {}, params=params) for name, params in variants.items()]
    assert [each.name for each in hypothesis.worth_trying(candidates, model)] == kept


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
    peaks = {"candidate": outputs * model.work.bytes_written}
    result = ShapeResult(shape, "promoted", "", claim, time_ns=times_ns, peak_bytes=peaks)
    assert hypothesis.finding(result, model, faults).points_to == points_to
