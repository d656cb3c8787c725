"""What the runs table and the compare view show of a run, under the same keys whatever its command and shapes."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

from kexp.tracking.folder import StoredRun
from kexp.tracking.summary import disturbance, outcome, over_eager, speedups

GREEN, GREY, AMBER, RED = "#1a9850", "#8793a3", "#f0a020", "#d7191c"
_FAULTS = ("wrong", "crashed", "timeout", "build_error")  # the worst first
_COLOURS = {
    **dict.fromkeys(("promoted", "passed", "valid"), GREEN),
    **dict.fromkeys(("inconclusive", "unreliable", "killed"), AMBER),
    **dict.fromkeys((*_FAULTS, "not passed", "failed"), RED),
}


def colour(verdict: str) -> str:
    return _COLOURS.get(verdict.lower(), GREY)


def verdict(result: dict[str, Any]) -> str:
    """The decision, or in capitals the fault that kept every candidate from one."""
    statuses = {candidate.get("status") for candidate in result.get("candidates", [])}
    fault = next((fault for fault in _FAULTS if fault in statuses), None)
    return fault.upper() if fault and ("valid" not in statuses or "passed" in result) else outcome(result)


def run_verdict(run: StoredRun) -> str:
    return verdict(run.result or {}) if run.manifest.status == "FINISHED" else run.manifest.status


def edit(result: dict[str, Any]) -> str | None:
    """Names the version of the user's own kernel that the run tried, by its file and its hash."""
    own = [each for each in result.get("candidates", []) if each.get("family") == "file"]
    best = {shape.get("best") for shape in result.get("shapes", [])}
    shown = next((each for each in own if each["sha256"] in best), own[0] if own else None)
    return shown and f"{shown['name'].partition(' ')[0]}@{shown['sha256'][:6]}"


def tags(run: StoredRun) -> dict[str, str]:
    result, word = run.result or {}, run_verdict(run)
    found = {"verdict": word, "mlflow.runColor": colour(word)}
    if speedup := over_eager(result):
        found["speedup"] = speedup
    if name := edit(result):
        number, _, workload = run.manifest.name.partition(" ")
        found |= {"edit": name, "mlflow.runName": f"{number} {name} {workload}"}
    return found


def figures(result: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Of the fastest valid candidate, as geometric means over the shapes. `best` sorts before other keys."""
    if disturbance(result):  # MLflow's charts could not mark the figures as doubtful
        return
    for name, speedup in speedups(result).items():
        yield "best/speedup" if name == "eager" else f"best/speedup_over_{name}", speedup.estimate
    for key, field, scale in (("time_us", "time_ns", 1e-3), ("utilisation", "ceiling_fraction", 1)):
        values = [(shape.get(field) or {}).get("candidate", 0) for shape in result.get("shapes", [])]
        if values and all(values):
            yield f"best/{key}", scale * geometric_mean(values)
