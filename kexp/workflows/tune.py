"""Profile, extract, optimize, reintegrate. Each stage before the last is a run of its own; the last is this run."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from kexp.errors import KexpError
from kexp.models.extraction import Extracted
from kexp.records import Note
from kexp.search.study import Study
from kexp.tracking import Run, StoredRun, find_run
from kexp.workflows.config.defaults import configure
from kexp.workflows.config.schema import OptimizeConfig, TuneConfig
from kexp.workflows.extract import check_search, extract_targets, search_keys, targets_of, worth_searching
from kexp.workflows.model_session import anchored, model_session
from kexp.workflows.optimize import optimize
from kexp.workflows.outcome import Notice, Outcome, Report, silent
from kexp.workflows.precision import accuracy_plan
from kexp.workflows.profile import profile_model
from kexp.workflows.reintegrate import ReintegrateOutcome, judge, verdict_params
from kexp.workflows.resume import still_holds, take_over

SHARED = ("tf32", "seed", "limits", "tracking", "resume")  # the keys that each search takes over


@dataclass(frozen=True)
class StageStarted:
    title: str
    kept_from: str | None = None  # the id of the run that has done it already


def tune(config: TuneConfig, report: Report = silent) -> ReintegrateOutcome:
    """The `Outcome` of each earlier stage is reported as that stage ends."""
    check_search(config.search)
    config = anchored(config)
    with model_session("tune", config, verdict_params(config), report) as session:
        run, bench = session.run, session.bench  # its worker keeps the model, profile and traces for every stage
        study, accuracy = Study(), accuracy_plan(session, config)
        if config.resume and (killed := take_over(run, study)):
            report(Notice(f"Resuming run {killed[0].id}, which was killed; resume=false starts afresh."))
            _keep_finished_stages(run, killed)
        _stage(run, "profile", partial(profile_model, config, within=bench), report)
        extracted = _stage(run, "extract", partial(extract_targets, config, config.search, within=bench), report)
        assert extracted.result is not None
        # A search would tune the exact GEMM, which a lower precision replaces.
        targets = [each for each in targets_of(extracted.result) if not (accuracy and each.op == "linear")]
        for number, target in enumerate(worth_searching(targets, config.search), 1):
            search = partial(optimize, search_config(target, config), within=bench)
            try:
                _stage(run, f"optimize_{number}", search, report, f"optimize {target.label}")
            except KexpError as error:
                run.add(note := Note(f"{target.label} is not searched: {error}"))
                report(Notice(note.text))
        report(StageStarted("reintegrate"))
        return judge(session, config, extracted, study, accuracy, report)


def _keep_finished_stages(run: Run, killed: Sequence[StoredRun]) -> None:
    tags = (each.manifest.tags.items() for each in killed if still_holds(each, run))
    finished = ([(key, value) for key, value in each if key.startswith("stage.")] for each in tags)
    for key, value in max(finished, key=len, default=[]):
        run.tag(key, value)


def _stage(run: Run, name: str, workflow: Callable[[Report], Outcome], report: Report, title: str = "") -> StoredRun:
    earlier = run.manifest.tags.get(f"stage.{name}")
    report(StageStarted(title or name, earlier))
    if not earlier:
        outcome = workflow(report)
        run.tag(f"stage.{name}", outcome.run.id)
        report(outcome)
    return find_run(run.store, run.manifest.tags[f"stage.{name}"])


def search_config(target: Extracted, config: TuneConfig) -> OptimizeConfig:
    """That of the command that `extract` prints, with this run's gate, limits and tracking."""
    search, gate = configure(OptimizeConfig, search_keys(target, config, config.search)), dict(config.gate)
    if "max_replicates" in gate and "gate.max_replicates" not in config.given:
        gate["max_replicates"] = search.gate["max_replicates"]
    return dataclasses.replace(search, gate=gate, **{key: getattr(config, key) for key in SHARED})
