"""One HTML page with a run's evidence. It has no script and loads nothing, so it can be attached anywhere."""

import base64
import difflib
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from kexp.files import write_whole
from kexp.notation import duration, prediction, ratio
from kexp.records import Candidate, Decided, Measured, Note, Proposed, Protocol, ShapeResult, Trial, shape_text
from kexp.templating import templates
from kexp.tracking import glance, summary
from kexp.tracking.folder import StoredRun

_IMAGES = {".svg": "image/svg+xml", ".png": "image/png"}


@dataclass(frozen=True)
class Entrant:
    """A row in the table of a search's progress."""

    candidate: Candidate
    trial: Trial | None
    replicates: int  # in the screen; successive halving gives the faster ones more
    time_ns: float | None


@dataclass(frozen=True)
class Section:
    """All that happened at one shape."""

    shape: str
    result: ShapeResult | None
    decided: Decided | None
    entrants: list[Entrant]
    pairs_ns: list[tuple[float, float]]  # the incumbent's and the candidate's median in each confirming replicate
    winner: Candidate | None
    diff: list[str]


def write_reports(run: StoredRun) -> None:
    """Write a finished run's summary, and then its report, whose presence marks both as done."""
    records = run.records()
    run.manifest.tags["mlflow.note.content"] = summary.summary(run, records)
    run.manifest.tags |= glance.tags(run)
    run.save_manifest()
    write_whole(run.folder / "report.html", _render(run, records))


def _render(run: StoredRun, records: Sequence[Any]) -> str:
    candidates = {record.candidate.sha256: record.candidate for record in records if isinstance(record, Proposed)}
    by_shape = defaultdict(list)
    for record in records:
        if isinstance(record, Proposed | Trial | Measured | Decided | ShapeResult):
            by_shape[record.shape].append(record)
    if any(isinstance(record, Protocol) for record in records):
        by_shape.clear()  # a calibration's hundreds of decisions are no search, and its result sums them up
    sections = [_section(shape_text(shape), found, candidates) for shape, found in by_shape.items()]
    notes = list(dict.fromkeys(record.text for record in records if isinstance(record, Note)))
    if (caveat := summary.caveat(run.result or {})) and not any(caveat in note for note in notes):
        notes.insert(0, caveat)
    return _template().render(
        run=run,
        headline=summary.headline(run),
        notes=notes,
        sections=sections,
        winners={(each.winner.sha256, *each.diff): each for each in sections if each.winner}.values(),
        images={path.stem: _data_uri(path) for path in sorted(run.folder.iterdir()) if path.suffix in _IMAGES},
        config=json.dumps(run.config, indent=2, ensure_ascii=False),
    )


def _section(shape: str, records: Sequence[Any], candidates: dict[str, Candidate]) -> Section:
    result = decided = None
    proposed: dict[str, Candidate] = {}
    trials: dict[str, Trial] = {}
    screened_ns: dict[str, list[float]] = defaultdict(list)
    pairs_ns = []
    for record in records:
        match record:
            case Proposed(role="candidate"):
                proposed.setdefault(record.candidate.sha256, record.candidate)
            case Trial():
                trials[record.sha256] = record
            case Measured(stage="screen"):
                for arm, time_ns in _medians_ns(record).items():
                    screened_ns[record.arms.get(arm, arm)].append(time_ns)
            case Measured(stage="confirm") if {"incumbent", "candidate"} <= (medians := _medians_ns(record)).keys():
                pairs_ns.append((medians["incumbent"], medians["candidate"]))
            case Decided():
                decided = record
            case ShapeResult():
                result = record
    entrants = []
    for sha256, candidate in proposed.items():
        times = screened_ns[sha256]
        median = statistics.median(times) if times else None
        entrants.append(Entrant(candidate, trials.get(sha256), len(times), median))
    winner = candidates.get(result.best or "") if result else None
    incumbent = candidates.get(decided.incumbent) if decided else None
    diff = _diff(incumbent, winner) if incumbent and winner else []
    return Section(shape, result, decided, entrants, pairs_ns, winner, diff)


def _medians_ns(record: Measured) -> dict[str, float]:
    timings = record.replicate.timings
    return {arm: statistics.median(timing.samples_ns) for arm, timing in timings.items() if timing.samples_ns}


def _diff(old: Candidate, new: Candidate) -> list[str]:
    lines: list[str] = []
    for name in sorted(old.sources.keys() | new.sources.keys()):
        before, after = (candidate.sources.get(name, "").splitlines() for candidate in (old, new))
        lines += difflib.unified_diff(before, after, f"{old.name}/{name}", f"{new.name}/{name}", lineterm="")
    return lines


def _axis_top(highest: float) -> float:
    """Return an axis limit just above `highest` that divides into four round steps."""
    power = 10 ** math.floor(math.log10(max(highest, 4) / 4))
    return next(top for step in (1, 1.5, 2, 2.5, 3, 4, 5, 7.5, 10, 15) if (top := 4 * step * power) > highest)


@cache
def _template() -> jinja2.Template:
    folder = Path(__file__).parent / "templates"
    notation: dict[str, Any] = {"duration": duration, "prediction": prediction, "ratio": ratio, "shape": shape_text}
    environment = templates(folder, axis_top=_axis_top, **notation)
    return environment.get_template("report.html")


def _data_uri(path: Path) -> str:
    return f"data:{_IMAGES[path.suffix]};base64,{base64.b64encode(path.read_bytes()).decode()}"
