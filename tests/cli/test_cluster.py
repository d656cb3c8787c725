import json

import pytest

from kexp.tracking import Store
from kexp.tracking.connection import connect


@pytest.mark.full
def test_jobs_that_submitit_starts_together_take_turns_on_the_device(python, workdir):
    search = ["family=torch", "baselines=[eager]", "shape=8x64,0x1,4x32", "threads=1", "json=r.json"]
    process = python("-m", "kexp.optimize", "-m", "hydra/launcher=submitit_local", "tracking.sweep=nightly", *search)
    assert "Job 1 failed: shape '0x1'" in process.communicate()[0]
    assert process.returncode == 1

    connection = connect(Store(workdir / "mlruns"))
    second, first = connection.client.search_runs([connection.experiment_id], "tags.sweep = 'nightly'")
    assert first.info.end_time <= second.info.start_time
    [page] = connection.client.search_runs([connection.experiment_id], "tags.command = 'sweep'")
    assert "1 failed" in page.data.tags["mlflow.note.content"] and page.data.tags["verdict"] == "3 runs"
    results = json.loads((workdir / "r.json").read_text())
    assert {result["run_id"] for result in results} == {first.info.run_id, second.info.run_id}
    assert {path.name for path in workdir.iterdir()} == {"mlruns", "r.json"}
