"""Measures a device's ceilings, or places a run's kernels under those that it recorded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kexp import devices
from kexp.bench import ncu
from kexp.bench.roofline import ceilings_of
from kexp.bench.stability import Disturbed
from kexp.errors import KexpError
from kexp.records import Ceilings, DeviceSpec, Proposed, ShapeResult, Workload, shape_text
from kexp.tracking import Run, StoredRun, find_run
from kexp.tracking.integrity import check_sources
from kexp.workflows.config.devices import device_spec
from kexp.workflows.config.schema import RooflineConfig
from kexp.workflows.locks import device_lock
from kexp.workflows.outcome import Outcome, Report, silent
from kexp.workflows.plots import plot_roofline
from kexp.workflows.session import recorded, session, store_of, waiting_limit


@dataclass(frozen=True)
class RooflineOutcome(Outcome):
    ceilings: Ceilings
    results: Sequence[ShapeResult]  # of the run that is shown, if any


def roofline(config: RooflineConfig, report: Report = silent) -> RooflineOutcome:
    if config.run and config.refresh:
        raise KexpError("A run is shown under the ceilings that it recorded; give refresh=true without run=.")
    if config.run or config.ncu:
        return _of_run(config, find_run(store_of(config), config.run or "last", "optimize"), report)
    device, limit = device_spec(config), waiting_limit(config.gate)
    if refusal := devices.timing_refusal(device):
        raise KexpError(f"No ceilings can be measured: {refusal}. Unset it.")
    with session("roofline", f"roofline {device.kind}", config, device, {}, report) as (run, bench):
        try:
            ceilings = bench.run(ceilings_of, limit, config.refresh)
        except Disturbed as cause:
            raise KexpError(f"No ceilings could be measured, even on trying again: {cause}.") from None
        return _finish(run, ceilings, [], None, {})


def _of_run(config: RooflineConfig, stored: StoredRun, report: Report) -> RooflineOutcome:
    records = stored.records()
    results = [record for record in records if isinstance(record, ShapeResult) and record.roof]
    if not results:
        raise KexpError(f"Run {stored.id} timed no kernel under measured ceilings; name another with run=.")
    ceilings = next(record for record in reversed(records) if isinstance(record, Ceilings))
    device = next(record for record in records if isinstance(record, DeviceSpec))
    if config.ncu:
        if device.kind != "cuda":
            raise KexpError(f"ncu=true needs a run made with device=cuda, and run {stored.id} used {device.kind}.")
        ncu.find()
        check_sources(stored, records)
    params = {key: stored.params[key] for key in ("op", "shape", "dtype", "device")} | {"shows": stored.id}
    with recorded("roofline", f"roofline {params['op']} {params['shape']}", config, params) as run:
        counters = _counters(run, stored, records, device, config.limits.timeout_s, report) if config.ncu else {}
        return _finish(run, ceilings, results, params["dtype"], counters)


def _counters(
    run: Run, stored: StoredRun, records: Sequence[Any], device: DeviceSpec, timeout_s: float, report: Report
) -> dict[str, ncu.Counters]:
    """Of the best candidate at each shape."""
    workloads = {record.shape: record for record in records if isinstance(record, Workload)}
    entries = {record.candidate.sha256: record.candidate.entry for record in records if isinstance(record, Proposed)}
    winners = {record.shape: record.best for record in records if isinstance(record, ShapeResult) and record.best}
    found = {}
    with device_lock(device, report):
        for shape, best in winners.items():
            folder, log = stored.sources / best, run.folder / f"ncu-{shape_text(shape)}.txt"
            found[shape_text(shape)] = ncu.profile(device, workloads[shape], folder, entries[best], log, timeout_s)
    return found


def _finish(
    run: Run, ceilings: Ceilings, results: Sequence[ShapeResult], dtype: str | None, counters: dict[str, ncu.Counters]
) -> RooflineOutcome:
    plot = run.folder / "roofline.svg"
    run.add(ceilings)
    plot_roofline(plot, ceilings, results, dtype)
    shapes = [
        {"shape": shape_text(result.shape), "counters": counters.get(shape_text(result.shape))}
        | {key: getattr(result, key) for key in ("roof", "time_ns", "ceiling_fraction", "beats_ceiling")}
        for result in results
    ]
    result = run.finish({"ceilings": ceilings, "shapes": shapes, "plot": plot})
    return RooflineOutcome(run, result, [ceilings], ceilings, results)
