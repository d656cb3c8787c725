"""Searches for a faster kernel, stores each record in the run, and bundles what was promoted."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kexp.bench.bench import Bench
from kexp.compiler.problem import FLAT_FORWARD
from kexp.records import Ceilings, Record, ShapeResult, shape_text
from kexp.runtime.bundle import file_hash
from kexp.search.bundling import write_bundle
from kexp.search.outcome import caveat_notes, result_fields
from kexp.search.search import SearchPlan
from kexp.search.study import Study, open_study
from kexp.tracking.calibrations import calibration_notes
from kexp.workflows.check import with_replays
from kexp.workflows.config.overrides import command_line
from kexp.workflows.config.schema import OptimizeConfig
from kexp.workflows.outcome import Outcome, Report, silent
from kexp.workflows.plan import plan_of
from kexp.workflows.preflight import uses_triton
from kexp.workflows.resume import resumable_search
from kexp.workflows.session import follow, gate_params, session, store_of, workload_params

GATE_KEYS = ("alpha", "threshold", "family_size")  # what the error bound rests on; a gate's patience may change
MACHINE_KEYS = ("device_model", "vector_isa")


def optimize(config: OptimizeConfig, report: Report = silent, within: Bench | None = None) -> Outcome:
    return run_plan(config, plan_of(config), report, within)


def run_plan(
    config: OptimizeConfig,
    plan: SearchPlan,
    report: Report,
    within: Bench | None = None,
    tags: Mapping[str, str] | None = None,
) -> Outcome:
    with open_study(store_of(config).root / "studies", config.study) as study:
        study.insist(_study_subject(plan))
        return _optimize(config, plan, study, report, within, tags or {})


def _optimize(
    config: OptimizeConfig,
    plan: SearchPlan,
    study: Study,
    report: Report,
    within: Bench | None,
    tags: Mapping[str, str],
) -> Outcome:
    params = workload_params(plan.workloads) | gate_params(plan.gate) | {"family": config.family.name}
    params |= {"family": " ".join(plan.families), "candidate": config.candidate} if config.candidate else {}
    params |= {"study": config.study} if config.study else {}
    name = f"{params['op']} {params['shape']}"
    triton = bool({"triton", "compile"} & {*plan.families, *plan.baselines}) or uses_triton(
        [*plan.own.values(), *plan.rivals.values()]
    )
    with session("optimize", name, config, plan.device, params, report, within, triton=triton) as (run, bench):
        for key, value in tags.items():
            run.tag(key, value)
        study.insist({key: run.params.get(key) for key in MACHINE_KEYS})
        study.save()
        for asked in (plan.device, *plan.workloads):  # what `replay` starts from
            run.add(asked)
        steps = resumable_search(run, plan, bench, study, config.resume)
        records = follow(run, itertools.chain(calibration_notes(run, plan.device, plan.gate), steps), report)
        records += follow(run, caveat_notes(records), silent)  # a terminal shows them beside the verdict

        fields, bundle = result_fields(records, config.backward), None
        if fields["decision"] == "promoted":
            bundle = run.folder / "bundle"
            winners = [(workload, study.incumbents.get(workload.shape)) for workload in plan.workloads]
            evidence = {"run_id": run.id, "environment": run.params, "shapes": fields["shapes"]}
            write_bundle(bundle, plan.device, winners, evidence)
            study.bundle = str(bundle)
            study.save()
        fields["candidates"] = with_replays(fields["candidates"], records, config, run.sources)
        for entry in (each for each in fields["candidates"] if each["replay"] and each["name"] == FLAT_FORWARD):
            entry["replay"] = command_line("replay", {"run": run.id})  # `check` would not find all its files
        fields["study"] = _study_fields(study)
        _plot(run.folder / "roofline.svg", records, plan.workloads[0].dtype)
        result = run.finish(fields | {"bundle": bundle, "calibration": run.manifest.tags["calibration"]})
    return Outcome(run, result, records)


def _study_subject(plan: SearchPlan) -> dict[str, object]:
    """What a named study holds its runs to, beside the machine."""
    first, device = plan.workloads[0], plan.device
    return {
        "op": f"{first.op.name} with backward" if first.backward else first.op.name,
        "problem": first.op.problem and first.op.problem.sha256[:16],
        "op.inputs": first.op.inputs and file_hash(Path(first.op.inputs))[:16],
        **{f"op.{key}": value for key, value in first.op.options.items()},
        "shape": " ".join(sorted(shape_text(workload.shape) for workload in plan.workloads)),
        "dtype": first.dtype,
        "gate": plan.gate.name,
        **{f"gate.{key}": value for key, value in vars(plan.gate).items() if key in GATE_KEYS},
        "device": device.kind,
        **{key: getattr(device, key) for key in ("threads", "tf32", "cache", "allocator", "clock")},
    }


def _study_fields(study: Study) -> dict[str, Any] | None:
    if study.path is None:
        return None
    best = {shape_text(shape): candidate.sha256 for shape, candidate in study.incumbents.items()}
    return {"name": study.path.stem, "spent": study.spent, "incumbents": best, "bundle": study.bundle}


def _plot(path: Path, records: Sequence[Record], dtype: str) -> None:
    """Writes nothing for a run that reported no times."""
    if results := [record for record in records if isinstance(record, ShapeResult) and record.roof]:
        from kexp.workflows.plots import plot_roofline  # matplotlib takes a second to import

        plot_roofline(path, next(each for each in reversed(records) if isinstance(each, Ceilings)), results, dtype)
