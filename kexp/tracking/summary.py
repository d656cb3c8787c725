"""The Markdown on a run's page in MLflow. The page folds it after four lines, so the verdict comes first."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kexp.notation import doubt, ratio
from kexp.records import Interval, ShapeResult, shape_text
from kexp.search.outcome import interval_caveat
from kexp.tracking import metrics
from kexp.tracking.folder import StoredRun

_LIMIT = 5000  # characters in a tag
_FIGURES = 20


def summary(run: StoredRun, records: Sequence[Any]) -> str:
    rows = [_cells(record) for record in records if isinstance(record, ShapeResult)]
    figures = [{"figure": name, "value": f"{value:.4g}"} for name, value in metrics.figures(run.result)][:_FIGURES]
    footer = "The artifact `report.html` has the evidence."
    return markdown(headline(run), rows or figures, footer, remarks(run.result or {}))


def markdown(lead: str, rows: Sequence[Mapping[str, str]], footer: str, remark: str = "") -> str:
    """A bold line and a table, with as many of the rows as fit in a tag."""
    lines = [f"**{_text(lead)}** {_text(remark)}".rstrip(), ""]
    if rows:
        lines += [_row(*rows[0]), "|---" * len(rows[0]) + "|", *(_row(*row.values()) for row in rows)]
    while len("\n".join([*lines, "", footer])) > _LIMIT and len(lines) > 1:
        lines.pop()
    return "\n".join([*lines, "", footer])


def headline(run: StoredRun) -> str:
    manifest, result = run.manifest, run.result or {}
    if manifest.status != "FINISHED":
        return f"{manifest.status.capitalize()}: {manifest.tags.get('error', 'it did not run to its end')[:300]}"
    candidates = result.get("candidates", [])
    if candidates and all(each.get("reason") and each["status"] != "valid" for each in candidates):
        return f"{outcome(result).capitalize()}: " + "{name}, {status}: {reason:.300}".format_map(candidates[0])
    detail = _speedup_text(speedups(result), disturbance(result)) or result.get("unreliable")
    return outcome(result).capitalize() + (f": {detail}" if detail else "")


def remarks(result: dict[str, Any]) -> str:
    """What a reader must know before quoting the result's speedup, or ""."""
    return f"{doubt(disturbance(result))} {caveat(result)}".strip()


def disturbance(result: dict[str, Any]) -> str | None:
    """Why the times of any of its shapes are doubtful."""
    return next(filter(None, (shape.get("disturbance") for shape in result.get("shapes", []))), None)


def caveat(result: dict[str, Any]) -> str:
    """Why a result is a promotion although one of its intervals holds 1, or ""."""
    if result.get("decision") != "promoted":
        return ""
    return interval_caveat(["promoted", *(shape["decision"] for shape in result.get("shapes", []))], speedups(result))


def outcome(result: dict[str, Any]) -> str:
    """What any command's result comes to, in a word or two."""
    if "decision" in result:
        return str(result["decision"])
    if "passed" in result:
        return "passed" if result["passed"] else "not passed"
    if result.get("unreliable"):
        return "unreliable"
    return ", ".join(sorted({candidate["status"] for candidate in result.get("candidates", [])})) or "finished"


def speedups(result: dict[str, Any]) -> dict[str, Interval]:
    return {name: Interval(**bounds) for name, bounds in (result.get("speedup") or {}).items() if bounds}


def over_eager(result: dict[str, Any]) -> str:
    """The speedup as a table's cell, which is empty if nothing was timed."""
    speedup = speedups(result).get("eager")
    return ratio(speedup, disturbance(result)) if speedup else ""


def _speedup_text(speedup: dict[str, Interval] | None, disturbance: str | None) -> str:
    text = ", ".join(f"{ratio(interval)} over {name}" for name, interval in (speedup or {}).items())
    return f"{text} (doubtful times)" if disturbance else text


def _cells(shape: ShapeResult) -> dict[str, str]:
    held = {True: " It held.", False: " It did not hold.", None: ""}[shape.held]
    hypothesis = shape.hypothesis.statement[:300] + held
    why = ". ".join(filter(None, [shape.reason, interval_caveat([shape.decision], shape.speedup)]))
    named = {"shape": shape_text(shape.shape), "decision": shape.decision}
    return named | {"speedup": _speedup_text(shape.speedup, shape.disturbance), "why": why, "hypothesis": hypothesis}


def _row(*cells: str) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    """Escape Markdown with character references, since a backslash would not neutralise HTML."""
    return re.sub(r"[\\`*_\[\]<>&|~#!$@]|:(?=\S)", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
