import dataclasses
import json
import shlex
import signal
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import hydra
import pytest
import torch
from omegaconf import OmegaConf

import kexp.runtime
from kexp.errors import KexpError
from kexp.models import inputs
from kexp.models.scenario import ModelSpec, Scenario
from kexp.models.sources.loading import load, twin
from kexp.records import Candidate, Interval, Measured, Note, OpSpec, Proposed, ShapeResult, Workload
from kexp.runtime import native
from kexp.tracking import Store, find_run
from kexp.workflows import gathering
from kexp.workflows.config.conversion import typed
from kexp.workflows.config.defaults import CONF
from kexp.workflows.config.schema import TuneConfig
from kexp.workflows.model_session import anchored, model_device, scenarios_of

needs_compiler = pytest.mark.skipif(native.compiler() is None, reason="needs a C++ compiler")

SMALL = ["device=cpu", "threads=1", "model.layers=1", "model.width=32", "seq=8"]
ONE_SEARCH = [
    "search.targets=1",
    "search.budget=2",
    "search.min_share=0",
    "search.min_gain=0",
    "search.max_call_ms=1e6",
]

# The real command under a gate that promotes at once, so that no outcome depends on the clock.
PROMOTING = """
import runpy, sys
from kexp.search import outcome
from kexp.gates import SequentialGate
from kexp.records import Verdict
from kexp.search.stages import Stages

SequentialGate.judge = lambda gate, replicates, attempt: Verdict("promoted", "scripted", 1) if replicates else None
Stages.screen = lambda stages, candidates: (yield from ()) or candidates[-1]
outcome._is_slower = lambda result, threshold: False
runpy.run_module("kexp." + sys.argv.pop(1), run_name="__main__")
"""

HALTING = """
import runpy, signal
from kexp.tracking import Run

def tag(run, key, value, real=Run.tag):
    real(run, key, value)
    if key == "stage.extract":
        print("halted", run.id)
        signal.pause()

Run.tag = tag
runpy.run_module("kexp.tune", run_name="__main__")
"""

BRANCHING = """
import torch
from torch import nn

class Model(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x

def get_inputs():
    return [torch.randn(2, 8, 32)]

def get_init_inputs():
    return []
"""


def config(*overrides):
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return typed(TuneConfig, OmegaConf.to_container(hydra.compose("tune", list(overrides))))


def finish(process):
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def test_every_pair_of_sizes_is_a_scenario_and_generation_has_two_phases():
    scenarios = scenarios_of(config("batch=[1,8]", "seq=16", "workload=generate"))
    assert [dataclasses.astuple(each)[1:4] for each in scenarios] == [
        (batch, 16, phase) for batch in (1, 8) for phase in ("prefill", "decode")
    ]


def test_a_model_is_timed_with_the_systems_allocator():
    assert model_device(config("device=cpu")).allocator == "default"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=hf", "needs model.id=NAME"),
        ("model=python", "needs model.target=package.module:function"),
        ("model=python model.target=a:b seq=8", "run makes the model's inputs"),
        ("model=hf model.id=./nowhere", "there is no"),
        (f"model=hf model.id={sys.executable}", "Give the folder"),
        ("+model.depth=3", "Unknown key model.depth"),
        ("batch=0", "whole number above 0"),
        ("seq=[8,x]", "whole number above 0"),
        ("batch=9999 seq=9999", "at most"),
        ("shape=1x2x3", "batch x tokens"),
        ("shape=1x2 seq=3", "either shape, or batch and seq"),
        ("workload=train", "forward or generate"),
    ],
)
def test_bad_configuration_is_refused_before_a_model_is_loaded(overrides, message):
    with pytest.raises(KexpError, match=message):
        scenarios_of(anchored(config(*overrides.split())))


@pytest.mark.parametrize(
    ("family", "file", "taken"),
    [("cpp", "k.cpp", True), ("triton", "k.py", True), ("compile", "k.py", False), ("file", "k.cpp", False)],
)
def test_a_promoted_kernel_goes_into_the_model_or_is_left_out_with_a_note(family, file, taken):
    kernel = Candidate(family, "best", {file: ""})
    result = ShapeResult((1,), "promoted", "", None, kernel.sha256, {"eager": Interval(2, 2, 2)})
    run = [Workload(OpSpec("linear", {"has_bias": True}), (1, 2, 3)), Proposed((1,), kernel), result]
    [outcome] = gathering._outcome(SimpleNamespace(label="linear", shares={}), [run])
    assert outcome.kernel is kernel if taken else isinstance(outcome, Note)


@pytest.mark.full
def test_a_supplied_table_is_ranked_and_labelled_so(python, workdir):
    (workdir / "times.csv").write_text("name,ms\n[bold]a,1\nb,3\n")
    assert "[bold]a" in finish(python("-m", "kexp.profile", "supplied.path=times.csv", "json=result.json"))
    result = json.loads((workdir / "result.json").read_text())
    assert (result["source"], [row["share"] for row in result["targets"]]) == ("supplied", [0.75, 0.25])


