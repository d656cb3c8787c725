"""The `profile` command on the terminal."""

from typing import Any

from kexp.cli.console import show_all_runs, terminal
from kexp.cli.models.next_command import next_command
from kexp.cli.models.progress import ModelProgress
from kexp.cli.models.tables import show_supplied
from kexp.tracking import Run
from kexp.workflows.config.schema import ProfileConfig
from kexp.workflows.profile import SuppliedOutcome, profile


def main(config: ProfileConfig) -> dict[str, Any]:
    outcome = profile(config, ModelProgress(config.top).show)
    if isinstance(outcome, SuppliedOutcome):
        show_supplied(outcome.ranking, config.top)
        terminal().print(f"\nRun: {outcome.run.link}")
    else:
        show_profile_run(outcome.run)
        terminal().print("Next: " + next_command(config, "extract", {"run": outcome.run.id}), style="bold")
    return outcome.result


def show_profile_run(run: Run) -> None:
    console = terminal()
    console.print(f"\nEvery row, with its sites and all its inputs, and Chrome traces: {run.folder}\nRun: {run.link}")
    show_all_runs(run)
