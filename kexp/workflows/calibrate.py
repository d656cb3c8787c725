"""Measures how often a gate promotes copies of one kernel or model, with and without a planted gain."""

import json
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

from kexp import devices
from kexp.bench.bench import Bench
from kexp.errors import KexpError
from kexp.gates import Gate
from kexp.models.plan import ModelPlan
from kexp.models.selection import Selection
from kexp.models.timing import ModelSettings, ModelSubject, tolerance_of
from kexp.models.variants import default_variant
from kexp.records import Candidate, Note, OpSpec, Protocol, Workload
from kexp.search.calibration import arms, controls
from kexp.search.calibration.findings import Findings, findings_of
from kexp.search.calibration.load import busy_process
from kexp.search.stages import ArmFailed
from kexp.search.study import Study
from kexp.tracking import Run
from kexp.tracking.calibrations import Calibration, remember
from kexp.workflows.config.devices import device_spec
from kexp.workflows.config.schema import CalibrateConfig
from kexp.workflows.config.workloads import workloads
from kexp.workflows.model_session import anchored, given, model_session, scenarios_of
from kexp.workflows.outcome import Notice, Outcome, Report, silent
from kexp.workflows.plots import plot_power
from kexp.workflows.session import follow, gate_of, gate_params, result_of, session, workload_params

MAX_DECISIONS = 100_000
MODEL_KEYS = ("batch", "seq", "inputs", "workload", "new_tokens")
# Not in the configuration, so that "passed" means the same in every run.
PASS_MARKS = {"max_promoted_share": 0.01, "max_unstable_share": 0.1, "required_gain": 0.1, "required_power": 0.8}


@dataclass(frozen=True)
class CalibrateOutcome(Outcome):
    findings: Findings


def calibrate(config: CalibrateConfig, report: Report = silent) -> CalibrateOutcome:
    """Given a model, it calibrates the gate on copies of that model, and otherwise on copies of an op's kernel."""
    gate, asked = gate_of(config.gate), config.calibrate
    if not all(1 <= count <= MAX_DECISIONS for count in (asked.decisions, asked.planted_decisions)):
        raise KexpError(f"calibrate.decisions and calibrate.planted_decisions must be 1 to {MAX_DECISIONS:,}.")
    if not all(0 < gain <= 10 for gain in asked.gains):
        raise KexpError("calibrate.gains must lie above 0 and at most at 10; 0.05 is 5%.")
    if refusal := devices.timing_refusal(device_spec(config)):
        raise KexpError(f"There is nothing to calibrate: {refusal}.")
    if config.backward:
        raise KexpError("backward=true is for check and optimize; the gate is the same for both passes.")
    params = gate_params(gate) | {f"calibrate.{key}": value for key, value in vars(asked).items()}
    if given(config, "model"):
        return _calibrate_model(anchored(config), gate, params, report)
    if misplaced := [key for key in MODEL_KEYS if key in config.given]:
        raise KexpError(f"{misplaced[0]} is for a model. Give model= too, or leave it out.")
    device, (workload, *others) = device_spec(config), workloads(config)
    if others:
        raise KexpError("A calibration is of one shape; sweep several with `-m shape=128x768,2048x768`.")
    params |= workload_params([workload])
    with session("calibrate", f"{gate.name} {params['op']}", config, device, params, report, triton=True) as (
        run,
        bench,
    ):
        return _run_controls(config, run, bench, workload, arms.subject_of(workload, device), report)


def _calibrate_model(config: CalibrateConfig, gate: Gate, params: dict[str, Any], report: Report) -> CalibrateOutcome:
    """The subject is the model with default kernels. For generation it is the decode, which takes most of the time."""
    if given(config, "op"):
        raise KexpError("Give either op or model.")
    if len({(each.batch, each.seq) for each in scenarios_of(config)}) > 1:
        raise KexpError("A calibration is of one size; sweep several with `-m seq=16,128`.")
    with model_session("calibrate", config, params, report) as (run, bench, scenarios):
        scenario = scenarios[-1]
        settings = ModelSettings(tolerance_of(scenario.model.dtype, bench.device), pack=True)
        selection = Selection(ModelPlan(scenarios, [], gate, settings, seed=config.seed), bench, Study())
        choice = result_of(run, selection.first_valid(default_variant(bench.device.kind)))
        if choice is None:
            raise KexpError(f"There is no compiled model to calibrate with: {selection.obstacle}.")
        workload = Workload(OpSpec("model", asdict(scenario)), scenario.shape, scenario.model.dtype)
        return _run_controls(config, run, bench, workload, choice.candidate, report, ModelSubject(scenario, settings))


def _run_controls(
    config: CalibrateConfig,
    run: Run,
    bench: Bench,
    workload: Workload,
    subject: Candidate,
    report: Report,
    model: ModelSubject | None = None,
) -> CalibrateOutcome:
    gate, gains = gate_of(config.gate), tuple(sorted(set(config.calibrate.gains)))
    terms: dict[str, Any] = vars(config.calibrate) | {"gains": gains} | PASS_MARKS
    protocol = Protocol(workload, bench.device, gate_params(gate), subject.sha256, config.seed, **terms)
    run.describe({"protocol": protocol.sha256})
    (run.folder / "protocol.json").write_text(json.dumps(asdict(protocol), indent=2) + "\n")
    report(Notice(f"Protocol {protocol.sha256[:12]}: copies of {subject.label}", routine=True))
    if gate.caveat:
        report(Note(gate.caveat))
    try:
        with busy_process() if protocol.load else nullcontext():
            records = follow(run, controls.calibrate(protocol, subject, gate, bench, model), report)
    except ArmFailed as failed:
        raise KexpError(f"The kernel to calibrate with, {subject.name}, failed: {failed}") from None

    findings = findings_of(protocol, records)
    plot_power(run.folder / "power.svg", findings, gate.name, gate.threshold)
    result = run.finish(vars(findings) | {"protocol": protocol.sha256})
    calibration = Calibration(run.id, findings.passed, findings.failures, protocol.decisions, protocol.load)
    remember(run, protocol.device, gate, calibration)
    return CalibrateOutcome(run, result, records, findings)
