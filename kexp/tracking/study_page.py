"""A study's page: the speedup of each edit, the incumbent's steps, the failures and the alpha spent."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kexp.errors import KexpError
from kexp.tracking import glance
from kexp.tracking.charts import Chart, Point
from kexp.tracking.folder import StoredRun
from kexp.tracking.lookup import stored_runs
from kexp.tracking.pages import Page
from kexp.tracking.store import Store
from kexp.tracking.summary import disturbance, over_eager, speedups

_WHY_LIMIT = 240  # characters


def study_page(store: Store, name: str) -> Page:
    edits: list[tuple[StoredRun, dict[str, Any]]] = []
    for run in reversed(list(stored_runs(store, "optimize"))):
        if run.params.get("study") == name and run.manifest.status != "RUNNING":
            with suppress(KexpError):  # a damaged result does not hide the others
                edits.append((run, run.result or {}))
    rows, points, steps, spent, incumbent = [], [], [], 0, 1.0
    for place, (run, result) in enumerate(edits):
        verdict, speedup = glance.run_verdict(run), speedups(result).get("eager")
        spent = (result.get("study") or {}).get("spent", int(run.manifest.tags.get("attempts_spent", spent)))
        incumbent = speedup.estimate if speedup and verdict == "promoted" else incumbent
        steps.append((place, incumbent))
        points.append(Point(place, speedup, glance.colour(verdict), bool(disturbance(result))))
        rows.append(
            {
                "run": run.manifest.name.partition(" ")[0],
                "edit": glance.edit(result) or run.params.get("family", ""),
                "verdict": verdict,
                "over eager": over_eager(result),
                "charged": str(spent),
                "why": _why(run, result)[:_WHY_LIMIT],
            }
        )
    labels = [f"{row['run']} {row['edit']}" for row in rows]
    chart = Chart("Each edit; a cross was never timed", labels, points, {"incumbent": steps}, stepped=True)
    return Page("study", name, _headline(rows, spent, edits[-1][0].params), [chart], rows)


def _why(run: StoredRun, result: dict[str, Any]) -> str:
    candidates = result.get("candidates", [])
    if candidates and all(each["status"] != "valid" for each in candidates):
        return str(candidates[0]["reason"])
    reasons = dict.fromkeys(shape["reason"] for shape in result.get("shapes", []))
    return "; ".join(reasons) or run.manifest.tags.get("error", "")


def _headline(rows: Sequence[dict[str, str]], spent: int, params: dict[str, str]) -> str:
    promoted = [row for row in rows if row["verdict"] == "promoted"]
    best = "Nothing has been promoted."
    if promoted:
        best = "The incumbent is {edit} from run {run} ({over eager} over eager).".format_map(promoted[-1])
    failed = sum(glance.colour(row["verdict"]) == glance.RED for row in rows)
    return f"{best} Runs: {len(rows)}, promoted: {len(promoted)}, failed: {failed}. {_alpha_spent(spent, params)}"


def _alpha_spent(attempts: int, params: dict[str, str]) -> str:
    """The sequential gate gives attempt k the share 1 / (k (k + 1)), and the sign gate gives each the same."""
    alpha = float(params.get("gate.alpha", math.nan))
    match params.get("gate"):
        case "sequential":
            share = attempts / (attempts + 1)
        case "sign":
            share = attempts / int(params["gate.family_size"])
        case _:
            return "Its gate has no alpha budget."
    return f"Alpha spent: {share * alpha:.2g} of {alpha:g}; attempts charged: {attempts}."
