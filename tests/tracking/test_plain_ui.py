"""A plain `mlflow ui` opens MLflow's default store, which `scripts/run` links to kexp's in the clone."""

import os
import shutil
import subprocess
from pathlib import Path

from kexp.tracking import Store


def run_script(clone, folder):
    shutil.copytree(Path(__file__).parents[2] / "scripts", clone / "scripts", dirs_exist_ok=True)
    subprocess.run([clone / "scripts/run", "ui"], cwd=folder, env=os.environ | {"KEXP_PYTHON": "true"}, check=True)


def test_mlflows_default_store_in_the_clone_has_the_runs(workdir, record_search, monkeypatch):
    from mlflow import MlflowClient
    from mlflow.store.tracking import DEFAULT_TRACKING_URI

    run_script(workdir, workdir)
    run = record_search(Store(workdir / "mlruns"))
    monkeypatch.chdir(workdir)
    assert MlflowClient(DEFAULT_TRACKING_URI).get_run(run.id).data.tags["verdict"] == "promoted"


def test_no_link_is_made_elsewhere_or_over_a_database(tmp_path):
    clone, elsewhere = tmp_path / "clone", tmp_path / "elsewhere"
    elsewhere.mkdir()
    run_script(clone, elsewhere)
    assert not list(elsewhere.iterdir())
    (clone / "mlflow.db").write_text("mine")
    run_script(clone, clone)
    assert (clone / "mlflow.db").read_text() == "mine"
    (clone / "mlflow.db").unlink()
    (clone / "mlflow.db").symlink_to("unmounted/mine.db")
    run_script(clone, clone)
    assert (clone / "mlflow.db").readlink() == Path("unmounted/mine.db")
