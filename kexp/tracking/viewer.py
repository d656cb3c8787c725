"""Serves the MLflow UI on a store."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from kexp.errors import KexpError
from kexp.tracking.connection import connect
from kexp.tracking.failures import Unreachable
from kexp.tracking.recovery import recover
from kexp.tracking.store import Store

_HOST = "127.0.0.1"  # the UI has no login, so it is for this machine alone


@contextmanager
def viewer(store: Store, port: int) -> Iterator[tuple[str, subprocess.Popen[bytes] | None]]:
    """Yield the runs table's link once the UI is up, and its process, or None if the store has its own UI."""
    try:
        connection = connect(store)
    except Unreachable as error:
        raise KexpError(f"Cannot reach MLflow at {store.destination}: {error}") from error
    recover(store, connection)
    if store.is_server:
        yield connection.table_link(), None
        return
    if _answers(port):
        raise KexpError(f"Port {port} is in use, perhaps by a UI that is already running. Choose another with port=N.")
    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port), "--workers", "1"]
    command += ["--no-serve-artifacts", "--default-artifact-root", (store.root / "artifacts").as_uri()]
    command += ["--uvicorn-opts", "--log-level warning"]
    settings = {
        "MLFLOW_BACKEND_STORE_URI": store.tracking_uri,  # a password stays out of the process list
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # spares a dozen processes and 3 GB
        "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # it logs an error even for artifacts that it previews
        "PYTHONWARNINGS": "ignore",
    }
    server = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL)
    try:
        while not _answers(port):
            if server.poll() is not None:
                raise KexpError(f"The MLflow server did not start on port {port}. Its own message is above.")
            time.sleep(0.2)
        yield connection.table_link(f"http://{_HOST}:{port}"), server
    finally:
        _stop(server)


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


def _stop(server: subprocess.Popen[bytes]) -> None:
    """MLflow's command only starts the process that serves, and may leave it behind."""
    if server.poll() is not None:
        return
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                end(process)
        _, processes = psutil.wait_procs(processes, timeout=3)
    server.wait()
