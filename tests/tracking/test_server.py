"""A team's set-up on the loopback interface: MLflow on PostgreSQL, with artifacts that pass through the server."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from kexp.tracking import Store, find_run
from kexp.tracking.connection import QUIET, connect
from kexp.tracking.failures import Refused

pytestmark = pytest.mark.full


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@pytest.fixture
def postgres():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert initdb, "this test needs PostgreSQL's server programs"
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    port = free_port()
    with tempfile.TemporaryDirectory() as data:
        if user:
            shutil.chown(data, user)

        def call(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "-D", data, *arguments]
            subprocess.run(command, user=user, cwd=data, check=True, stdout=subprocess.DEVNULL)

        call("initdb", "--username=kexp", "--auth=trust", "--no-sync", "--encoding=UTF8")
        call("pg_ctl", "start", "-o", f"-h 127.0.0.1 -p {port} -k {data} -F")
        yield f"postgresql+psycopg2://kexp@127.0.0.1:{port}/postgres"
        call("pg_ctl", "stop", "-m", "immediate")


@contextmanager
def mlflow_server(database, folder, port):
    command = [sys.executable, "-m", "mlflow", "server", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", database, "--artifacts-destination", str(folder / "served")]
    environment = os.environ | QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True)
    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_runs_reach_a_shared_server_once_and_open_on_another_machine(
    postgres, tmp_path, record_search, search, monkeypatch
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "120")  # a busy machine is no dead server
    port = free_port()
    store = Store(tmp_path / "laptop", f"http://127.0.0.1:{port}")
    offline = record_search(store, "offline")
    with mlflow_server(postgres, tmp_path, port):
        online = record_search(store, "online")
        record_search(store, "later")
        connection = connect(store)
        parents = connection.client.search_runs([connection.experiment_id], "tags.command = 'optimize'")
        assert sorted(run.info.run_name for run in parents) == ["1 offline", "2 online", "3 later"]
        for parent in parents:
            assert parent.info.status == "FINISHED"
            assert parent.info.artifact_uri.startswith("mlflow-artifacts:")
            samples = connection.client.get_metric_history(parent.info.run_id, "samples/8x64/confirm/candidate_ns")
            assert len(samples) == 12
        assert online.link.startswith(store.uri)

        elsewhere = Store(tmp_path / "colleague", store.uri)
        for run in (online, offline):
            fetched = find_run(elsewhere, run.id)
            assert fetched.records() == search
            assert fetched.result == run.result


@pytest.mark.parametrize(("right", "wrong"), [("kexp@", "nobody:s3cret@"), ("/postgres", "/none")])
def test_a_wrong_login_to_a_database_is_no_outage(postgres, tmp_path, right, wrong):
    with pytest.raises(Refused, match="Check the user, the password and the database"):
        connect(Store(tmp_path, wrong.join(postgres.rsplit(right, 1))))
