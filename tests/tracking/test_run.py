import json
import math
import subprocess
import threading
from pathlib import Path

import pytest

from kexp.errors import KexpError
from kexp.records import Candidate, Note, Proposed, Trial
from kexp.tracking import find_run, start_run
from kexp.tracking.connection import connect
from kexp.tracking.mirror import Mirror


def children(connection, run):
    found = connection.client.search_runs([connection.experiment_id], f"tags.mlflow.parentRunId = '{run.id}'")
    return {child.info.run_name: child for child in found}


def history(connection, run_id, key):
    points = connection.client.get_metric_history(run_id, key)
    return [point.value for point in sorted(points, key=lambda point: point.step)]


def test_a_run_is_mirrored_with_a_child_for_each_candidate(store, record_search, search, markup):
    run, connection = record_search(store), connect(store)
    parent = connection.client.get_run(run.id)
    assert parent.info.status == "FINISHED"
    assert parent.data.tags["decision"] == "promoted"
    assert parent.data.metrics["speedup/eager"] == 2.0
    assert parent.data.metrics["shapes/8x64/peak_bytes/eager"] == 32
    assert {"op", "python", "kexp_revision", "kexp_dirty"} <= parent.data.params.keys()
    assert history(connection, run.id, "samples/8x64/confirm/candidate_ns") == [100.0, 100.0, 101.0] * 4
    assert {"result.json", "report.html", "sources"} <= {file.path for file in connection.client.list_artifacts(run.id)}

    found = children(connection, run)
    assert {name: child.data.tags["status"] for name, child in found.items()} == {"fast": "valid", markup: "wrong"}
    fast = found["fast"].info.run_id
    assert found["fast"].data.params["sha256"] == search[1].candidate.sha256
    assert history(connection, fast, "samples/8x64/screen/candidate_ns") == [99.0, 98.0]
    assert {file.path for file in connection.client.list_artifacts(fast)} == {"kernel.py", "sum.cpp", "sum.cpp.txt"}


def test_a_check_has_a_decision_and_its_candidates_figures_stay_off_the_parent(store):
    with start_run(store, "check", "name", {}, {}) as run:
        run.finish({"passed": False, "candidates": [{"shape": "8x64", "budget_used": used} for used in (0.5, 9.0)]})
    data = connect(store).client.get_run(run.id).data
    assert (data.tags["decision"], data.metrics) == ("not passed", {"passed": 0.0})


def test_sources_and_records_are_on_disk_as_soon_as_they_are_added(store, search):
    with start_run(store, "optimize", "name", {}, {}) as run:
        run.add(search[1])
        assert (run.sources / search[1].candidate.sha256 / "sum.cpp").read_text() == "float sum;\n"
        assert find_run(store, run.id).records() == [search[1]]


def test_syncing_in_steps_or_all_over_again_logs_each_sample_once(store, search):
    with start_run(store, "optimize", "name", {}, {}) as run:
        for record in search:
            run.add(record)
            run.sync()
    stored, connection = find_run(store, run.id), connect(store)
    stored.manifest.mlflow_id = None
    Mirror(connection, stored).push()
    assert history(connection, run.id, "samples/8x64/confirm/incumbent_ns") == [200.0, 202.0, 201.0] * 4
    assert len(connection.client.search_runs([connection.experiment_id])) == 3


def test_tracking_leaves_no_thread_behind(store, record_search):
    before = set(threading.enumerate())
    record_search(store)
    assert set(threading.enumerate()) <= before


def test_records_come_back_typed_and_a_torn_last_line_is_left_out(store, record_search, search):
    run = record_search(store)
    with run.journal.open("a") as file:
        file.write('{"type": "Tri')
    assert find_run(store, "last").records() == search


def test_a_result_is_strict_json_while_records_keep_infinities(store):
    trial = Trial((1,), "hash", "wrong", budget_used=math.inf)
    with start_run(store, "check", "name", {}, {}) as run:
        run.add(trial)
        result = run.finish({"error": math.nan, "bundle": Path("/bundle")})
    assert result == {"schema": 1, "run_id": run.id, "error": None, "bundle": "/bundle"}
    assert json.loads((run.folder / "result.json").read_text()) == result
    assert run.records() == [trial]


def test_awkward_keys_and_text_and_a_param_that_changes_do_not_stop_the_mirror(store):
    not_utf8 = "caf\udce9.py"
    with start_run(store, "check", not_utf8, {}, {"a(b)=[c]": "x" * 9000, "threads": 1, "file": not_utf8}) as run:
        run.add(Note(not_utf8))
        run.describe({"threads": 2})
        run.finish({"../up": 1, "a//b": {"": 2}})
    assert find_run(store, run.id).params["file"] == not_utf8
    assert connect(store).client.get_run(run.id).info.status == "FINISHED"


@pytest.mark.parametrize(("error", "status"), [(KexpError("no compiler"), "FAILED"), (KeyboardInterrupt(), "KILLED")])
def test_a_run_that_does_not_finish_says_so_and_keeps_its_records(store, error, status):
    with pytest.raises(type(error)), start_run(store, "optimize", "name", {}, {}) as run:
        run.add(Note("so far"))
        raise error
    assert connect(store).client.get_run(run.id).info.status == status
    assert find_run(store, run.id).records() == [Note("so far")]


def test_a_source_cannot_leave_its_folder(store):
    with start_run(store, "check", "name", {}, {}) as run, pytest.raises(KexpError, match="outside"):
        run.add(Proposed((1,), Candidate("file", "k", {"../../k.py": ""})))


def test_the_working_directory_revision_and_its_changes_are_recorded(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("k.py").write_text("1")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "k.py"], ["commit", "-qm", "First"]):
        subprocess.run([*git, *arguments], check=True)
    for dirty in ("false", "true"):
        with start_run(store, "check", "name", {}, {}) as run:
            assert run.params["workdir_dirty"] == dirty
        Path("k.py").write_text("2")
    assert run.params["workdir_revision"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def test_last_is_the_latest_finished_run_of_the_command(store, record_search):
    first = record_search(store)
    with start_run(store, "check", "name", {}, {}) as second:
        second.finish({})
    with start_run(store, "optimize", "still running", {}, {}):
        assert find_run(store, "last").id == second.id
        assert find_run(store, "last", "optimize").id == find_run(store, first.id[:8]).id == first.id
    with pytest.raises(KexpError, match="one of `profile` is needed"):
        find_run(store, first.id, "profile")


@pytest.mark.parametrize("which", ["last", "0" * 32, "../elsewhere", "x' OR '1"])
def test_an_unknown_run_is_a_clear_error(store, which):
    with pytest.raises(KexpError, match=r"There is no|neither"):
        find_run(store, which)
