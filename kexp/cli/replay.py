"""The `replay` command on the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from kexp.cli.console import Progress, say, show_links, show_table
from kexp.cli.kernels import show_results
from kexp.workflows.config.schema import ReplayConfig
from kexp.workflows.replay import AUDITED, Audited, replay


def run_replay(config: ReplayConfig) -> dict[str, Any]:
    progress = Progress()
    outcome = replay(config, lambda event: _show_audit(event) if isinstance(event, Audited) else progress.show(event))
    if "differences" in outcome.result:
        show_results(outcome.records, outcome.result)
        for subject, differences in outcome.result["differences"].items():
            _show_differences(subject, differences)
        show_links(outcome.run, "\n")
    return outcome.result


def _show_audit(audit: Audited) -> None:
    say(f"Run {audit.stored.id}: all {audit.sources} stored sources match their hashes.")
    if audit.verdicts is not None:
        _show_verdicts(audit.verdicts)
    if audit.stored.command in AUDITED:
        say(f"Nothing was measured. For new figures, run `{audit.stored.command}` again.")


def _show_verdicts(verdicts: Sequence[Mapping[str, Any]]) -> None:
    differing = [each for each in verdicts if each["stored"] != each["recomputed"]]
    for each in differing:
        key, recomputed = "shape" if "shape" in each else "gain", each["recomputed"] or "no verdict"
        where = "For the whole model" if each[key] == "all" else f"At {key} {each[key]}"
        problem = f"{where} the run says {each['stored']}, but its samples now give {recomputed}."
        say(problem, style="bold red")
    agreeing = len(verdicts) - len(differing)
    say(f"The stored samples give the stored verdict in {agreeing} of {len(verdicts)} decisions.")


def _show_differences(subject: str, differences: Mapping[str, Mapping[str, str]]) -> None:
    say(f"\nThe {subject} {'differs:' if differences else 'is the same.'}", style="bold")
    if differences:
        show_table(["", "then", "now"], ([key, *values.values()] for key, values in differences.items()), range(3))
