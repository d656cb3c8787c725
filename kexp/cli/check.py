"""The `check` command on the terminal."""

from collections.abc import Sequence
from typing import Any

from kexp.cli.console import Progress, show_all_runs, show_replays, terminal
from kexp.workflows.check import check
from kexp.workflows.config.schema import CheckConfig


def main(config: CheckConfig) -> dict[str, Any]:
    outcome = check(config, Progress().show)
    show_replays(outcome.result["candidates"])
    _show(outcome.result["candidates"], outcome.result["passed"])
    if (log := outcome.run.folder / "workers.log").stat().st_size:
        terminal().print(f"What it printed: {log}")
    show_all_runs(outcome.run)
    return outcome.result


def _show(entries: Sequence[dict[str, Any]], passed: bool) -> None:
    console = terminal()
    for entry in (entry for entry in entries if entry["status"] == "valid"):
        used = f"at worst it used {entry['budget_used']:.0%} of the tolerance"
        console.print(f"  file/{entry['name']} valid at {entry['shape']}: {entry['reason']}; {used}")
        if entry["not_covered"]:
            console.print(f"    not covered, so left to eager: {', '.join(entry['not_covered'])}", style="yellow")
    cases = [entry["failure"]["case"] for entry in entries if entry["failure"] and entry["failure"]["case"]]
    if any(case["layout"] != "contiguous" or len(case["shape"]) == 1 or 0 in case["shape"] for case in cases):
        console.print(
            'A kernel that is not meant for such a call can say so, as in KEXP = {"contiguous": True, "axes": 2}.'
        )
    verdict, colour = ("Passed", "green") if passed else ("Not passed", "red")
    console.print(f"{verdict}. Only the forward pass was checked.", style=f"bold {colour}")
