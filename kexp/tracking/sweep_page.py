"""A sweep's page: a chart of the speedup along each key that was varied, and a row for each job."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kexp.tracking import glance
from kexp.tracking.charts import Chart, Point
from kexp.tracking.pages import Page
from kexp.tracking.summary import disturbance, over_eager, speedups


@dataclass(frozen=True)
class Job:
    number: int
    overrides: dict[str, str]
    json: str | None
    result: dict[str, Any] | None = None
    error: str | None = "it has not finished"
    link: str | None = None  # of the sweep's page in MLflow

    @property
    def verdict(self) -> str:
        return glance.verdict(self.result) if self.result else "failed"


def varied_keys(jobs: Sequence[Job]) -> list[str]:
    keys = dict.fromkeys(key for job in jobs for key in job.overrides)
    return [key for key in keys if len({job.overrides.get(key) for job in jobs}) > 1]


def sweep_page(name: str, jobs: Sequence[Job]) -> Page:
    keys, rows = varied_keys(jobs), []
    for job in jobs:
        row = {"job": str(job.number), **{key: job.overrides.get(key, "") for key in keys}, "verdict": job.verdict}
        run = job.error or (job.result or {}).get("run_id", "")
        rows.append(row | {"over eager": over_eager(job.result or {}), "run or error": run})
    verdicts = [job.verdict for job in jobs]
    tally = ", ".join(f"{verdicts.count(each)} {each}" for each in dict.fromkeys(verdicts))
    charts = [_chart(jobs, key, keys) for key in keys] if any(row["over eager"] for row in rows) else []
    return Page("sweep", name, f"Jobs: {tally}.", charts, rows)


def _chart(jobs: Sequence[Job], axis: str, keys: Sequence[str]) -> Chart:
    """A line joins the jobs that differ only along the axis."""
    labels = list(dict.fromkeys(job.overrides.get(axis, "") for job in jobs))
    points, lines = [], defaultdict(list)
    for job in jobs:
        result = job.result or {}
        place, speedup = labels.index(job.overrides.get(axis, "")), speedups(result).get("eager")
        points.append(Point(place, speedup, glance.colour(job.verdict), bool(disturbance(result))))
        if speedup:
            others = " ".join(f"{key}={job.overrides.get(key, '')[-24:]}" for key in keys if key != axis)
            lines[others].append((place, speedup.estimate))
    return Chart(f"By {axis}", labels, points, lines)