@needs_compiler
@pytest.mark.full
def test_the_commands_that_each_stage_prints_lead_to_a_bundle_that_runs(python, workdir):
    pending = [["profile", *SMALL, "tracking.experiment=mine"]]
    for command, *words in pending:
        more = {"extract": ONE_SEARCH, "reintegrate": ["baselines=[eager]"]}.get(command, [])
        output = finish(python("-c", PROMOTING, command, *words, *more, "json=result.json"))
        lines = [line for line in output.partition("Next:")[2].splitlines() if "kexp.ui" not in line]
        pending += [shlex.split(line.partition("python -m kexp.")[2]) for line in lines if "python -m" in line]
    assert [words[0] for words in pending] == ["profile", "extract", "optimize", "reintegrate"]
    assert all("tracking.experiment=mine" in words for words in pending)

    result = json.loads((workdir / "result.json").read_text())
    assert (result["decision"], result["shapes"][0]["shape"]) == ("promoted", "1x8") and result["error"] < 1e-5
    assert result["candidates"][0]["name"] == "tuned kernels" and result["kernels"]
    [kernels] = Path(result["bundle"]).glob("kernels/*/kernels")
    assert {folder.name for folder in kernels.glob("*/")} == {each["sha256"][:16] for each in result["shipped"]}
    for each in result["shipped"]:
        files = (path for path in (kernels / each["sha256"][:16]).iterdir() if path.suffix != ".so")
        assert Candidate("cpp", "", {path.name: path.read_text() for path in files}).sha256 == each["sha256"]
        assert each["validation"].startswith("passed")
    spec, cpu = ModelSpec("tiny", {"layers": 1, "width": 32}), torch.device("cpu")
    model, call = load(spec, cpu).module, inputs.sample(Scenario(spec, 5, 21), cpu).kwargs
    with torch.no_grad(), kexp.runtime.apply(changed := twin(model), result["bundle"]) as handle:
        torch.testing.assert_close(changed(**call), model(**call))
        assert handle.kernel_calls


@needs_compiler
@pytest.mark.full
def test_tune_in_int8_gives_a_bundle_whose_verdict_replays_and_which_exports(python, workdir):
    (workdir / "requests.txt").write_text("\n".join(f"request number {number}" for number in range(120)))
    keys = "precision=int8", "inputs=requests.txt", "search.targets=0", "baselines=[eager]", "rewrites=none"
    finish(python("-c", PROMOTING, "tune", *SMALL[:-1], *keys, "json=result.json"))
    result = json.loads((workdir / "result.json").read_text())
    judged = result["accuracy"]["judged"]
    assert result["decision"] == "promoted" and 0 < judged["loss"] < judged["bound"] < result["accuracy"]["max_loss"]

    spec, cpu = ModelSpec("tiny", {"layers": 1, "width": 32}), torch.device("cpu")
    model, call = load(spec, cpu).module, inputs.sample(Scenario(spec, 5, 21), cpu).kwargs
    with torch.no_grad(), kexp.runtime.apply(changed := twin(model), result["bundle"]) as handle:
        torch.testing.assert_close(changed(**call), model(**call), rtol=0, atol=0.1)
        assert any("int8" in label for label in handle.kernel_calls)
    assert "in 3 of 3 decisions" in finish(python("-c", PROMOTING, "replay", "run=last"))  # two are on accuracy
    finish(python("-m", "kexp.export", f"run={result['run_id']}", "package=small"))
    [wheel] = workdir.rglob("small-*.whl")
    assert any(name.endswith("precision.json") for name in zipfile.ZipFile(wheel).namelist())


@needs_compiler
@pytest.mark.full
def test_a_killed_tune_resumes_and_a_model_that_cannot_gain_gets_no_bundle(python, workdir):
    words = [*SMALL, "search.targets=0", "baselines=[eager]", "rewrites=none", "json=result.json"]
    words += ["gate.threshold=1e6", "gate.max_waiting_share=1"]
    process = python("-c", HALTING, *words)
    killed = next(line for line in process.stdout if line.startswith("halted")).split()[1]
    process.send_signal(signal.SIGKILL)
    process.wait()

    output = finish(python("-m", "kexp.tune", *words))
    extracted = find_run(Store(workdir / "mlruns"), killed).manifest.tags["stage.extract"]
    assert f"extract: kept from run {extracted}" in output and "Kernels cannot help here" in output
    result = json.loads((workdir / "result.json").read_text())
    assert (result["decision"], result["bundle"]) == ("rejected", None)


@needs_compiler
@pytest.mark.full
def test_tune_in_bfloat16_searches_in_bfloat16(python, workdir):
    words = [*SMALL, *ONE_SEARCH, "dtype=bfloat16", "baselines=[eager]", "rewrites=none"]
    output = finish(python("-c", PROMOTING, "tune", *words))
    searched = find_run(Store(workdir / "mlruns"), "last", "optimize")
    assert searched.params["dtype"] == "bfloat16" and "== optimize" in output


@pytest.mark.full
def test_a_model_that_cannot_be_traced_is_told_so(python, workdir):
    (workdir / "branchy.py").write_text(BRANCHING)
    words = ["model=file", "model.path=branchy.py", "device=cpu", "threads=1", "baselines=[eager]", "json=result.json"]
    output = finish(python("-m", "kexp.reintegrate", *words))
    result = json.loads((workdir / "result.json").read_text())
    assert result["decision"] == "rejected" and result["summary"] in output and "cannot help" not in output
    assert "could not be traced" in result["summary"] and "branchy.py, line 7" in result["summary"]


@needs_compiler
@pytest.mark.full
def test_a_model_is_calibrated_on_replicates_from_several_processes(python, workdir):
    """The sign gate takes its 11 pairs whatever the times are."""
    words = [*SMALL, "gate=sign", "gate.max_waiting_share=1", "calibrate.decisions=1", "calibrate.gains=[]"]
    output = python("-m", "kexp.calibrate", *words, "model=tiny").communicate()[0]
    run = find_run(Store(workdir / "mlruns"), "last", "calibrate")
    assert (run.params["model"], run.result["null"]["decisions"]) == ("tiny", 1), output
    replicates = [record.replicate for record in run.records() if isinstance(record, Measured)]
    assert len(replicates) == 11 and len({replicate.worker for replicate in replicates}) > 1
    assert "1 of 1 decisions" in finish(python("-m", "kexp.replay"))
