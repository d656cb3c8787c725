import base64
import html
import re

import pytest

from kexp.records import Interval
from kexp.tracking import glance
from kexp.tracking.charts import Chart, Point
from kexp.tracking.connection import connect
from kexp.tracking.study_page import study_page
from kexp.tracking.summary import headline
from kexp.tracking.sweep_page import Job, sweep_page


@pytest.mark.full
def test_a_study_has_one_page_and_its_edits_differ_in_name_verdict_and_colour(store, record_edit, markup):
    edits = [("promoted", 2.0), ("rejected", None), ("rejected", 1.5, 1), ("promoted", 3.0, 1)]
    runs, connection = [record_edit(store, *edit) for edit in edits], connect(store)
    mirrored = [connection.client.get_run(run.id) for run in runs]
    assert [run.data.tags["verdict"] for run in mirrored] == ["promoted", "WRONG", "rejected", "promoted"]
    assert [run.data.tags["decision"] for run in mirrored] == [edit[0] for edit in edits]
    assert len({run.data.tags["mlflow.runColor"] for run in mirrored[:3]}) == 3
    assert len({run.info.run_name.partition(" ")[2] for run in mirrored}) == 4
    assert sorted(mirrored[0].data.metrics.items())[:2] == [("best/speedup", 2.0), ("best/time_us", pytest.approx(100))]

    page = study_page(store, "mine")
    assert page.charts[0].lines == {"incumbent": [(0, 2.0), (1, 2.0), (2, 2.0), (3, pytest.approx(3))]}
    assert "from run 4 (3.00x" in page.headline and "failed: 1. Alpha spent: 0.0005 of 0.001" in page.headline
    text = (store.root / "studies" / "mine.html").read_text()
    assert markup in html.unescape(text) and "<img src=x" not in text
    [own] = connection.client.search_runs([connection.experiment_id], "tags.command = 'study'")
    assert own.info.status == "FINISHED" and own.info.run_id in runs[-1].study_link
    assert [file.path for file in connection.client.list_artifacts(own.info.run_id)] == ["mine.html"]


@pytest.mark.parametrize("disturbance", [None, "a busy core"])
def test_a_speedup_from_disturbed_times_is_marked_wherever_it_is_shown(store, record_edit, disturbance):
    run = record_edit(store, "promoted", 2.0, disturbance=disturbance)
    tags, page = run.manifest.tags, study_page(store, "mine")
    lead, *_, row, _, _ = tags["mlflow.note.content"].splitlines()
    for text in (tags["speedup"], headline(run), row, page.headline, page.rows[0]["over eager"]):
        assert "2.00x" in text and ("doubtful" in text) == bool(disturbance)
    assert ("<td>doubtful: 2.00x" in (run.folder / "report.html").read_text()) == bool(disturbance)
    assert ("a busy core" in lead) == bool(disturbance)
    assert ("best/speedup" in dict(glance.figures(run.result))) != bool(disturbance)

    jobs = [Job(number, {"seed": str(number)}, None, run.result) for number in range(2)]
    for chart in (*page.charts, *sweep_page("s", jobs).charts):
        assert ("doubtful" in chart.caption) == bool(disturbance)


def test_a_doubtful_point_is_drawn_hollow():
    solid, hollow = (Point(0, Interval(2, 1.9, 2.1), glance.GREEN, doubtful) for doubtful in (False, True))
    for point, face in ((solid, glance.GREEN), (hollow, "#ffffff")):
        svg = base64.b64decode(Chart("", ["a"], [point], {}).data_uri().partition(",")[2]).decode()
        assert re.findall(rf'<use [^>]*"fill: (#\w+); stroke: {glance.GREEN}', svg)[-1] == face


def test_a_sweep_has_a_chart_along_each_key_that_it_varies(tmp_path):
    def job(number, op, shape, speedup):
        result = {"decision": "promoted", "speedup": {"eager": {"estimate": speedup, "low": None, "high": 9}}}
        return Job(number, {"op": op, "shape": shape, "seed": "1"}, None, result if speedup else None)

    page = sweep_page("s", [job(0, "$a^$", "8", 2), job(1, "$a^$", "64", 3), job(2, "b", "8", 4), job(3, "b", "64", 0)])
    by_op, by_shape = page.charts
    assert (by_op.labels, by_op.lines) == (["$a^$", "b"], {"shape=8": [(0, 2), (1, 4)], "shape=64": [(0, 3)]})
    assert by_shape.labels == ["8", "64"] and page.headline == "Jobs: 3 promoted, 1 failed."
    page.write(tmp_path / "sweep.html")
    assert (tmp_path / "sweep.html").read_text().count("data:image/svg+xml") == 2
