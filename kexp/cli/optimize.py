"""The `optimize` command on the terminal."""

from typing import Any

from kexp.cli.console import Progress, show_all_runs, show_replays, show_results, terminal
from kexp.workflows.config.schema import OptimizeConfig
from kexp.workflows.optimize import optimize
from kexp.workflows.outcome import Outcome


def main(config: OptimizeConfig) -> dict[str, Any]:
    outcome = optimize(config, Progress().show)
    show_search(outcome)
    return outcome.result


def show_search(outcome: Outcome) -> None:
    show_replays(outcome.result["candidates"])
    show_results(outcome.records)
    if bundle := outcome.result["bundle"]:
        terminal().print(f"\nBundle: {bundle}")
    terminal().print(f"Run: {outcome.run.link} (`python -m kexp.ui` serves it)")
    show_all_runs(outcome.run)
