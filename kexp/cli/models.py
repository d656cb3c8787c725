"""The commands that work on a whole model, on the terminal. `tune` shows each stage as its own command does."""

from collections.abc import Mapping
from typing import Any

from kexp.cli import model_tables as tables
from kexp.cli.console import COLOURS, Progress, say, show_links
from kexp.cli.kernels import show_search
from kexp.models.plan import ModelPlan
from kexp.records import Hotspot, Measured, MixMeasured, Note, Proposed, Shape, ShapeResult, Trial
from kexp.tracking import Run
from kexp.tracking.credentials import redacted
from kexp.workflows.config.overrides import command_line
from kexp.workflows.config.schema import CommonConfig, ExtractConfig, ProfileConfig, ReintegrateConfig, TuneConfig
from kexp.workflows.extract import ExtractOutcome, extract
from kexp.workflows.outcome import Outcome
from kexp.workflows.profile import ScenarioProfiled, profile
from kexp.workflows.reintegrate import ReintegrateOutcome, reintegrate
from kexp.workflows.tune import StageStarted, tune

PROFILE_ROWS = 8  # for a command that has no key `top`
STAGES = {
    "screen": "comparing two variants",
    "rewrite": "putting the rewrites through the gate",
    "confirm": "putting the model through the gate",
    "report": "measuring against the baselines",
}


def run_profile(config: ProfileConfig) -> dict[str, Any]:
    outcome = profile(config, ModelProgress(config.top).show)
    run, result = outcome.run, outcome.result
    if result["source"] == "supplied":
        tables.show_supplied(result["column"], [Hotspot(**row) for row in result["targets"]], config.top)
        say(f"\nRun: {run.link}")
    else:
        _show_profile_run(run)
        say("Next: " + next_command(config, "extract", {"run": run.id}), style="bold")
    return result


def run_extract(config: ExtractConfig) -> dict[str, Any]:
    outcome = extract(config, Progress().show)
    _show_extraction(outcome)
    say("Next:", style="bold")
    for keys in outcome.searches:
        say("  " + next_command(config, "optimize", keys))
    say("  " + next_command(config, "reintegrate", {"run": outcome.run.id}))
    return outcome.result


def run_reintegrate(config: ReintegrateConfig) -> dict[str, Any]:
    outcome = reintegrate(config, ModelProgress().show)
    _show_reintegration(outcome)
    return outcome.result


def run_tune(config: TuneConfig) -> dict[str, Any]:
    outcome = tune(config, ModelProgress().show)
    _show_reintegration(outcome)
    return outcome.result


class ModelProgress(Progress):
    def __init__(self, top: int = PROFILE_ROWS) -> None:
        super().__init__()
        self._top = top
        self._names: dict[Shape, str] = {}  # of the scenarios, once the reintegration has begun

    def show(self, event: object) -> None:
        match event:
            case StageStarted(title, kept_from):
                say(f"\n== {title}" + (f": kept from run {kept_from}" if kept_from else ""), style="bold cyan")
            case ScenarioProfiled(scenario, wall_ns, hotspots):
                tables.show_profile(scenario, wall_ns, hotspots, self._top)
            case Outcome(run) if run.command == "profile":
                _show_profile_run(run)
            case ExtractOutcome():
                _show_extraction(event)
            case Outcome():
                show_search(event)
            case ModelPlan(scenarios):
                self._names = {scenario.shape: scenario.name for scenario in scenarios}
            case _ if not self._names:
                super().show(event)
            case Proposed(_, candidate, "candidate"):
                self.step(f"building the model with {candidate.name}")
            case Proposed(_, _, "kernel"):
                self.step("validating its kernels, and verifying it")
            case Proposed(shape, candidate) if candidate.name != "eager":
                self.step(f"{self._names[shape]}: preparing the baseline {candidate.name}")
            case Trial(_, _, status, reason) if status != "valid":
                self.step(f"  {status}: {reason}", "yellow")
            case Measured(shape, stage):
                self.step(f"{self._names[shape]}: {STAGES[stage]}")
            case MixMeasured(name, split="choose"):
                self.step(f"measured the loss of {name}")
            case Note(text):
                self.step(f"note: {text}", "yellow")


def _show_profile_run(run: Run) -> None:
    show_links(run, f"\nEvery row, with its sites and all its inputs, and Chrome traces: {run.folder}\n")


def _show_extraction(outcome: ExtractOutcome) -> None:
    tables.show_targets(outcome.targets, outcome.result["refused"])
    for target, obstacle in outcome.skipped:
        say(f"{target.label} gets no search: {obstacle}.", style="yellow")
    show_links(outcome.run, "\n")


def _show_reintegration(outcome: ReintegrateOutcome) -> None:
    settings, fields = outcome.plan.settings, outcome.result
    if outcome.choice:
        tables.show_checks(outcome.choice, settings.tolerance)
    if fields["accuracy"] and fields["accuracy"]["mixes"]:
        tables.show_mixes(fields["accuracy"])
    results = [record for record in outcome.records if isinstance(record, ShapeResult)]
    for scenario, result in zip(outcome.plan.scenarios, results, strict=True):
        tables.show_result(scenario, result)
    say(f"\n{fields['summary']}", style=f"bold {COLOURS[fields['decision']]}")
    if bundle := fields["bundle"]:
        if loading := outcome.run.params.get("load_with"):
            say(f"Load it: {loading}")
        say(f"Use it: kexp.runtime.apply(model, {bundle!r}{'' if settings.pack else ', pack=False'})")
    show_links(outcome.run)


def next_command(config: CommonConfig, command: str, keys: Mapping[str, object]) -> str:
    """For the next stage, which logs where this one does. An address with a secret is not printed."""
    keys, uri = dict(keys), config.tracking.uri
    if uri and "tracking.uri" in config.given and uri == redacted(uri):
        keys["tracking.uri"] = uri
    if "tracking.experiment" in config.given:
        keys["tracking.experiment"] = config.tracking.experiment
    return command_line(command, keys)
