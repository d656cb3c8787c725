"""Connects to MLflow: lazily, quietly, and safely alongside other processes."""

import os
import shutil
import socket
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from filelock import FileLock

from kexp.errors import KexpError
from kexp.files import drafting, write_whole
from kexp.tracking import view
from kexp.tracking.credentials import MASK, redacted
from kexp.tracking.failures import RateLimited, Refused, Unreachable, diagnose
from kexp.tracking.store import Store, sqlite_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient

T = TypeVar("T")

# MLflow reads these on import. Each of the first four would otherwise leave a thread running beside the timings.
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    "MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_FIRST_CONTACT_S = 5
_TRANSFER_S = 30
_RATE_LIMIT_RETRIES = 5  # of each request; a minute in all, unless the server's Retry-After says otherwise
_DATABASE_PORTS = {"postgresql": 5432, "mysql": 3306, "mssql": 1433}

_LOCAL_UI = "http://127.0.0.1:5000"
_TRAINING_VIEW = "workflowType=machine_learning"  # without it, a fresh browser gets the GenAI page and no runs


@dataclass(frozen=True)
class Connection:
    store: Store
    client: "MlflowClient"
    experiment_id: str

    def table_link(self, origin: str | None = None) -> str:
        if self.store.is_databricks:
            return self._experiment_page(origin)
        return f"{self._experiment_page(origin)}/runs?{_TRAINING_VIEW}&viewStateShareKey={view.NAME}"

    def run_link(self, mlflow_id: str, artifact: str | None = None) -> str:
        tab = f"/artifacts/{artifact}" if artifact else ""
        return f"{self._experiment_page(None)}/runs/{mlflow_id}{tab}?{_TRAINING_VIEW}"

    def _experiment_page(self, origin: str | None) -> str:
        if self.store.is_databricks:
            from mlflow.utils.databricks_utils import get_databricks_host_creds

            workspace = get_databricks_host_creds(self.store.tracking_uri).host.rstrip("/")
            return f"{workspace}/ml/experiments/{self.experiment_id}"
        origin = origin or (self.store.destination.replace(f"{MASK}@", "") if self.store.is_server else _LOCAL_UI)
        return f"{origin}/#/experiments/{self.experiment_id}"


def import_mlflow() -> None:
    """Takes seconds and opens no connection, so a process may do it once for all that it forks."""
    _quieten()
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401


def _quieten() -> None:
    os.environ.update(QUIET)
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "CRITICAL")  # it logs the errors that it raises, unredacted


def connect(store: Store) -> Connection:
    _quieten()
    if store.database:
        return _open_database(store, store.database)
    dialect = store.tracking_uri.partition("://")[0].partition("+")[0]
    if not store.is_server and dialect not in _DATABASE_PORTS:
        raise KexpError(
            f"{store.destination!r} is no tracking URI that kexp can use. Give http(s)://HOST:PORT, sqlite:///FILE "
            "or postgresql://..., or unset MLFLOW_TRACKING_URI."
        )
    if store.is_databricks and not store.experiment.startswith("/"):
        raise KexpError("Databricks names an experiment by its path. Give tracking.experiment=/Users/NAME/kexp.")
    if dialect in _DATABASE_PORTS:
        reach(store, lambda: _log_in(store.tracking_uri, _DATABASE_PORTS[dialect]))
    return reach(store, lambda: _open_experiment(store), _FIRST_CONTACT_S)


def reach(store: Store, step: Callable[[], T], timeout_s: int = _TRANSFER_S) -> T:
    """Run a repeatable step with a bounded wait. Whatever MLflow's back ends raise is `Unreachable` or `Refused`.

    MLflow's own retries would spend minutes on a dead server, so they are only for one that has answered 429.
    """
    with suppress(RateLimited), _requests(store, timeout_s, retries=0):
        return step()
    with _requests(store, timeout_s, _RATE_LIMIT_RETRIES):
        return step()


