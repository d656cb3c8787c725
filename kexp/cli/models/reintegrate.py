"""The `reintegrate` command: gathers the promoted kernels, and hands each record to the run and to the terminal."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from kexp import compiler
from kexp.cli.console import COLOURS, ratio, terminal
from kexp.cli.launch import overridden
from kexp.cli.models.gathering import find_extraction, searches
from kexp.cli.models.schema import ReintegrateConfig, VerdictConfig
from kexp.cli.models.serving import ModelSession, anchored, given, inherit, model_session
from kexp.cli.models.tables import progress_line, show_checks, show_result
from kexp.cli.session import gate_of, gate_params, store_of
from kexp.errors import KexpError
from kexp.models.accuracy.verify import ordinary_error
from kexp.models.baselines import BASELINES
from kexp.models.reintegration import ModelPlan, Reintegration, Searched, slower_at
from kexp.models.selection import GATINGS, NOTHING_TO_REPLACE
from kexp.models.timing import ModelSettings
from kexp.models.variants import Choice
from kexp.records import Note, Record, ShapeResult, Trial, shape_text
from kexp.search.outcome import result_fields
from kexp.search.study import Study
from kexp.tracking import StoredRun

# Relative L2 against eager. Eager itself rounds after every op in the short types, which a fused kernel does not.
TOLERANCES = {"float32": 1e-5, "bfloat16": 3e-2, "float16": 4e-3}


def reintegrate(config: ReintegrateConfig) -> dict[str, Any]:
    """Given a model and no run, it tries the default kernels."""
    extracted = None
    if overridden("run") or not given(config, "model"):
        extracted = find_extraction(store_of(config), config.run)
        config = inherit(config, extracted)
    with model_session("reintegrate", anchored(config), verdict_params(config)) as served:
        return judge(served, config, extracted, Study())


def verdict_params(config: VerdictConfig) -> dict[str, Any]:
    if unknown := [name for name in config.baselines if name not in BASELINES]:
        raise KexpError(f"baselines names {unknown[0]!r}; for a model, choose from {', '.join(BASELINES)}.")
    if config.rewrites not in GATINGS:
        raise KexpError(f"rewrites is {config.rewrites!r}; choose one of {', '.join(GATINGS)}.")
    return gate_params(gate_of(config.gate)) | {"rewrites": config.rewrites, "pack": config.pack}


def judge(served: ModelSession, config: VerdictConfig, extracted: StoredRun | None, study: Study) -> dict[str, Any]:
    """Reintegrates, and finishes the run."""
    run, settings = served.run, ModelSettings(TOLERANCES[config.dtype], config.pack)
    found = list(searches(run.store, extracted)) if extracted else []
    if extracted:
        run.tag("extract", extracted.id)
    searched, gate = [each for each in found if isinstance(each, Searched)], gate_of(config.gate)
    plan = ModelPlan(served.scenarios, searched, gate, settings, config.baselines, config.rewrites, config.seed)
    reintegration = Reintegration(plan, served.bench, study)
    notes = [each for each in found if isinstance(each, Note)]
    records = _follow(served, study, itertools.chain(notes, reintegration.run()))

    choice, results = reintegration.choice, [record for record in records if isinstance(record, ShapeResult)]
    fields, bundle = _fields(plan, records, choice), None
    if choice and fields["decision"] == "promoted":
        bundle = run.folder / "bundle"
        evidence = {key: fields[key] for key in ("shapes", "checks", "kernels", "rewrites", "left_out")}
        compiler.write_bundle(bundle, choice.candidate, {"run_id": run.id, "environment": run.params} | evidence)
    if choice:
        show_checks(choice, settings.tolerance)
    for scenario, result in zip(plan.scenarios, results, strict=True):
        show_result(scenario, result)
    console = terminal()
    console.print(f"\n{fields['summary']}", style=f"bold {COLOURS[fields['decision']]}")
    if bundle:
        console.print(f"Use it: kexp.runtime.apply(model, {str(bundle)!r}{'' if config.pack else ', pack=False'})")
    finished = run.finish(fields | {"bundle": bundle})
    console.print(f"Run: {run.link}")
    return finished


def _follow(served: ModelSession, study: Study, stream: Iterable[Record]) -> list[Record]:
    records, shown, names = [], None, {scenario.shape: scenario.name for scenario in served.scenarios}
    for record in stream:
        if served.run.manifest.tags.get("attempts_spent") != str(study.spent):  # stored before any sample can be seen
            served.run.tag("attempts_spent", study.spent)
        served.run.add(record)
        records.append(record)
        if (line := progress_line(record, names)) not in (None, shown):
            terminal().print(shown := line, style="yellow" if isinstance(record, Note | Trial) else "dim")
    return records


def _fields(plan: ModelPlan, records: Sequence[Record], choice: Choice | None) -> dict[str, Any]:
    fields, results = result_fields(records), [record for record in records if isinstance(record, ShapeResult)]
    for shape, scenario in zip(fields["shapes"], plan.scenarios, strict=True):
        shape["phase"] = scenario.phase
    slower = slower_at(results, plan.gate.threshold)
    if fields["decision"] == "promoted" and slower:
        fields["decision"] = "rejected"
        where = ", ".join(shape_text(result.shape) for result in slower)
        summary = f"Rejected: the model gains at some sizes, but is slower at {where}. Tune the others on their own."
    else:
        summary = _summary(fields, results)
    checks = choice.checks if choice else ()
    return fields | {
        "summary": summary,
        "checked": "the model's outputs in inference, against eager's",
        "error": ordinary_error(checks) if checks else None,
        "tolerance": plan.settings.tolerance,
        "checks": [dataclasses.asdict(check) for check in checks],
        "kernels": _kernels(choice) if choice else [],
        "rewrites": choice.variant.rewrites if choice else [],
        "left_out": choice.variant.left_out if choice else [],
    }


def _summary(fields: dict[str, Any], results: Sequence[ShapeResult]) -> str:
    reason = next(result.reason for result in results if result.decision == fields["decision"])
    speed = ", ".join(f"{ratio(interval)} {name}" for name, interval in (fields["speedup"] or {}).items())
    if fields["decision"] == "promoted":
        return f"Promoted: the whole model was measured at {speed}."
    if fields["decision"] == "inconclusive":
        return f"Inconclusive, so there is no bundle: {reason}."
    if speed or reason == NOTHING_TO_REPLACE:
        return f"Kernels cannot help here: {f'with them the model was measured at {speed}' if speed else reason}."
    return f"Rejected, since no variant of the model was valid: {reason}."


def _kernels(choice: Choice) -> list[dict[str, Any]]:
    """Those that were seen to run."""
    labels = dict.fromkeys(label for check in choice.checks for label in check.kernel_calls)
    return [
        {
            "label": label,
            "tuned": tuned.sha256 if (tuned := choice.variant.kernels.get(label)) else None,
            "calls": sum(check.kernel_calls.get(label, 0) for check in choice.checks),
        }
        for label in labels
    ]
