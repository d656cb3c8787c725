"""The commands that try kernels for one op, `check` and `optimize`, on the terminal."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from kexp.cli.console import COLOURS, Progress, say, show_all_runs, show_caveat, show_links, show_table
from kexp.cli.suite import run_suite
from kexp.errors import KexpError
from kexp.notation import duration, factor, prediction, ratio
from kexp.records import Proposed, Record, ShapeResult, Trial, shape_text
from kexp.workflows.check import check, obstacle
from kexp.workflows.config.schema import CheckConfig, OptimizeConfig
from kexp.workflows.optimize import optimize
from kexp.workflows.outcome import Outcome
from kexp.workflows.suite import is_suite

MAX_NAMES = 24  # of the cases that are not covered; the result has them all
MAX_REPLAYS = 3  # commands shown on the terminal; the result has them all


def run_check(config: CheckConfig) -> dict[str, Any]:
    outcome = check(config, Progress().show)
    if cause := obstacle(outcome.result["candidates"]):
        raise KexpError(cause)
    _show_replays(outcome.result["candidates"])
    _show_validation(outcome.result["candidates"], outcome.result["passed"], config.backward)
    if (log := outcome.run.folder / "workers.log").stat().st_size:
        say(f"What it printed: {log}")
    show_all_runs(outcome.run)
    return outcome.result


def run_optimize(config: OptimizeConfig) -> dict[str, Any]:
    if is_suite(config):
        return run_suite(config)
    outcome = optimize(config, Progress().show)
    entries = outcome.result["candidates"]
    if not any(entry["status"] == "valid" for entry in entries) and (cause := obstacle(entries)):
        raise KexpError(cause)
    show_search(outcome)
    return outcome.result


def show_search(outcome: Outcome) -> None:
    _show_replays(outcome.result["candidates"])
    show_results(outcome.records, outcome.result)
    if bundle := outcome.result["bundle"]:
        say(f"\nBundle: {bundle}")
    show_links(outcome.run, hint=" (`python -m kexp.ui` serves it)")


def _show_replays(candidates: Sequence[dict[str, Any]]) -> None:
    commands = dict.fromkeys(entry["replay"] for entry in candidates if entry["replay"])
    for command in list(commands)[:MAX_REPLAYS]:
        say(f"Replay the failed case: {command}")


def _show_validation(entries: Sequence[dict[str, Any]], passed: bool, backward: bool) -> None:
    for entry in (entry for entry in entries if entry["status"] == "valid"):
        used = f"at worst it used {entry['budget_used']:.0%} of the tolerance"
        say(f"  file/{entry['name']} valid at {entry['shape']}: {entry['reason']}; {used}")
        if names := entry["not_covered"]:
            more = f", and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else ""
            say(f"    not covered: {', '.join(names[:MAX_NAMES])}{more}", style="yellow")
    cases = [entry["failure"]["case"] for entry in entries if entry["failure"] and entry["failure"]["case"]]
    if any(case["layout"] != "contiguous" or len(case["shape"]) == 1 or 0 in case["shape"] for case in cases):
        say('A kernel that is not meant for such a call can say so, as in KEXP = {"contiguous": True, "axes": 2}.')
    if any(case["float32"] for case in cases):
        say('A kernel that is not meant for mixed dtypes can raise an error, or say so: KEXP = {"same_dtype": True}.')
    verdict, colour = ("Passed", "green") if passed else ("Not passed", "red")
    scope = "Forward and backward were checked." if backward else "Only the forward pass was checked."
    say(f"{verdict}. {scope}", style=f"bold {colour}")


def show_results(records: Sequence[Record], fields: dict[str, Any]) -> None:
    labels = {record.candidate.sha256: record.candidate.label for record in records if isinstance(record, Proposed)}
    for result in (record for record in records if isinstance(record, ShapeResult)):
        trials = {r.sha256: r.status for r in records if isinstance(r, Trial) and r.shape == result.shape}
        tally = ", ".join(f"{count} {status}" for status, count in Counter(trials.values()).items()) or "none"
        say(f"\n{shape_text(result.shape)}, candidates: {tally} ({fields['checked'].removeprefix('the ')})")
        speed = ""
        if result.best and result.speedup:
            _show_arms(result, labels[result.best])
            over_eager = factor(result.speedup["eager"], result.disturbance)
            speed = f"{labels[result.best]} runs at {over_eager} eager's speed; "
        if result.packed_bytes:
            size = f"{result.packed_bytes / 2**20:.2f} MiB"
            say(f"It keeps {size} of packed weights, made once in {duration(result.packing_ns)}.")
        for clock, times_ns in result.other_clocks_ns.items():
            say(f"By {clock}: " + ", ".join(f"{arm} {duration(each)}" for arm, each in times_ns.items()), style="dim")
        claim = result.hypothesis
        outcome = {True: "held", False: "did not hold", None: "was not tested"}[result.held]
        say(
            f"Hypothesis ({claim.kind}{', derived' if claim.derived else ''}): {claim.statement} "
            f"The predicted {prediction(claim)} {outcome}."
        )
        if finding := result.finding:
            say(f"The measurements point to: {finding.points_to}. {finding.evidence} Next: {finding.next}")
        say(f"{result.decision.capitalize()}: {speed}{result.reason}.", style=f"bold {COLOURS[result.decision]}")
        show_caveat(result)


def _show_arms(result: ShapeResult, best: str) -> None:
    figures = ["time", "speedup over it [95%]", *(["of ceiling"] if result.roof else []), "peak memory"]
    figures += ["saved for backward"] if result.saved_bytes else []
    rows = []
    for arm, time_ns in result.time_ns.items():
        speedup = ratio(result.speedup[arm], result.disturbance) if result.speedup and arm in result.speedup else ""
        memory = [f"{each[arm] / 2**20:.2f} MiB" for each in (result.peak_bytes, result.saved_bytes) if each]
        reached = [f"{result.ceiling_fraction[arm]:.0%}"] if result.roof else []
        rows.append([best if arm == "candidate" else arm, duration(time_ns), speedup, *reached, *memory])
    show_table(["arm", *figures], rows, whole=figures)
