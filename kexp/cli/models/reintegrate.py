"""The `reintegrate` command on the terminal."""

from typing import Any

from kexp.cli.console import COLOURS, show_all_runs, terminal
from kexp.cli.models.progress import ModelProgress
from kexp.cli.models.tables import show_checks, show_result
from kexp.records import ShapeResult
from kexp.workflows.config.schema import ReintegrateConfig
from kexp.workflows.reintegrate import ReintegrateOutcome, reintegrate


def main(config: ReintegrateConfig) -> dict[str, Any]:
    outcome = reintegrate(config, ModelProgress().show)
    show_reintegration(outcome)
    return outcome.result


def show_reintegration(outcome: ReintegrateOutcome) -> None:
    console, settings, fields = terminal(), outcome.plan.settings, outcome.result
    if outcome.choice:
        show_checks(outcome.choice, settings.tolerance)
    results = [record for record in outcome.records if isinstance(record, ShapeResult)]
    for scenario, result in zip(outcome.plan.scenarios, results, strict=True):
        show_result(scenario, result)
    console.print(f"\n{fields['summary']}", style=f"bold {COLOURS[fields['decision']]}")
    if bundle := fields["bundle"]:
        console.print(f"Use it: kexp.runtime.apply(model, {bundle!r}{'' if settings.pack else ', pack=False'})")
    console.print(f"Run: {outcome.run.link}")
    show_all_runs(outcome.run)
