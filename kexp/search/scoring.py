"""A suite's score: from each problem's result to KernelBench's `fast_p`, and to what the gate promoted."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from kexp.records import Interval, ProblemResult

THRESHOLDS = (0, 1, 2)  # the values of p
GENERATED = ("cpp", "triton")
FAULTS = ("wrong", "crashed", "timeout", "build_error", "not_covered")  # the worst first
SAME_AS_BASELINE = {"compile": "compile/default"}  # any speedup of such a candidate is noise


def problem_fields(result: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `ProblemResult` that follow from the result of its `optimize`."""
    [shape], candidates = result["shapes"], result["candidates"]
    valid = [each for each in candidates if each["status"] == "valid"]
    fields = {"status": shape["decision"], "reason": shape["reason"], "run_id": result["run_id"]}
    if valid:
        best = next((each for each in valid if each["sha256"] == shape["best"]), valid[0])
        speedup = {name: Interval(**bounds) for name, bounds in (shape["speedup"] or {}).items()}
        fields |= {"best": f"{best['family']}/{best['name']}", "speedup": speedup}
        return fields | {"time_ns": shape["time_ns"], "disturbance": shape["disturbance"]}
    if candidates:
        worst = min(candidates, key=lambda each: FAULTS.index(each["status"]))
        return fields | {"status": worst["status"], "reason": f"{worst['name']}: {worst['reason']}"}
    causes = [note for note in result["notes"] if " family is left out: " in note]
    return fields | {"status": "no_candidate", "reason": causes[0] if causes else "no file defines ModelNew or kernel"}


def scores(results: Sequence[ProblemResult], baselines: Sequence[str]) -> dict[str, Any]:
    """Every share is of all the problems, so one that was skipped or that failed counts against it."""
    total, promoted = len(results), [result for result in results if result.status == "promoted"]
    counts = {
        "correct": sum(result.best is not None for result in results),
        "promoted": len(promoted),
        "generated": sum(str(result.best).partition("/")[0] in GENERATED for result in promoted),
    }
    return {
        "total": total,
        "fast_p": {
            name: {str(p): sum(_is_fast(result, name, p) for result in results) / total for p in THRESHOLDS}
            for name in baselines
        },
        **{name: {"count": count, "share": count / total} for name, count in counts.items()},
        "untimed": {name: sum(bool(each.best) and name not in each.speedup for each in results) for name in baselines},
        "doubtful": sum(bool(result.disturbance) for result in results),
        "statuses": dict(Counter(result.status for result in results)),
    }


def _is_fast(result: ProblemResult, baseline: str, p: float) -> bool:
    if result.best is None or p == 0:
        return result.best is not None
    is_timed = baseline in result.speedup and result.best != SAME_AS_BASELINE.get(baseline)
    return is_timed and result.speedup[baseline].estimate > p
