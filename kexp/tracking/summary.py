"""The Markdown on a run's page in MLflow. The page folds it after four lines, so the verdict comes first."""

import re
from collections.abc import Sequence
from typing import Any

from kexp.notation import ratio
from kexp.records import Interval, ShapeResult, shape_text
from kexp.search.outcome import interval_caveat
from kexp.tracking import metrics
from kexp.tracking.folder import StoredRun

_LIMIT = 5000  # characters in a tag
_FIGURES = 20


def summary(run: StoredRun, records: Sequence[Any]) -> str:
    lines = [f"**{_text(headline(run))}** {_text(caveat(run.result or {}))}".rstrip(), ""]
    if shapes := [record for record in records if isinstance(record, ShapeResult)]:
        lines += ["| shape | decision | speedup | why | hypothesis |", "|---|---|---|---|---|"]
        lines += [_row(*_cells(shape)) for shape in shapes]
    elif figures := list(metrics.figures(run.result))[:_FIGURES]:
        lines += ["| figure | value |", "|---|---|"]
        lines += [_row(name, f"{value:.4g}") for name, value in figures]
    footer = "\n\nThe artifact `report.html` has the evidence."
    while len("\n".join(lines)) + len(footer) > _LIMIT and len(lines) > 1:
        lines.pop()
    return "\n".join(lines) + footer


def headline(run: StoredRun) -> str:
    manifest, result = run.manifest, run.result or {}
    if manifest.status != "FINISHED":
        return f"{manifest.status.capitalize()}: {manifest.tags.get('error', 'it did not run to its end')[:300]}"
    detail = _speedup_text(_speedup(result)) or result.get("unreliable")
    return outcome(result).capitalize() + (f": {detail}" if detail else "")


def caveat(result: dict[str, Any]) -> str:
    """Why a result is a promotion although one of its intervals holds 1, or ""."""
    if result.get("decision") != "promoted":
        return ""
    return interval_caveat(["promoted", *(shape["decision"] for shape in result.get("shapes", []))], _speedup(result))


def outcome(result: dict[str, Any]) -> str:
    """What any command's result comes to, in a word or two."""
    if "decision" in result:
        return str(result["decision"])
    if "passed" in result:
        return "passed" if result["passed"] else "not passed"
    if result.get("unreliable"):
        return "unreliable"
    return ", ".join(sorted({candidate["status"] for candidate in result.get("candidates", [])})) or "finished"


def _speedup(result: dict[str, Any]) -> dict[str, Interval]:
    return {name: Interval(**bounds) for name, bounds in (result.get("speedup") or {}).items() if bounds}


def _speedup_text(speedup: dict[str, Interval] | None) -> str:
    return ", ".join(f"{ratio(interval)} over {name}" for name, interval in (speedup or {}).items())


def _cells(shape: ShapeResult) -> tuple[str, ...]:
    held = {True: " It held.", False: " It did not hold.", None: ""}[shape.held]
    hypothesis = shape.hypothesis.statement[:300] + held
    why = ". ".join(filter(None, [shape.reason, interval_caveat([shape.decision], shape.speedup)]))
    return shape_text(shape.shape), shape.decision, _speedup_text(shape.speedup), why, hypothesis


def _row(*cells: str) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    """Escape Markdown with character references, since a backslash would not neutralise HTML."""
    return re.sub(r"[\\`*_\[\]<>&|~#!$@]|:(?=\S)", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
