"""The launcher, around a command that measures nothing and so starts quickly."""

import csv
import json
import os
import signal

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from omegaconf import OmegaConf

from kexp.cli.arguments import Arguments
from kexp.cli.concealment import concealed
from kexp.errors import KexpError

COMMAND = """
import os, signal, sys
from kexp.cli.launch import launch
from kexp.workflows.config.schema import OptimizeConfig
from kexp.errors import KexpError

def run_optimize(config: OptimizeConfig):
    leaked, sys.leaked = hasattr(sys, "leaked"), True
    match config.dtype:
        case "refused":
            raise KexpError("=no good")
        case "faulty":
            raise ZeroDivisionError("a fault")
        case "crashing":
            os.kill(os.getpid(), signal.SIGKILL)
        case "quoting_uri":
            raise ValueError(config.tracking.uri)
        case "measuring_uri":
            return {"length": len(config.tracking.uri)}
        case "waiting":
            print("waiting")
            signal.pause()
    speedup = {"eager": {"estimate": 2.0, "low": 0.9 if config.dtype == "noisy" else 1.5, "high": 2.5}}
    result = {"run_id": "1234", "decision": "promoted", "speedup": speedup, "passed": config.dtype != "wrong"}
    result["shapes"] = [{"decision": "promoted", "disturbance": "a busy core" if config.dtype == "busy" else None}]
    return result | {"leaked": leaked, "config": config.as_stored(), "given": sorted(config.given)}

launch("optimize", "__main__")
"""


@pytest.fixture
def run(python):
    def finish(*arguments):
        process = python("-c", COMMAND, *arguments)
        output = process.communicate()[0]
        return process.returncode, output

    return finish


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("gate.alpah=0.1", "Unknown key gate.alpah. Did you mean gate.alpha?"),
        ("+gate_=1", "Unknown key gate_. Did you mean gate?"),
        ("+given=[seed]", "Unknown key given."),
        ("op=layrnorm", "There is no op=layrnorm. Choose one of"),
        ("op=sum,gelu", "Add -m"),
        ("layernorm", "not of the form key=value"),
        ("seed=${nothing}", "Cannot work out seed"),
        ("json=mlruns", "Cannot write json=mlruns"),
    ],
)
def test_bad_input_gets_one_line_and_status_1(run, argument, message):
    status, output = run(argument)
    assert (status, output.count("\n")) == (1, 1)
    assert message in output


def test_awkward_paths_and_text_arrive_as_typed(run, workdir):
    path, statement = "new é/a=b (1),2.json", "It's fused, so (probably) faster"
    assert run(f"json={path}", f"hypothesis.statement={statement}") == (0, "")
    assert json.loads((workdir / path).read_text())["config"]["hypothesis"]["statement"] == statement


def test_the_keys_that_were_given_reach_the_command_but_not_the_stored_config(run, workdir):
    assert run("dtype=float32", "+device.index=0", "json=r.json") == (0, "")
    result = json.loads((workdir / "r.json").read_text())
    assert result["given"] == ["device.index", "dtype", "json"] and "given" not in result["config"]


@pytest.mark.parametrize(
    ("word", "uris"),
    [
        ("tracking.uri=http://me:s3cret@a", ["http://me:s3cret@a"]),
        ("tracking.uri='http://me:s3cret x@a'", ["http://me:s3cret x@a"]),
        ("tracking.uri=http://me:s3cret,'${x@a?t=s3cret", ["http://me:s3cret,'${x@a?t=s3cret"]),
        ("tracking.uri=http://me:s3cret,s3cret@a", ["http://me:s3cret,s3cret@a"]),
        ("tracking.uri=http://s3cret@a,'http://b?t=s3cret'", ["http://s3cret@a", "http://b?t=s3cret"]),
        ("tracking={uri:'http://s3cret@a'}", ["http://s3cret@a"]),
        ("tracking.uri=http://me:${oc.env:PASSWORD}@a", ["http://me:mine@a"]),
    ],
)
def test_hydra_is_given_no_secret_and_resolves_the_same_uri(monkeypatch, word, uris):
    monkeypatch.setattr(os, "environ", {"PASSWORD": "mine"})
    (given,) = Arguments.read(["-m", *concealed(word)]).overrides
    override = OverridesParser.create().parse_override(given)
    values = list(override.sweep_iterator(Transformer.encode)) if override.is_sweep_override() else [override.value()]
    assert "s3cret" not in given
    assert list(OmegaConf.create([value.strip("'") for value in values])) == uris


@pytest.mark.full
@pytest.mark.parametrize("where", ["command", "file"])
def test_no_secret_reaches_a_launchers_files_or_the_terminal(run, workdir, tmp_path, where):
    uri = "http://me@corp.example:s3cret/x@127.0.0.1:1"
    (tmp_path / "mine/lab").mkdir(parents=True)
    (tmp_path / "mine/lab/ours.yaml").write_text(f"# @package _global_\ntracking:\n  uri: {uri}\n")
    given = [f"tracking.uri={uri}"] if where == "command" else ["+lab=ours", f"--config-dir={tmp_path}/mine"]
    status, output = run("-m", "hydra/launcher=submitit_local", "dtype=measuring_uri", "json=r.json", *given)
    assert status == 0 and "s3cret" not in output
    assert json.loads((workdir / "r.json").read_text())[0]["length"] == len(uri)
    files = [path for path in workdir.rglob("*") if path.is_file()]
    assert sum(path.suffix == ".pkl" for path in files) == 2
    assert [path for path in files if b"s3cret" in path.read_bytes()] == []


