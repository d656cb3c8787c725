"""Audits a stored run, runs it again from its sources, and finds what differs."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from kexp.errors import KexpError
from kexp.gates import Gate
from kexp.gates.accuracy import upper_bound
from kexp.notation import ratio
from kexp.records import (
    Decided,
    DeviceSpec,
    FinalVerdict,
    MixMeasured,
    Proposed,
    Record,
    ShapeResult,
    Trial,
    Workload,
    shape_text,
)
from kexp.search.outcome import candidate_fields, caveat_notes, result_fields
from kexp.search.repeat import Replayed, checked_again, recomputed_final_verdict, recomputed_verdicts
from kexp.search.search import SearchPlan, search
from kexp.search.study import Study
from kexp.tracking import StoredRun, find_run
from kexp.tracking.inputs import with_kept_inputs
from kexp.tracking.integrity import check_sources
from kexp.workflows.config.devices import device_spec
from kexp.workflows.config.schema import ReplayConfig
from kexp.workflows.outcome import Outcome, Report, silent
from kexp.workflows.session import follow, gate_of, gate_params, recorded, session, store_of, workload_params

RUN_AGAIN = ("optimize", "check")
AUDITED = ("calibrate", "reintegrate", "tune")  # what they measured, a machine or a model, is not in the run


@dataclass(frozen=True)
class Audited:
    """Reported before anything runs again."""

    stored: StoredRun
    sources: int  # all of which match their hashes
    verdicts: list[dict[str, Any]] | None  # None for a run that had no gate


def replay(config: ReplayConfig, report: Report = silent) -> Outcome:
    stored = find_run(store_of(config), config.run, RUN_AGAIN + AUDITED)
    earlier = stored.records()
    sources = check_sources(stored, earlier)
    gate = gate_of(stored.config["gate"]) if "gate" in stored.config else None
    verdicts = _recompute(gate, earlier) if gate else None
    report(Audited(stored, sources, verdicts))
    audit = {"replays": stored.id, "verdicts": verdicts or []}
    if stored.command in AUDITED:
        with recorded("replay", f"replay {stored.command}", config, {"replays": stored.id}) as run:
            return Outcome(run, run.finish(audit), [])

    reached = {record.shape for record in earlier if isinstance(record, Proposed) and record.role == "candidate"}
    asked = [record for record in earlier if isinstance(record, Workload) and record.shape in reached]
    if not asked:
        raise KexpError(f"Run {stored.id} has no candidate, so there is nothing to replay.")
    workloads = [with_kept_inputs(stored, workload) for workload in asked]
    config = _with_stored_settings(config, stored, earlier)
    device = device_spec(config)
    params = workload_params(asked) | (gate_params(gate) if gate else {}) | {"replays": stored.id}
    with session("replay", f"replay {params['op']} {params['shape']}", config, device, params, report) as (run, bench):
        if gate:
            baselines, max_rise = stored.config["baselines"], stored.config["max_memory_rise"]
            plan = SearchPlan(workloads, device, gate, {}, baselines, config.seed, max_memory_rise=max_rise)
            own = [
                each
                for each in earlier
                if isinstance(each, Proposed) and (each.role, each.candidate.family) == ("baseline", "file")
            ]
            plan = dataclasses.replace(
                plan, rivals={shape: [each.candidate for each in own if each.shape == shape] for shape in reached}
            )
            steps = search(plan, bench, Study(), partial(Replayed, earlier))
        else:
            steps = (record for each in workloads for record in checked_again(earlier, bench, each, config.seed))
        records = follow(run, steps, report)
        records += follow(run, caveat_notes(records), silent)
        differences = {
            "environment": _differences(stored.params, run.params),
            "result": _differences(_outcomes(earlier), _outcomes(records)),
        }
        fields = result_fields(records, asked[0].backward) if gate else {"candidates": candidate_fields(records)}
        return Outcome(run, run.finish(fields | audit | {"differences": differences}), records)


def _with_stored_settings(config: ReplayConfig, stored: StoredRun, earlier: Sequence[Any]) -> ReplayConfig:
    """They hold, except those that the user gave."""
    device = vars(next(record for record in earlier if isinstance(record, DeviceSpec))).copy()
    settings = {key: device.pop(key) for key in ("threads", "tf32", "cache")} | {"seed": stored.config["seed"]}
    given = {key: value for key, value in config.device.items() if f"device.{key}" in config.given}
    settings["device"] = {"name": device.pop("kind")} | device | given
    return dataclasses.replace(config, **{key: value for key, value in settings.items() if key not in config.given})


def _recompute(gate: Gate, earlier: Sequence[Record]) -> list[dict[str, Any]]:
    verdicts = []
    for record, verdict in recomputed_verdicts(gate, earlier):
        key, value = ("shape", shape_text(record.shape)) if isinstance(record, Decided) else ("gain", record.gain)
        stored, recomputed = record.verdict.decision, verdict and verdict.decision
        verdicts.append({key: value, "stored": stored, "recomputed": recomputed})
    for mix in (record for record in earlier if isinstance(record, MixMeasured) and record.split == "judge"):
        passed = mix.passed, upper_bound(mix.losses, mix.max_loss) < mix.max_loss
        stored, recomputed = ("promoted" if each else "rejected" for each in passed)
        verdicts.append({"shape": "accuracy", "stored": stored, "recomputed": recomputed})
    for final in (record for record in earlier if isinstance(record, FinalVerdict)):
        recomputed = recomputed_final_verdict(gate, earlier).decision
        verdicts.append({"shape": "all", "stored": final.decision, "recomputed": recomputed})
    return verdicts


def _outcomes(records: Sequence[Record]) -> dict[str, str]:
    names = {record.candidate.sha256: record.candidate.label for record in records if isinstance(record, Proposed)}
    found: dict[str, str] = {}
    for record in records:
        if isinstance(record, Trial):
            found[f"{shape_text(record.shape)} {names[record.sha256]}"] = record.status
        elif isinstance(record, ShapeResult):
            shape = shape_text(record.shape)
            found[f"{shape} decision"] = record.decision
            for name, interval in (record.speedup or {}).items():
                found[f"{shape} over {name}"] = ratio(interval, record.disturbance)
    return found


def _differences(then: Mapping[str, str], now: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Of what both have: the params of the two commands differ by nature."""
    return {key: {"then": then[key], "now": now[key]} for key in then if key in now and then[key] != now[key]}