@contextmanager
def _requests(store: Store, timeout_s: int, retries: int) -> Iterator[None]:
    settings = {"MLFLOW_HTTP_REQUEST_TIMEOUT": timeout_s, "MLFLOW_HTTP_REQUEST_MAX_RETRIES": retries}
    ours = {name: str(value) for name, value in settings.items() if name not in os.environ}
    os.environ.update(ours)
    try:
        yield
    except (KexpError, Unreachable):
        raise
    except Exception as error:
        raise diagnose(error, store) from None  # a traceback would show the URI
    finally:
        for name in ours:
            del os.environ[name]


def _log_in(uri: str, usual_port: int) -> None:
    """MLflow would try a dead database, or a wrong password, for minutes."""
    from sqlalchemy import NullPool, create_engine, make_url

    if (url := make_url(uri)).host:  # each driver has a name of its own for a time limit
        socket.create_connection((url.host, url.port or usual_port), _FIRST_CONTACT_S).close()
    create_engine(url, poolclass=NullPool).connect().close()


def _open_database(store: Store, database: Path) -> Connection:
    import_mlflow()  # before the lock, or processes that start together would spend that time in turn

    def open_in_turn() -> Connection:
        database.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(database.with_name(f".{database.name}.lock")):
            if not database.exists() or not database.stat().st_size:
                with drafting(database, durable=True) as draft:
                    shutil.copyfile(_empty_database(), draft)
            if database.is_relative_to(store.root):
                _follow_move(store, database)
            return _open_experiment(store)

    try:
        return reach(store, open_in_turn)
    except Unreachable as error:
        raise Refused(
            f"Cannot open the MLflow store {database}: {error}. Check the space and the permissions there, "
            "or move that file away to start a new one."
        ) from error


def _empty_database() -> Path:
    """A cached database to copy. MLflow's migrations take seconds, and a kill leaves a file that never opens again."""
    import mlflow

    from kexp.runtime.native import cache_folder  # which loads torch

    path = cache_folder() / f"mlflow-{mlflow.__version__}.db"
    if not path.exists():
        with drafting(path) as draft:
            mlflow.MlflowClient(sqlite_uri(draft))
            with closing(sqlite3.connect(draft)) as sql, sql:
                sql.execute("DELETE FROM experiments")  # the default one has this folder's path; MLflow makes it again
    return path


def _follow_move(store: Store, database: Path) -> None:
    """MLflow stores absolute artifact paths, so a moved store would lose its files and a copy would share them."""
    note, here = store.root / ".location", (store.root / "artifacts").as_uri()
    before = note.read_text() if note.exists() else None
    if before == here:
        return
    if before:
        with closing(sqlite3.connect(database, timeout=20)) as sql, sql:
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                sql.execute(
                    f"UPDATE {table} SET {column} = :here || substr({column}, length(:before) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:before) + 1) = :before || '/'",
                    {"here": here, "before": before},
                )
    write_whole(note, here)


def _open_experiment(store: Store) -> Connection:
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    client = MlflowClient(store.tracking_uri)
    experiment = client.get_experiment_by_name(store.experiment)
    if experiment is None:
        artifacts = None if store.is_server else (store.root / "artifacts").as_uri()
        try:
            client.create_experiment(store.experiment, artifacts)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # else another process was quicker
                raise
        experiment = client.get_experiment_by_name(store.experiment)
    assert experiment is not None
    if experiment.lifecycle_stage != "active":
        raise KexpError(
            f"The MLflow experiment {store.experiment!r} was deleted. Choose another with tracking.experiment=NAME, or "
            f"restore it:\nMLFLOW_TRACKING_URI={redacted(store.tracking_uri)} "
            f"mlflow experiments restore --experiment-id {experiment.experiment_id}"
        )
    if experiment.tags.get(view.TAG) != view.STATE:
        client.set_experiment_tag(experiment.experiment_id, view.TAG, view.STATE)
    return Connection(store, client, experiment.experiment_id)
