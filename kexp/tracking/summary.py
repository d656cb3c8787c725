"""The Markdown on a run's page in MLflow. The page folds it after four lines, so the verdict comes first."""

import re
from collections.abc import Sequence
from typing import Any

from kexp.notation import ratio
from kexp.records import Interval, ShapeResult, shape_text
from kexp.tracking import metrics
from kexp.tracking.folder import StoredRun

_LIMIT = 5000  # characters in a tag
_FIGURES = 20


def summary(run: StoredRun, records: Sequence[Any]) -> str:
    lines = [f"**{_text(headline(run))}**", ""]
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
    speedup = speedup_text({name: Interval(**value) for name, value in (result.get("speedup") or {}).items() if value})
    return outcome(result).capitalize() + (f": {speedup}" if speedup else "")


def outcome(result: dict[str, Any]) -> str:
    """What any command's result comes to, in a word or two."""
    if "decision" in result:
        return str(result["decision"])
    if "passed" in result:
        return "passed" if result["passed"] else "not passed"
    return ", ".join(sorted({candidate["status"] for candidate in result.get("candidates", [])})) or "finished"


def speedup_text(speedup: dict[str, Interval] | None) -> str:
    return ", ".join(f"{ratio(interval)} over {name}" for name, interval in (speedup or {}).items())


def _cells(shape: ShapeResult) -> tuple[str, ...]:
    held = {True: " It held.", False: " It did not hold.", None: ""}[shape.held]
    hypothesis = shape.hypothesis.statement[:300] + held
    return shape_text(shape.shape), shape.decision, speedup_text(shape.speedup), shape.reason, hypothesis


def _row(*cells: str) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    """Escape Markdown with character references, since a backslash would not neutralise HTML."""
    return re.sub(r"[\\`*_\[\]<>&|~#!$@]|:(?=\S)", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
