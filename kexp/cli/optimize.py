"""The `optimize` command: runs a search, and hands each record to the run and to the terminal."""

import itertools
from typing import Any

from kexp.cli import studies
from kexp.cli.check import with_replays
from kexp.cli.console import Progress, show_results, terminal
from kexp.cli.plan import plan_of
from kexp.cli.resume import resumable_search
from kexp.cli.roofline_plot import plot_run
from kexp.cli.schema import OptimizeConfig
from kexp.cli.session import gate_params, session, store_of, workload_params
from kexp.records import Record
from kexp.search.bundling import write_bundle
from kexp.search.outcome import result_fields
from kexp.search.search import SearchPlan
from kexp.search.study import Study, open_study
from kexp.tracking.calibrations import calibration_notes


def optimize(config: OptimizeConfig) -> dict[str, Any]:
    plan = plan_of(config)
    with open_study(store_of(config).root / "studies", config.study) as study:
        study.insist(studies.subject(plan))
        return _optimize(config, plan, study)


def _optimize(config: OptimizeConfig, plan: SearchPlan, study: Study) -> dict[str, Any]:
    progress = Progress()
    params = workload_params(plan.workloads) | gate_params(plan.gate) | {"family": config.family.name}
    params |= {"family": " ".join(plan.families), "candidate": config.candidate} if config.candidate else {}
    params |= {"study": config.study} if config.study else {}
    with session("optimize", f"{params['op']} {params['shape']}", config, plan.device, params) as (run, bench):
        study.insist(studies.machine(run.params))
        study.save()
        for asked in (plan.device, *plan.workloads):  # what `replay` starts from
            run.add(asked)
        steps = resumable_search(run, plan, bench, study, config.resume)
        records: list[Record] = []
        for record in itertools.chain(calibration_notes(run, plan.device, plan.gate), steps):
            run.add(record)
            progress.show(record)
            records.append(record)

        fields, bundle = result_fields(records), None
        if fields["decision"] == "promoted":
            bundle = run.folder / "bundle"
            winners = [(workload, study.incumbents.get(workload.shape)) for workload in plan.workloads]
            evidence = {"run_id": run.id, "environment": run.params, "shapes": fields["shapes"]}
            write_bundle(bundle, plan.device, winners, evidence)
            study.bundle = str(bundle)
            study.save()
        fields["candidates"] = with_replays(fields["candidates"], records, config, run.sources)
        fields["study"] = studies.study_fields(study)
        show_results(records)
        plot_run(run.folder / "roofline.svg", records, plan.workloads[0].dtype)
        result = run.finish(fields | {"bundle": bundle, "calibration": run.manifest.tags["calibration"]})
        if bundle:
            terminal().print(f"\nBundle: {bundle}")
        terminal().print(f"Run: {run.link} (`python -m kexp.ui` serves it)")
    return result
