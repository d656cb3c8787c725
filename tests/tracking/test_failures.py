"""MLflow's own client against its own server code, behind a front that answers some requests with an error."""

import logging
import sqlite3
import sys
import threading
from contextlib import closing
from dataclasses import dataclass, field, replace

import pytest

from kexp.tracking import Store, find_run
from kexp.tracking.connection import Connection, connect
from kexp.tracking.failures import Refused


@dataclass
class Front:
    store: Store
    backend: Store
    replies: dict = field(default_factory=dict)  # a part of a path, to the statuses and bodies that it gets first

    def statuses(self):
        connection = connect(self.backend)
        return [run.info.status for run in connection.client.search_runs([connection.experiment_id])]


@pytest.fixture
def front(store, tmp_path, monkeypatch):
    from mlflow.server import app, handlers
    from werkzeug.serving import make_server

    monkeypatch.setattr(handlers, "_tracking_store", connect(store).client._tracking_client.store)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "120")  # a busy machine is no dead server
    monkeypatch.setattr(logging.getLogger("werkzeug"), "disabled", True)

    def answer(request, respond):
        queue = next((queue for part, queue in front.replies.items() if part in request["PATH_INFO"] and queue), None)
        if not queue:
            return app(request, respond)
        status, body = queue.pop()
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        respond(f"{status} Error", [("Content-Length", str(len(body)))])
        return [body.encode()]

    server = make_server("127.0.0.1", 0, answer)
    front = Front(Store(tmp_path / "laptop", f"http://me:s3cret/x@127.0.0.1:{server.port}"), store)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    yield front
    server.shutdown()
    thread.join()


@pytest.mark.full
@pytest.mark.parametrize(
    ("status", "body", "remedy"),
    [
        (401, "You are not authenticated", "MLFLOW_TRACKING_TOKEN"),
        (401, '{"error_code": "UNAUTHENTICATED"}', "MLFLOW_TRACKING_TOKEN"),
        (401, '{"detail": "Unauthorized"}', "credentials"),
        (403, "Permission denied", "Ask for permission"),
        (404, "<html>", "address of an MLflow server"),
        (200, "<html>Sign in</html>", "login page"),
    ],
)
def test_a_refusal_ends_the_command_before_its_work_and_names_the_remedy(front, record_search, status, body, remedy):
    front.replies["/api"] = [(status, body)]
    with pytest.raises(Refused, match=remedy) as raised:
        record_search(front.store)
    assert "s3cret" not in str(raised.value) and not front.statuses()


@pytest.mark.full
@pytest.mark.parametrize("status", [500, 502, 503])
def test_an_outage_is_a_warning_and_the_run_is_uploaded_later(front, record_search, caplog, status):
    front.replies["/api"] = [(status, "down")]
    record_search(front.store)
    assert "the next command that can will upload it" in caplog.text
    assert front.statuses() == ["FINISHED"] * 3


@pytest.mark.full
def test_a_run_that_may_be_created_but_not_written_is_not_left_running(front, record_search):
    front.replies["log-batch"] = [(403, "Permission denied")] * 9
    with pytest.raises(Refused, match="Ask for permission"):
        record_search(front.store)
    assert front.statuses() == ["FAILED"]


@pytest.mark.full
def test_a_429_is_retried_at_every_step(front, record_search, caplog):
    front.replies = {part: [(429, "slow down")] * 2 for part in ("get-by-name", "runs/create", "log-batch", "update")}
    run = record_search(front.store)
    assert not any(front.replies.values()) and "MLflow" not in caplog.text
    assert front.statuses() == ["FINISHED"] * 3 and not list(front.store.pending.iterdir())
    assert run.link.startswith("http://127.0.0.1:")
    assert find_run(replace(front.store, root=front.store.root / "elsewhere"), run.id).result == run.result


def test_a_missing_artifact_library_is_named_and_leaves_no_run_running(store, record_search, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    client = connect(store).client
    experiment = client.create_experiment("remote", "s3://bucket/kexp")
    run = record_search(replace(store, experiment="remote"))
    assert "pip install boto3" in caplog.text
    assert [each.info.status for each in client.search_runs([experiment])] == ["FINISHED"] * 3
    assert (store.pending / run.folder.name).exists()


def test_a_database_of_another_version_says_how_to_upgrade(store):
    with closing(sqlite3.connect(store.database)) as sql, sql:
        sql.execute("UPDATE alembic_version SET version_num = 'older'")
    with pytest.raises(Refused, match="mlflow db upgrade") as raised:
        connect(store)
    assert "space" not in str(raised.value).rpartition(":")[2]


def test_databricks_links_lead_to_the_workspace(monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")  # the link is then made from these alone
    monkeypatch.setenv("DATABRICKS_HOST", "https://workspace.invalid/")
    monkeypatch.setenv("DATABRICKS_TOKEN", "s3cret")
    link = Connection(Store(uri="databricks"), None, "7").run_link("abc")
    assert link.partition("?")[0] == "https://workspace.invalid/ml/experiments/7/runs/abc"


def test_the_experiment_comes_from_the_environment_unless_it_is_given(monkeypatch):
    assert Store(experiment=None).experiment == "kexp"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "lab")
    assert (Store(experiment=None).experiment, Store(experiment="kexp").experiment) == ("lab", "kexp")


def test_a_space_in_the_path_needs_no_decoding(tmp_path):
    assert Store(tmp_path / "my project").tracking_uri == f"sqlite:///{tmp_path}/my project/mlflow.db"
