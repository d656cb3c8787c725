"""The `replay` command: checks a stored run, runs it again from its sources, and shows what differs."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rich import box
from rich.table import Table

from kexp.cli.console import Progress, label, show_results, terminal
from kexp.cli.devices import device_spec
from kexp.cli.launch import overridden
from kexp.cli.schema import CommonConfig
from kexp.cli.session import gate_of, gate_params, session, store_of, workload_params
from kexp.errors import KexpError
from kexp.gates import Gate
from kexp.notation import ratio
from kexp.records import Decided, DeviceSpec, Proposed, Record, ShapeResult, Trial, Workload, shape_text
from kexp.search.outcome import candidate_fields, result_fields
from kexp.search.repeat import Replayed, checked_again, recomputed_verdicts
from kexp.search.search import SearchPlan, search
from kexp.search.study import Study
from kexp.tracking import StoredRun, find_run, start_run
from kexp.tracking.inputs import with_kept_inputs
from kexp.tracking.integrity import check_sources

RUN_AGAIN = ("optimize", "check")
AUDITED = ("calibrate", "reintegrate", "tune")  # what they measured, a machine or a model, is not in the run


@dataclass
class ReplayConfig(CommonConfig):
    run: str


def replay(config: ReplayConfig) -> dict[str, Any]:
    stored = find_run(store_of(config), config.run, RUN_AGAIN + AUDITED)
    earlier = stored.records()
    terminal().print(f"Run {stored.id}: all {check_sources(stored, earlier)} stored sources match their hashes.")
    gate = gate_of(stored.config["gate"]) if "gate" in stored.config else None
    audit = {"replays": stored.id, "verdicts": _recompute(gate, earlier) if gate else []}
    if stored.command in RUN_AGAIN:
        return _run_again(config, stored, earlier, gate, audit)
    terminal().print(f"Nothing was measured. For new figures, run `{stored.command}` again.")
    name, settings = f"replay {stored.command}", dataclasses.asdict(config)
    with start_run(store_of(config), "replay", name, settings, {"replays": stored.id}) as run:
        return run.finish(audit)


def _run_again(
    config: ReplayConfig, stored: StoredRun, earlier: Sequence[Any], gate: Gate | None, audit: dict[str, Any]
) -> dict[str, Any]:
    reached = {record.shape for record in earlier if isinstance(record, Proposed) and record.role == "candidate"}
    asked = [record for record in earlier if isinstance(record, Workload) and record.shape in reached]
    if not asked:
        raise KexpError(f"Run {stored.id} has no candidate, so there is nothing to replay.")
    workloads = [with_kept_inputs(stored, workload) for workload in asked]
    config = _with_stored_settings(config, stored, earlier)
    device = device_spec(config)
    params = workload_params(asked) | (gate_params(gate) if gate else {}) | {"replays": stored.id}
    with session("replay", f"replay {params['op']} {params['shape']}", config, device, params) as (run, bench):
        if gate:
            baselines, max_rise = stored.config["baselines"], stored.config["max_memory_rise"]
            plan = SearchPlan(workloads, device, gate, {}, baselines, config.seed, max_memory_rise=max_rise)
            steps = search(plan, bench, Study(), partial(Replayed, earlier))
        else:
            steps = (record for each in workloads for record in checked_again(earlier, bench, each, config.seed))
        records, progress = [], Progress()
        for record in steps:
            run.add(record)
            progress.show(record)
            records.append(record)

        show_results(records)
        differences = {
            "environment": _differences(stored.params, run.params),
            "result": _differences(_outcomes(earlier), _outcomes(records)),
        }
        for subject, found in differences.items():
            _show(subject, found)
        fields = result_fields(records) if gate else {"candidates": candidate_fields(records)}
        result = run.finish(fields | audit | {"differences": differences})
        terminal().print(f"\nRun: {run.link}")
    return result


def _with_stored_settings(config: ReplayConfig, stored: StoredRun, earlier: Sequence[Any]) -> ReplayConfig:
    """They hold, except those that the command line gives."""
    device = vars(next(record for record in earlier if isinstance(record, DeviceSpec))).copy()
    settings = {key: device.pop(key) for key in ("threads", "tf32", "cache")} | {"seed": stored.config["seed"]}
    given = {key: value for key, value in config.device.items() if overridden(f"device.{key}")}
    settings["device"] = {"name": device.pop("kind")} | device | given
    return dataclasses.replace(config, **{key: value for key, value in settings.items() if not overridden(key)})


def _recompute(gate: Gate, earlier: Sequence[Record]) -> list[dict[str, Any]]:
    verdicts = []
    for record, verdict in recomputed_verdicts(gate, earlier):
        key, value = ("shape", shape_text(record.shape)) if isinstance(record, Decided) else ("gain", record.gain)
        stored, recomputed = record.verdict.decision, verdict and verdict.decision
        verdicts.append({key: value, "stored": stored, "recomputed": recomputed})
        if recomputed != stored:
            problem = f"At {key} {value} the run says {stored}, but its samples now give {recomputed or 'no verdict'}."
            terminal().print(problem, style="bold red")
    agreeing = sum(each["stored"] == each["recomputed"] for each in verdicts)
    terminal().print(f"The stored samples give the stored verdict in {agreeing} of {len(verdicts)} decisions.")
    return verdicts


def _outcomes(records: Sequence[Record]) -> dict[str, str]:
    names = {record.candidate.sha256: label(record.candidate) for record in records if isinstance(record, Proposed)}
    found: dict[str, str] = {}
    for record in records:
        if isinstance(record, Trial):
            found[f"{shape_text(record.shape)} {names[record.sha256]}"] = record.status
        elif isinstance(record, ShapeResult):
            shape = shape_text(record.shape)
            found[f"{shape} decision"] = record.decision
            found |= {f"{shape} over {name}": ratio(interval) for name, interval in (record.speedup or {}).items()}
    return found


def _differences(then: Mapping[str, str], now: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Of what both have: the params of the two commands differ by nature."""
    return {key: {"then": then[key], "now": now[key]} for key in then if key in now and then[key] != now[key]}


def _show(subject: str, differences: Mapping[str, Mapping[str, str]]) -> None:
    terminal().print(f"\nThe {subject} {'differs:' if differences else 'is the same.'}", style="bold")
    if differences:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for heading in ("", "then", "now"):
            table.add_column(heading, overflow="fold")
        for key, values in differences.items():
            table.add_row(key, *values.values())
        terminal().print(table, soft_wrap=False)
