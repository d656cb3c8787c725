"""`optimize` on a folder of problems, from end to end."""

import csv
import json

import pytest

from kexp.tracking import Store
from kexp.tracking.connection import connect

pytestmark = pytest.mark.full

KEYS = ("op=file", "op.path=problems", "device=cpu", "threads=1", "baselines=[eager]", "json=result.json")
STEADY = ("gate.max_waiting_share=1", "gate.max_drift=1e9")
FILE = """
import os, time, torch

rows = 8

class {name}(torch.nn.Module):
    def forward(self, x):
        {step}
        return x.flip(0)

def get_inputs():
    return [torch.randn(rows, 16)]

def get_init_inputs():
    return []
"""
# The file's name: a step of the problem, one of its solution, and the status that follows.
SUITE = {
    "1_sleeps.PY": ("time.sleep(0.002)", "pass", "promoted"),
    "2_hangs.py": ("time.sleep(1e6)", "pass", "failed"),
    "3_wrong.py": ("pass", "x = x.abs()", "wrong"),
    "4_crashes.py": ("os.abort()", "pass", "failed"),
    "5_killed.py": ("os.kill(os.getpid(), 9)", "pass", "failed"),
    "6_large.py": ("torch.zeros(10**13)", "pass", "skipped"),
    "7_grows.py": ("kept = [bytearray(b'x') * 2**24 for _ in range(80)]; time.sleep(1e6)", "pass", "skipped"),
    "10_unfinished.py": ("x +", "pass", "failed"),
    "=cmd.py": ("pass", None, "no_solution"),
}


@pytest.fixture
def folders(workdir):
    for folder in ("problems", "solutions"):
        (workdir / folder).mkdir()
    for name, (step, solution_step, _) in SUITE.items():
        (workdir / "problems" / name).write_text(FILE.format(name="Model", step=step))
        if solution_step:
            sample = f"level_1_problem_{name.partition('_')[0]}_sample_0_kernel.py"
            (workdir / "solutions" / sample).write_text(FILE.format(name="ModelNew", step=solution_step))


def test_a_suite_survives_each_problem_resumes_and_is_scored_over_all_of_them(python, workdir, folders):
    command = ("-m", "kexp.optimize", *KEYS, *STEADY, "candidate=solutions", "+op.sizes={rows:4}")
    first = python(*command)
    assert any("2_hangs.py" in line for line in first.stdout)
    first.kill()
    first.wait()
    second = python(*command, "limits.timeout_s=8", "limits.memory_gib=1")
    output = second.communicate()[0]
    assert second.returncode == 0 and "1 results stand" in output, output

    result = json.loads((workdir / "result.json").read_text())
    problems = {each["name"]: each for each in result["problems"]}
    assert [(name, each["status"]) for name, each in problems.items()] == [(name, x[2]) for name, x in SUITE.items()]
    causes = ["stopped after 8 s", "(4x16,", "SIGABRT", "SIGKILL", "needs at least", "stopped at 1.0 GiB", "line 8"]
    for problem, cause in zip(result["problems"][1:], causes, strict=False):
        assert cause in problem["reason"]
    assert result["fast_p"] == {"eager": {"0": 1 / 9, "1": 1 / 9, "2": 1 / 9}}
    assert (result["promoted"]["count"], result["generated"]["count"]) == (1, 0)
    assert "fast_0 11.1%, fast_1 11.1%, fast_2 11.1%" in output
    with (workdir / result["table"]).open() as table:
        assert [row["problem"] for row in csv.DictReader(table)] == [*list(SUITE)[:-1], "'=cmd.py"]

    client = connect(Store(workdir / "mlruns")).client
    parent, resumed, new = map(
        client.get_run, (result["run_id"], problems["1_sleeps.PY"]["run_id"], problems["3_wrong.py"]["run_id"])
    )
    assert parent.data.metrics["fast_p/eager/1"] == 1 / 9
    assert "results.csv" in [each.path for each in client.list_artifacts(result["run_id"])]
    assert new.data.tags["mlflow.parentRunId"] == result["run_id"]
    assert resumed.data.tags["mlflow.parentRunId"] == parent.data.tags["resumes"]
    assert client.get_run(parent.data.tags["resumes"]).info.status == "KILLED"
