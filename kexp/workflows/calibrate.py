"""Measures how often a gate promotes copies of one kernel, with and without a planted gain."""

import json
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

from kexp import devices
from kexp.errors import KexpError
from kexp.gates import Gate
from kexp.records import Candidate, Note, Protocol
from kexp.search.calibration import arms, controls
from kexp.search.calibration.findings import Findings, findings_of
from kexp.search.calibration.load import busy_process
from kexp.search.stages import ArmFailed
from kexp.tracking import calibrations
from kexp.workflows.config.devices import device_spec
from kexp.workflows.config.schema import CalibrateConfig
from kexp.workflows.config.workloads import workloads
from kexp.workflows.outcome import Outcome, Report, silent
from kexp.workflows.plots.power import plot_power
from kexp.workflows.session import follow, gate_of, gate_params, session, workload_params

MAX_DECISIONS = 100_000
# Not in the configuration, so that "passed" means the same in every run.
PASS_MARKS = {"max_promoted_share": 0.01, "max_unstable_share": 0.1, "required_gain": 0.1, "required_power": 0.8}


@dataclass(frozen=True)
class CalibrationStarted:
    protocol: Protocol
    subject: Candidate


@dataclass(frozen=True)
class CalibrateOutcome(Outcome):
    protocol: Protocol
    findings: Findings


def calibrate(config: CalibrateConfig, report: Report = silent) -> CalibrateOutcome:
    gate = gate_of(config.gate)
    protocol, subject = _protocol(config, gate)
    params = workload_params([protocol.workload]) | gate_params(gate) | {"protocol": protocol.sha256}
    params |= {f"calibrate.{key}": value for key, value in vars(config.calibrate).items()}
    with session("calibrate", f"{gate.name} {params['op']}", config, protocol.device, params, report) as (run, bench):
        (run.folder / "protocol.json").write_text(json.dumps(asdict(protocol), indent=2) + "\n")
        report(CalibrationStarted(protocol, subject))
        if gate.caveat:
            report(Note(gate.caveat))
        try:
            with busy_process() if protocol.load else nullcontext():
                records = follow(run, controls.calibrate(protocol, subject, gate, bench), report)
        except ArmFailed as failed:
            raise KexpError(f"The kernel to calibrate with, {subject.name}, failed: {failed}") from None

        findings = findings_of(protocol, records)
        plot_power(run.folder / "power.svg", findings, gate.name, gate.threshold)
        result = run.finish(vars(findings) | {"protocol": protocol.sha256})
        calibration = calibrations.Calibration(
            run.id, findings.passed, findings.failures, protocol.decisions, protocol.load
        )
        calibrations.remember(run, protocol.device, gate, calibration)
    return CalibrateOutcome(run, result, records, protocol, findings)


def _protocol(config: CalibrateConfig, gate: Gate) -> tuple[Protocol, Candidate]:
    device, asked = device_spec(config), config.calibrate
    workload, *others = workloads(config)
    if others:
        raise KexpError("A calibration is of one shape; sweep several with `-m shape=128x768,2048x768`.")
    if refusal := devices.timing_refusal(device):
        raise KexpError(f"There is nothing to calibrate: {refusal}.")
    if not all(1 <= count <= MAX_DECISIONS for count in (asked.decisions, asked.planted_decisions)):
        raise KexpError(f"calibrate.decisions and calibrate.planted_decisions must be 1 to {MAX_DECISIONS:,}.")
    if not all(0 < gain <= 10 for gain in asked.gains):
        raise KexpError("calibrate.gains must lie above 0 and at most at 10; 0.05 is 5%.")
    subject, gains = arms.subject_of(workload, device), tuple(sorted(set(asked.gains)))
    terms: dict[str, Any] = vars(asked) | {"gains": gains} | PASS_MARKS
    return Protocol(workload, device, gate_params(gate), subject.sha256, config.seed, **terms), subject
