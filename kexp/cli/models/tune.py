"""The `tune` command on the terminal: each stage as its own command shows it."""

from functools import partial
from typing import Any

from kexp.cli.console import terminal
from kexp.cli.models.extract import show_extraction
from kexp.cli.models.profile import show_profile_run
from kexp.cli.models.progress import ModelProgress
from kexp.cli.models.reintegrate import show_reintegration
from kexp.cli.optimize import show_search
from kexp.workflows.config.schema import TuneConfig
from kexp.workflows.extract import ExtractOutcome
from kexp.workflows.outcome import Outcome
from kexp.workflows.tune import StageStarted, tune


def main(config: TuneConfig) -> dict[str, Any]:
    outcome = tune(config, partial(_show, ModelProgress()))
    show_reintegration(outcome)
    return outcome.result


def _show(progress: ModelProgress, event: object) -> None:
    match event:
        case StageStarted(title, kept_from):
            kept = f": kept from run {kept_from}" if kept_from else ""
            terminal().print(f"\n== {title}{kept}", style="bold cyan")
        case ExtractOutcome():
            show_extraction(event)
        case Outcome(run) if run.command == "profile":
            show_profile_run(run)
        case Outcome():
            show_search(event)
        case _:
            progress.show(event)
