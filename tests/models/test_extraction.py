import dataclasses
import random
from pathlib import Path

import pytest

from kexp import compiler
from kexp.bench.timer import Timer
from kexp.kernels.spec import spec_of
from kexp.models import extraction, inputs, profile, variants
from kexp.models.scenario import ModelSpec, Scenario
from kexp.records import Ceilings
from kexp.workflows.config.defaults import configure
from kexp.workflows.config.schema import ExtractConfig, OptimizeConfig
from kexp.workflows.config.workloads import workloads
from kexp.workflows.extract import search_keys, worth_searching

CONFIG = configure(ExtractConfig, {"device": "cpu"})


@pytest.fixture
def extract(context, tmp_path, monkeypatch):
    ceilings = Ceilings((1024,), (1e10,), (1e10,), dict.fromkeys(("float32", "bfloat16"), 1e11), 1.0, "torch")
    monkeypatch.setattr(profile, "ceilings_of", lambda context, limit: ceilings)
    monkeypatch.setattr(profile, "BUDGET_S", 0)

    def run(dtype="float32", phases=("forward",)):
        model = ModelSpec("tiny", {"layers": 2, "width": 32}, dtype)
        scenarios = tuple(inputs.resolve(context, [Scenario(model, 1, 8, phase, 2) for phase in phases]))
        saved, _ = extraction.extract(context, scenarios, tmp_path / "targets", 1e12, 1)
        return scenarios, {target.label: (target, workload) for target, workload in saved if workload}

    return run


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_search_of_a_saved_target_builds_a_kernel_that_the_model_calls(context, extract, dtype):
    scenarios, saved = extract(dtype)
    shipped = variants.generate(context, scenarios, variants.Variant("all", {}, compiler.REWRITES)).kernels
    assert "linear 32 to 128, then gelu" in saved and not any(label.startswith("gelu") for label in saved)
    for target, workload in saved.values():
        assert workloads(configure(OptimizeConfig, search_keys(target, CONFIG, CONFIG.search))) == [workload]
        assert workload.dtype == dtype and spec_of(workload)[0] in shipped


def test_a_fused_target_still_fits_the_plain_op_that_it_names(extract):
    for target, _ in extract()[1].values():
        [plain] = workloads(configure(OptimizeConfig, {"op": target.op, "op.inputs": target.inputs, "device": "cpu"}))
        assert plain.op.name == target.op != "fused" and "x".join(map(str, plain.shape)) == target.shape


def test_targets_take_their_shares_from_the_one_profile(context, extract):
    [scenario], saved = extract()
    rows = {row.label: row.share for row in profile.profile(context, scenario, 1)[0].hotspots}
    target, _ = saved["linear 32 to 128, then gelu"]
    assert target.share == pytest.approx(rows["linear 32 to 128"] + rows["gelu 128"], rel=1e-3)


def test_a_decodes_targets_have_the_shapes_of_its_steps(extract):
    scenarios, saved = extract(phases=("prefill", "decode"))
    target, workload = saved["masked attention, 1 heads of 32, keys of another length"]
    assert workload.shape == (1, 1, 1, 32) and target.shares[scenarios[0].name] == 0 < target.shares[scenarios[1].name]


def test_a_models_gemm_is_timed_on_as_many_bytes_of_weights_as_the_model_has(context, extract):
    target, workload = extract()[1]["linear 32 to 128, then gelu"]
    assert workload.model_bytes == 4 * (2 * 32 * (96 + 32 + 128 + 128) + 32 * 256)
    sets = Timer(workload, context.device, 0).inputs(random.Random(0)).sets
    assert len({x.data_ptr() for x, *_ in sets}) == 1
    assert len({weight.data_ptr() for _, weight, _ in sets}) * 128 * 32 * 4 == workload.model_bytes
    keys = {"op": "fused", "op.inputs": target.inputs, "device": "cpu", "cache": "hot"}
    assert Path(target.inputs).exists() and workloads(configure(OptimizeConfig, keys))[0].model_bytes == 0


def test_a_search_is_skipped_where_the_roofline_rules_out_its_gain():
    far = extraction.Extracted("far", [], {"1x8": 0.5}, op="linear", headroom=0.011)
    near = dataclasses.replace(far, label="near", headroom=0.009)
    assert worth_searching([near, far], CONFIG.search) == [far]
    keys = search_keys(far, CONFIG, CONFIG.search)
    assert keys["incumbent"] == "default"
