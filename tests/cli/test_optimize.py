"""The commands from end to end, with gains so far from the threshold that no clock can change a verdict."""

import json

import pytest
import torch

from kexp import runtime
from kexp.tracking import Store, find_run

TINY = ("device=cpu", "threads=1", "shape=8x64", "json=result.json", "gate.max_waiting_share=1", "gate.max_drift=1e9")

SLOW_EAGER = """
import time, torch

class Model(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.005)
        return torch.softmax(x, -1)

def get_inputs():
    return [torch.randn(8, 64)]

def get_init_inputs():
    return []
"""


@pytest.fixture
def command(python, workdir):
    def command(name, *overrides, status=0):
        process = python("-m", f"kexp.{name}", *overrides)
        output = process.communicate()[0]
        assert process.returncode == status, output
        return json.loads((workdir / "result.json").read_text()), output

    return command


@pytest.mark.full
def test_a_generated_kernel_is_promoted_over_a_sleeping_baseline_and_its_bundle_runs(command, workdir):
    (workdir / "problem.py").write_text(SLOW_EAGER)
    overrides = [override for override in TINY if not override.startswith("shape")]
    result, output = command(
        "optimize", *overrides, "op=file", "op.path=problem.py", "family=cpp", "family.budget=2", "baselines=[eager]"
    )
    assert (result["decision"], result["calibration"]) == ("promoted", "uncalibrated")
    assert {candidate["status"] for candidate in result["candidates"]} == {"valid"}
    assert "Promoted: cpp/" in output
    x = torch.randn(8, 64)
    torch.testing.assert_close(runtime.load(result["bundle"])(x), x.softmax(-1))

    params = find_run(Store(workdir / "mlruns"), result["run_id"]).params
    assert {"python", "torch", "compiler", "device_model", "vector_isa", "threads", "tf32", "allocator"} <= set(params)


@pytest.mark.full
def test_torch_compile_is_a_candidate_and_a_baseline(command):
    result, _ = command("optimize", *TINY, "family=compile", "gate.threshold=1000")
    assert (result["decision"], result["bundle"]) == ("rejected", None)
    assert set(result["speedup"]) == {"eager", "compile"}
    assert [(entry["family"], entry["status"]) for entry in result["candidates"]] == [("compile", "valid")]


@pytest.mark.full
def test_a_failed_calibration_is_kept_and_the_next_run_says_so(command):
    gate = ("gate=block", "gate.threshold=1000")
    counts = ("calibrate.decisions=3", "calibrate.gains=[0.1]", "calibrate.planted_decisions=2")
    calibration, _ = command("calibrate", *TINY, *gate, *counts, status=3)
    assert (calibration["passed"], calibration["null"]["decisions"], calibration["null"]["promoted"]) == (False, 3, 0)
    assert [(rate["gain"], rate["decisions"], rate["promoted"]) for rate in calibration["planted"]] == [(0.1, 2, 0)]

    result, output = command("optimize", *TINY, *gate, "family=torch", "baselines=[eager]")
    assert result["calibration"] == calibration["run_id"]
    assert "FAILED: a gain of 10% was found in only 0 of 2" in output
    assert "gate=block bounds no error" in output


@pytest.mark.full
def test_a_full_kernel_cache_is_an_error_and_no_rejection(python, workdir, monkeypatch):
    compiler = workdir / "compiler"
    compiler.write_text("#!/bin/sh\necho 'ld: final link failed: No space left on device' >&2\nexit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    process = python("-m", "kexp.optimize", *TINY, "family=cpp", "family.budget=1", "baselines=[eager]")
    output = process.communicate()[0]
    assert process.returncode == 1 and "XDG_CACHE_HOME" in output and "Rejected" not in output
