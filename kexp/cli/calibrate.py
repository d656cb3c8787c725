"""The `calibrate` command on the terminal."""

from functools import partial
from typing import Any

from rich import box
from rich.table import Table

from kexp.cli.console import Progress, show_all_runs, terminal
from kexp.records import Control, Decision, Note, Planted, Protocol
from kexp.search.calibration.findings import Findings
from kexp.workflows.calibrate import CalibrationStarted, calibrate
from kexp.workflows.config.schema import CalibrateConfig
from kexp.workflows.outcome import Notice

PROGRESS_STEP = 20


def main(config: CalibrateConfig) -> dict[str, Any]:
    decisions: list[Decision] = []
    outcome = calibrate(config, partial(_show_progress, decisions))
    _show_findings(outcome.findings, outcome.protocol)
    terminal().print(f"Run: {outcome.run.link}")
    show_all_runs(outcome.run)
    return outcome.result


def _show_progress(decisions: list[Decision], event: object) -> None:
    """`decisions` collects those of the null controls."""
    match event:
        case CalibrationStarted(protocol, subject):
            terminal().print(f"Protocol {protocol.sha256[:12]}: copies of {subject.label}", style="dim")
        case Planted(gain, obtained):
            terminal().print(f"planted {100 * gain:g}%, obtained {obtained.estimate:.1%}", style="dim")
        case Control(0, verdict):
            decisions.append(verdict.decision)
            if len(decisions) % PROGRESS_STEP == 0:
                terminal().print(f"{len(decisions)} null controls, {decisions.count('promoted')} promoted", style="dim")
        case Note() | Notice():
            Progress().show(event)


def _show_findings(findings: Findings, protocol: Protocol) -> None:
    console, table = terminal(), Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("planted", "obtained", "promoted", "rate [95%]", "inconclusive", "each"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in (findings.null, *findings.planted):
        table.add_row(
            f"{100 * row.gain:g}%" if row.gain else "none",
            f"{row.obtained.estimate:.1%}" if row.obtained else "",
            f"{row.promoted} of {row.decisions}",
            f"{row.rate.estimate:.0%} [{row.rate.low:.1%}, {row.rate.high:.1%}]",
            str(row.inconclusive),
            f"{row.median_s:.2f} s",
        )
    console.print(table, soft_wrap=False)
    console.print(f"Noise: {findings.noise_within:.2%} within a replicate, {findings.noise_between:.2%} between them.")
    smallest = f"{100 * findings.smallest_gain:g}%" if findings.smallest_gain else "none of those planted"
    console.print(f"Smallest gain found {protocol.required_power:.0%} of the time: {smallest}.")
    if findings.passed:
        console.print("Passed: this gate tells real gains from noise on this machine.", style="bold green")
    else:
        console.print(f"Failed: {'; '.join(findings.failures)}.", style="bold red")
