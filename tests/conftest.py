import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kexp.cli.job import ALLOCATIONS_PER_COLLECTION
from kexp.devices.cuda import card_count
from kexp.runtime import isa
from kexp.tracking import Store
from kexp.tracking.connection import connect

REPOSITORY = Path(__file__).parents[1]
PYTHONPATH = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="session", autouse=True)
def own_locks_and_store(tmp_path_factory):
    """No test waits for the device behind another process, and none logs to the developer's own MLflow."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEXP_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        patch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def portable_levels():
    """Bundles are built for this CPU alone, which halves the compiling. A test of other levels puts these back."""
    levels = isa.PORTABLE
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(isa, "PORTABLE", ())
        yield levels


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """For tests to copy, since making MLflow's schema takes seconds."""
    return connect(Store(tmp_path_factory.mktemp("empty") / "mlruns")).store.root


@pytest.fixture
def workdir(tmp_path, empty_store):
    """A folder with an empty `mlruns`."""
    return shutil.copytree(empty_store, tmp_path / "work" / "mlruns").parent


@pytest.fixture
def python(workdir):
    """Starts Python in `workdir` with the given arguments. Its stdout and stderr come out of one pipe, as text."""
    started = []

    def start(*arguments):
        started.append(
            subprocess.Popen(
                [sys.executable, *arguments],
                cwd=workdir,
                env=os.environ | {"PYTHONPATH": PYTHONPATH, "PYTHONUNBUFFERED": "1"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def pytest_configure():
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would spend a second on the imported modules


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not card_count():
        pytest.skip("needs a CUDA GPU")
