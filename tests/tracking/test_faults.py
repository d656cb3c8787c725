import itertools
import os
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from dataclasses import replace
from pathlib import Path

import pytest

import kexp
from kexp.errors import KexpError
from kexp.records import Note
from kexp.tracking import Store, StoredRun, find_run, start_run
from kexp.tracking.connection import connect


def spawn(store, body):
    code = "from kexp.records import *\nfrom kexp.tracking import *\n" + textwrap.dedent(body)
    environment = os.environ | {"PYTHONPATH": str(Path(kexp.__file__).parents[1])}
    return subprocess.Popen(
        [sys.executable, "-c", code], cwd=store.root.parent, env=environment, stdout=subprocess.PIPE, text=True
    )


def status(store, run_id):
    return connect(store).client.get_run(run_id).info.status


@pytest.mark.full
def test_a_killed_run_is_marked_by_the_next_command_and_a_live_one_is_not(store, record_search):
    process = spawn(
        store,
        """
        import signal
        with start_run(Store(), "optimize", "name", {}, {}) as run:
            run.add(Note("so far"))
            print(run.id, flush=True)
            signal.pause()
        """,
    )
    try:
        run_id = process.stdout.readline().strip()
        record_search(store)
        assert status(store, run_id) == "RUNNING"
    finally:
        process.kill()
        process.wait()
    record_search(store)
    assert status(store, run_id) == "KILLED"
    assert find_run(store, run_id).records() == [Note("so far")]
    assert not list(store.pending.iterdir())


@pytest.mark.parametrize(("nth", "statuses"), [(1, ["KILLED"]), (2, ["FINISHED"] * 3)])
def test_an_interrupt_in_a_call_to_mlflow_leaves_no_run_open_or_doubled(
    store, record_search, monkeypatch, nth, statuses
):
    connection = connect(store)
    calls, real = itertools.count(1), type(connection.client).create_run

    def create_run(*arguments):
        created = real(*arguments)
        if next(calls) == nth:
            raise KeyboardInterrupt
        return created

    monkeypatch.setattr(type(connection.client), "create_run", create_run)
    with pytest.raises(KeyboardInterrupt):
        record_search(store)
    assert [run.info.status for run in connection.client.search_runs([connection.experiment_id])] == statuses


def test_a_run_that_waits_for_its_upload_reaches_a_database_that_has_replaced_its_own(
    store, empty_store, tmp_path, record_search
):
    waiting = record_search(store)
    (store.pending / waiting.folder.name).touch()
    there = Store(shutil.copytree(empty_store, tmp_path / "there"))
    for folder in (store.runs, store.pending):
        shutil.copytree(folder, there.root / folder.name)
    record_search(there)
    connection = connect(there)
    (uploaded,) = connection.client.search_runs([connection.experiment_id], f"tags.run_id = '{waiting.id}'")
    assert uploaded.info.status == "FINISHED" and "samples/8x64/confirm/candidate_ns" in uploaded.data.metrics


@pytest.mark.full
def test_eight_processes_start_on_an_empty_store(tmp_path):
    store = Store(tmp_path / "mlruns")
    body = "with start_run(Store(), 'check', 'name', {}, {}) as run: run.finish({})"
    assert [process.wait() for process in [spawn(store, body) for _ in range(8)]] == [0] * 8
    connection = connect(store)
    assert [run.info.status for run in connection.client.search_runs([connection.experiment_id])] == ["FINISHED"] * 8
    assert list(tmp_path.iterdir()) == [store.root]


@pytest.mark.full
def test_a_kill_while_the_store_is_made_does_not_break_it(tmp_path, record_search, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    store = Store(tmp_path / "mlruns")
    process = spawn(store, "with start_run(Store(), 'check', 'name', {}, {}): pass")
    while process.poll() is None and not list(tmp_path.glob("cache/**/*.db*")):
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert status(store, record_search(store).id) == "FINISHED"
    assert [path.name for path in store.root.glob("*.db")] == ["mlflow.db"]


def test_new_stores_share_no_path(tmp_path, monkeypatch):
    for folder in (tmp_path / "first", tmp_path / "second"):
        folder.mkdir()
        monkeypatch.chdir(folder)
        experiments = connect(Store()).client.search_experiments()
        assert {experiment.name for experiment in experiments} == {"Default", "kexp"}
        assert all(str(folder) in experiment.artifact_location for experiment in experiments)


@pytest.mark.parametrize("scheme", ["http", "postgresql"])
def test_work_goes_on_without_the_server_and_is_not_sent_to_another_store(store, record_search, caplog, scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = record_search(replace(store, uri=f"{scheme}://127.0.0.1:{closed.getsockname()[1]}"))
    assert caplog.text.count("Cannot log to MLflow") == 1
    assert find_run(store, run.id).result["decision"] == "promoted"
    record_search(store)
    assert list(store.pending.iterdir()) == [store.pending / run.folder.name]


@pytest.mark.full
def test_a_full_disk_is_a_clear_error_and_leaves_whole_records(store):
    process = spawn(
        store,
        """
        import resource
        from kexp.errors import KexpError
        try:
            with start_run(Store(), "optimize", "name", {}, {}) as run:
                resource.setrlimit(resource.RLIMIT_FSIZE, (2500, 2500))
                for _ in range(9):
                    run.add(Note("x" * 1000))
        except KexpError as error:
            print(run.id, error)
        """,
    )
    run_id, message = process.communicate()[0].split(maxsplit=1)
    assert "Cannot write" in message and "records.jsonl" in message
    with start_run(store, "check", "name", {}, {}):
        assert status(store, run_id) == "FAILED"
    assert find_run(store, run_id).records() == [Note("x" * 1000)] * 2


def test_a_folder_that_cannot_be_written_is_a_clear_error(tmp_path, record_search):
    if os.geteuid() == 0:  # permissions do not bind root
        (tmp_path / "mlruns").touch()
    tmp_path.chmod(0o555)
    with pytest.raises(KexpError, match="Cannot write"):
        record_search(Store(tmp_path / "mlruns"))


def test_a_damaged_database_is_a_clear_error(store, record_search):
    store.database.write_text("not a database, " * 100)
    with pytest.raises(KexpError, match="Cannot open the MLflow store"):
        record_search(store)


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_store_has_its_own_artifacts(store, tmp_path, record_search, transfer):
    old = record_search(store)
    there = Store(transfer(store.root, tmp_path / "there"))
    new, client = record_search(there), connect(there).client
    for run in (old, new):
        assert client.get_run(run.id).info.artifact_uri.startswith(there.root.as_uri())
        assert "result.json" in {file.path for file in client.list_artifacts(run.id)}
    assert not (store.root / "artifacts" / new.id).exists()


def test_a_deleted_experiment_gets_a_clear_message(store, record_search):
    connection = connect(store)
    connection.client.delete_experiment(connection.experiment_id)
    with pytest.raises(KexpError, match=r"'kexp' was deleted.*tracking\.experiment"):
        record_search(store)


def test_a_folder_is_refused_as_a_tracking_uri(store, record_search):
    with pytest.raises(KexpError, match="sqlite:///FILE"):
        record_search(replace(store, uri="file:./mlruns"))


def test_a_command_opens_none_of_a_thousand_earlier_runs(store, record_search, monkeypatch):
    for number in range(1000):
        (store.runs / f"20200101-000000-{number:06}-optimize-000000").mkdir(parents=True)
    opened, real = [], StoredRun.open
    monkeypatch.setattr(StoredRun, "open", lambda folder: opened.append(folder) or real(folder))
    run = record_search(store)
    assert find_run(store, "last").id == run.id
    assert opened == [run.folder]