@pytest.mark.full
@pytest.mark.parametrize("word", ["http://me:s3cret@a", "--uri=http://s3cret@a", "tracking.url=http://s3cret@a,b"])
def test_a_mistyped_uri_is_not_repeated(run, word):
    status, output = run(word)
    assert status == 1 and "s3cret" not in output


@pytest.mark.full
def test_a_traceback_shows_no_secret(run):
    status, output = run("dtype=quoting_uri", "tracking.uri=http://me:s3cret@127.0.0.1:1")
    assert status == 1 and "ValueError: http://***@127.0.0.1:1" in output and "s3cret" not in output


def test_a_run_id_is_never_read_as_a_number():
    assert Arguments.read(["run=1234e567"]).overrides == ["run='1234e567'"]


def test_a_sweep_over_awkward_values_is_shown_the_quoting():
    with pytest.raises(KexpError, match="quote each value"):
        Arguments.read(["-m", "candidate=é.py,b.py"])


@pytest.mark.full
def test_a_config_dir_adds_options_and_may_not_shadow_one(run, workdir):
    (workdir / "mine" / "gate").mkdir(parents=True)
    text = "\ufeffdefaults:\r\n  - sequential\r\n  - _self_\r\nalpha: 0.0001\r\n"
    (workdir / "mine/gate/strict.yaml").write_bytes(text.encode())
    assert run("gate=strict", "--config-dir", "mine", "json=r.json") == (0, "")
    gate = json.loads((workdir / "r.json").read_text())["config"]["gate"]
    assert (gate["name"], gate["alpha"]) == ("sequential", 0.0001)

    (workdir / "mine/gate/strict.yaml").write_text("alpha: [")
    status, output = run("gate=strict", "--config-dir", "mine")
    assert (status, output.count("\n")) == (1, 1) and "strict.yaml" in output

    (workdir / "mine/gate/strict.yaml").write_text("alpha: 0.01", encoding="utf-16")
    assert "not UTF-8" in run("gate=strict", "--config-dir", "mine")[1]

    (workdir / "mine/gate/sign.yaml").write_text("alpha: 0.5")
    assert "would be ignored" in run("gate=sign", "--config-dir=mine")[1]


def test_a_sweep_outlives_its_failing_jobs_and_ends_with_one_table(run, workdir):
    status, output = run("json=r.json", "-m", "dtype=wrong,refused,faulty,crashing,float32")
    assert status == 1
    assert "2.00x [1.50, 2.50]" in output and "Job 3 failed: The job's process died of SIGKILL" in output

    (table,) = workdir.glob("mlruns/sweeps/*/results.csv")
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["decision"] for row in rows] == ["promoted", "failed", "failed", "failed", "promoted"]
    assert (rows[4]["dtype"], rows[4]["speedup/eager/low"], rows[1]["error"]) == ("float32", "1.5", "'=no good")

    results = json.loads((workdir / "r.json").read_text())
    assert [result["leaked"] for result in results] == [False, False]
    assert {result["config"]["tracking"]["sweep"] for result in results} == {table.parent.name}
    assert {path.name for path in workdir.iterdir()} == {"mlruns", "r.json"}


@pytest.mark.full
def test_a_sweep_explains_a_promotion_whose_interval_holds_1(run):
    _, output = run("-m", "dtype=float32,noisy")
    assert "Job 1: The interval over eager" in output and "Job 0: The interval" not in output


@pytest.mark.full
def test_a_sweep_marks_a_speedup_from_disturbed_times(run, workdir):
    _, output = run("-m", "dtype=float32,busy")
    (folder,) = workdir.glob("mlruns/sweeps/*")
    assert "Job 1: The reported times are doubtful: a busy core." in output
    assert output.count("doubtful: 2.00x") == (folder / "sweep.html").read_text().count("doubtful: 2.00x") == 1
    rows = csv.DictReader((folder / "results.csv").read_text().splitlines())
    assert [row["disturbance"] for row in rows] == ["", "a busy core"]


@pytest.mark.full
@pytest.mark.parametrize(("values", "status"), [("float32,float16", 0), ("wrong,float32", 3)])
def test_a_sweep_has_the_status_of_its_worst_job(run, values, status):
    assert run("-m", f"dtype={values}")[0] == status


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_sweep_ends_its_job_and_starts_no_other(python, number):
    process = python("-c", COMMAND, "-m", "dtype=waiting,float32")
    assert "waiting\n" in process.stdout
    process.send_signal(number)
    assert "Job 1" not in process.stdout.read()  # the pipe closes only when the job has ended too
    assert process.wait() in (128 + number, -number)


@pytest.mark.full
def test_the_slurm_config_composes(run):
    status, output = run("hydra/launcher=slurm", "hydra.launcher.partition=fast", "--cfg", "hydra")
    assert status == 0 and "SlurmLauncher" in output and "exclusive: true" in output


@pytest.mark.full
def test_the_console_command_lists_the_commands_and_explains_their_keys(python):
    assert "replay " in python("-m", "kexp").communicate()[0]
    usage = python("-m", "kexp", "optimize", "--help").communicate()[0]
    assert "gate=sequential  # block, sequential, sign" in usage and "threshold: 0.01  # " in usage
    assert "There is no command 'optimise'" in python("-m", "kexp", "optimise").communicate()[0]
