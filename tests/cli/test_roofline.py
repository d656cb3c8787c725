import json
import os
from pathlib import Path

import pytest

TINY = ("device=cpu", "threads=1", "json=result.json", "gate.max_waiting_share=1")


@pytest.fixture
def command(python, workdir):
    def command(name, *overrides, status=0):
        process = python("-m", f"kexp.{name}", *overrides)
        output = process.communicate()[0]
        assert process.returncode == status, output
        return output if status else json.loads((workdir / "result.json").read_text())

    return command


@pytest.mark.full
def test_a_runs_kernels_are_plotted_under_the_ceilings(command):
    assert command("roofline", *TINY)["ceilings"]["flops_per_s"].keys() == {"float32", "bfloat16", "float16"}
    searched = command("optimize", *TINY, "family=torch", "shape=8x64", "baselines=[eager]")
    shown = command("roofline", *TINY, "run=last")
    assert shown["shapes"][0]["ceiling_fraction"] == searched["shapes"][0]["ceiling_fraction"] != {}
    assert "candidate, 8x64" in Path(shown["plot"]).read_text()
    assert "needs a run made with device=cuda" in command("roofline", *TINY, "ncu=true", status=1)


@pytest.mark.full
def test_the_interpreter_validates_but_never_times_or_promotes(command, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    result = command("optimize", *TINY, "family=triton", "family.budget=1", "op=sum", "shape=8x64")
    assert [candidate["status"] for candidate in result["candidates"]] == ["valid"]
    assert (result["decision"], result["speedup"], result["bundle"]) == ("inconclusive", None, None)
    assert "TRITON_INTERPRET" in result["shapes"][0]["reason"]


@pytest.mark.gpu
def test_a_fault_on_the_gpu_fails_one_candidate_and_not_the_command(command, workdir):
    faulty = "def kernel(x):\n    return x[x.new_full((1,), 10**6).long()].sum(-1).expand(len(x))\n"
    (workdir / "faulty.py").write_text(faulty)
    overrides = ("device=cuda", "op=sum", "shape=8x64", "candidate=faulty.py", "baselines=[eager]", "json=result.json")
    result = command("optimize", *overrides)
    assert (result["decision"], result["candidates"][0]["status"]) == ("rejected", "wrong")


@pytest.mark.full
def test_a_disturbed_machine_gives_no_ceilings_and_says_that_a_profile_is_unreliable(command, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")  # there is nothing to build for
    crowded = ("device=cpu", f"threads={os.cpu_count() + 1}", "json=result.json")
    assert "No ceilings could be measured" in command("roofline", *crowded, status=1)
    result = command("extract", *crowded, "model.layers=1", "model.width=32", "seq=8")
    assert "lower `threads`" in result["unreliable"]
    assert {target["headroom"] for target in result["targets"]} == {None}
    assert not list(tmp_path.glob("kexp/ceilings/*"))
