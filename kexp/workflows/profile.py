"""Ranks a model's targets by measured time, or a table's rows by supplied time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from kexp.bench.bench import Bench
from kexp.errors import KexpError
from kexp.models import profile as jobs
from kexp.models.scenario import Scenario
from kexp.models.supplied import rank_supplied
from kexp.records import Hotspot, Note, Profiled, shape_text
from kexp.tracking import Run
from kexp.workflows.config.schema import ModelConfig, ProfileConfig
from kexp.workflows.model_session import anchored, given, model_session
from kexp.workflows.outcome import Outcome, Report, silent
from kexp.workflows.session import follow, recorded, waiting_limit


@dataclass(frozen=True)
class ScenarioProfiled:
    scenario: Scenario
    wall_ns: float
    hotspots: Sequence[Hotspot]


def profile(config: ProfileConfig, report: Report = silent) -> Outcome:
    if config.top < 1:
        raise KexpError(f"top is {config.top}; give 1 or more.")
    if config.supplied.path:
        return _rank_table(config, Path(config.supplied.path).expanduser())
    return profile_model(anchored(config), report)


def profile_model(config: ModelConfig, report: Report, within: Bench | None = None) -> Outcome:
    limit = waiting_limit(config.gate)
    with model_session("profile", config, {}, report, within) as (run, bench, scenarios):
        records, shapes = [], []
        for scenario in scenarios:
            profiled, _ = bench.run(jobs.profile, scenario, limit)
            run.add(profiled)
            records.append(profiled)
            trace = run.folder / f"trace-{shape_text(scenario.shape)}.json"
            bench.run(jobs.write_trace, scenario, trace)
            wall_ns = median(profiled.wall.samples_ns)
            report(ScenarioProfiled(scenario, wall_ns, profiled.hotspots))
            named = {"shape": shape_text(scenario.shape), "phase": scenario.phase}
            shapes.append(named | {"wall_ns": wall_ns, "targets": profiled.hotspots, "trace": trace})
        fields = {"source": "measured", "shapes": shapes, "unreliable": unreliable(run, records, report)}
        return Outcome(run, run.finish(fields), records)


def unreliable(run: Run, profiles: Sequence[Profiled], report: Report) -> str | None:
    """Return why the profiles cannot be trusted, if so, and say it in the run and to the user."""
    if not (disturbed := [each for each in profiles if each.disturbance]):
        return None
    shapes = ", ".join(shape_text(each.shape) for each in disturbed)
    cause = disturbed[0].disturbance
    follow(run, [Note(f"The figures at {shapes} are UNRELIABLE, even after measuring again: {cause}.")], report)
    return cause


def _rank_table(config: ProfileConfig, path: Path) -> Outcome:
    if given(config, "model"):
        raise KexpError("Supplied durations are never mixed with measured ones. Give either supplied.path or model.")
    ranking = rank_supplied(path, config.supplied.unit, config.supplied.decimal)
    rows = [{key: getattr(each, key) for key in ("label", "time_ns", "share", "calls")} for each in ranking.hotspots]
    with recorded("profile", f"supplied {path.name}", config, {"source": "supplied", "table": path.name}) as run:
        return Outcome(run, run.finish({"source": "supplied", "column": ranking.column, "targets": rows}), [])
