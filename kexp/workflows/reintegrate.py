"""Gathers the promoted kernels, judges the model with them, and bundles it if it is promoted."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kexp import compiler
from kexp.bench.worker import JobFailed
from kexp.errors import KexpError, check_choice
from kexp.models.accuracy.verify import ordinary_error
from kexp.models.baselines import BASELINES
from kexp.models.plan import GATINGS, ModelPlan, Searched
from kexp.models.precision.measuring import Criterion
from kexp.models.precision.real_inputs import Accuracy
from kexp.models.reintegration import Reintegration
from kexp.models.selection import Choice
from kexp.models.timing import ModelSettings, tolerance_of
from kexp.models.variants import graph_breaks
from kexp.records import Note, Record
from kexp.search.outcome import caveat_notes, result_fields
from kexp.search.study import Study
from kexp.tracking import StoredRun
from kexp.workflows.config.schema import ReintegrateConfig, VerdictConfig
from kexp.workflows.gathering import find_extraction, searches
from kexp.workflows.model_session import ModelSession, anchored, given, inherit, model_session
from kexp.workflows.outcome import Outcome, Report, silent
from kexp.workflows.precision import accuracy_fields, accuracy_plan, check_precision
from kexp.workflows.resume import tagging_attempts
from kexp.workflows.session import follow, gate_of, gate_params, store_of
from kexp.workflows.summary import summary


@dataclass(frozen=True)
class ReintegrateOutcome(Outcome):
    plan: ModelPlan
    choice: Choice | None  # the variant that was put through the gate


def reintegrate(config: ReintegrateConfig, report: Report = silent) -> ReintegrateOutcome:
    """Given a model and no run, it tries the default kernels."""
    extracted = None
    if "run" in config.given or not given(config, "model"):
        extracted = find_extraction(store_of(config), config.run)
        config = inherit(config, extracted)
    with model_session("reintegrate", anchored(config), verdict_params(config), report) as session:
        return judge(session, config, extracted, Study(), accuracy_plan(session, config), report)


def verdict_params(config: VerdictConfig) -> dict[str, Any]:
    if unknown := [name for name in config.baselines if name not in BASELINES]:
        raise KexpError(f"baselines names {unknown[0]!r}; for a model, choose from {', '.join(BASELINES)}.")
    check_choice("rewrites", config.rewrites, GATINGS)
    check_precision(config)
    chosen = {"rewrites": config.rewrites, "pack": config.pack, "precision": config.precision}
    return gate_params(gate_of(config.gate)) | chosen


def judge(
    session: ModelSession,
    config: VerdictConfig,
    extracted: StoredRun | None,
    study: Study,
    accuracy: tuple[Accuracy, Criterion] | None,
    report: Report,
) -> ReintegrateOutcome:
    """Reports its plan, reintegrates, and finishes the run."""
    run, dtype = session.run, session.scenarios[0].model.dtype
    settings = ModelSettings(tolerance_of(dtype, session.bench.device), config.pack)
    found = list(searches(run.store, extracted)) if extracted else []
    if extracted:
        run.tag("extract", extracted.id)
    searched, gate = [each for each in found if isinstance(each, Searched)], gate_of(config.gate)
    options = config.baselines, config.rewrites, config.seed, accuracy
    plan = ModelPlan(session.scenarios, searched, gate, settings, *options)
    reintegration = Reintegration(plan, session.bench, study)
    notes = [each for each in found if isinstance(each, Note)]
    report(plan)
    breaks: dict[str, str] = {}
    with suppress(JobFailed):  # the first variant fails in the same way, and says why
        breaks = session.bench.run(graph_breaks, plan.scenarios)
    records = follow(run, tagging_attempts(run, study, itertools.chain(notes, reintegration.run())), report)
    records += follow(run, caveat_notes(records), silent)  # a terminal shows them beside the verdict

    choice = reintegration.choice
    fields, bundle = _fields(plan, records, choice) | {"shipped": _shipped(reintegration)}, None
    fields |= {"summary": summary(records, breaks), "graph_breaks": breaks}
    fields |= accuracy_fields(run, plan, records)
    if choice and fields["decision"] == "promoted":
        bundle = run.folder / "bundle"
        kept = ("shapes", "checks", "kernels", "shipped", "rewrites", "left_out", "accuracy")
        evidence = {key: fields[key] for key in kept}
        compiler.write_bundle(bundle, choice.candidate, {"run_id": run.id, "environment": run.params} | evidence)
    return ReintegrateOutcome(run, run.finish(fields | {"bundle": bundle}), records, plan, choice)


def _fields(plan: ModelPlan, records: Sequence[Record], choice: Choice | None) -> dict[str, Any]:
    fields = result_fields(records)
    for shape, scenario in zip(fields["shapes"], plan.scenarios, strict=True):
        shape["phase"] = scenario.phase
    checks = choice.checks if choice else ()
    return fields | {
        "checked": "the model's outputs in inference, against eager's",
        "error": ordinary_error(checks) if checks else None,
        "tolerance": plan.settings.tolerance,
        "checks": [dataclasses.asdict(check) for check in checks],
        "kernels": _kernels(choice) if choice else [],
        "rewrites": choice.variant.rewrites if choice else [],
        "left_out": choice.variant.left_out if choice else [],
    }


def _kernels(choice: Choice) -> list[dict[str, Any]]:
    """Those that were seen to run."""
    calls: Counter[str] = Counter()
    for check in choice.checks:
        calls.update(check.kernel_calls)
    return [{"label": label, "tuned": choice.tuned.get(label), "calls": count} for label, count in calls.items()]


def _shipped(reintegration: Reintegration) -> list[dict[str, Any]]:
    """Every kernel in the model's bundle, whose folder there is named after its hash."""
    if (choice := reintegration.choice) is None:
        return []
    validation = {sha256: trial.reason for sha256, trial in reintegration.selection.trials.items()}
    validation |= {kernel.sha256: "passed in its search" for kernel in choice.variant.kernels.values() if kernel}
    return [
        {"label": spec.label, "name": kernel.label, "sha256": kernel.sha256, "validation": validation[kernel.sha256]}
        for spec, kernel in choice.kernels.items()
    ]
