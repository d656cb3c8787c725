"""The `roofline` command."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.table import Table

from kexp import devices
from kexp.bench import ncu
from kexp.bench.roofline import ceilings_of
from kexp.cli.console import duration, terminal
from kexp.cli.devices import device_spec
from kexp.cli.locks import device_lock
from kexp.cli.roofline_plot import plot_roofline
from kexp.cli.schema import CommonConfig
from kexp.cli.session import session, store_of
from kexp.errors import KexpError
from kexp.records import Ceilings, DeviceSpec, Proposed, ShapeResult, Workload, shape_text
from kexp.tracking import Run, StoredRun, find_run, start_run
from kexp.tracking.integrity import check_sources


@dataclass
class RooflineConfig(CommonConfig):
    run: str | None
    refresh: bool
    ncu: bool


def roofline(config: RooflineConfig) -> dict[str, Any]:
    if config.run and config.refresh:
        raise KexpError("A run is shown under the ceilings that it recorded; give refresh=true without run=.")
    if config.run or config.ncu:
        return _of_run(config, find_run(store_of(config), config.run or "last", "optimize"))
    device = device_spec(config)
    if refusal := devices.timing_refusal(device):
        raise KexpError(f"No ceilings can be measured: {refusal}. Unset it.")
    with session("roofline", f"roofline {device.kind}", config, device, {}) as (run, bench):
        ceilings = bench.run(ceilings_of, config.refresh)
        _show_ceilings(ceilings)
        return _finish(run, ceilings, [], None, {})


def _of_run(config: RooflineConfig, stored: StoredRun) -> dict[str, Any]:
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
    name = f"roofline {params['op']} {params['shape']}"
    with start_run(store_of(config), "roofline", name, dataclasses.asdict(config), params) as run:
        _show_ceilings(ceilings)
        _show_places(results)
        counters = _counters(run, stored, records, device, config.limits.timeout_s) if config.ncu else {}
        return _finish(run, ceilings, results, params["dtype"], counters)


def _counters(
    run: Run, stored: StoredRun, records: Sequence[Any], device: DeviceSpec, timeout_s: float
) -> dict[str, ncu.Counters]:
    """Of the best candidate at each shape."""
    workloads = {record.shape: record for record in records if isinstance(record, Workload)}
    entries = {record.candidate.sha256: record.candidate.entry for record in records if isinstance(record, Proposed)}
    found = {}
    with device_lock(device):
        for result in records:
            if isinstance(result, ShapeResult) and result.best:
                shape, folder = shape_text(result.shape), stored.sources / result.best
                log = run.folder / f"ncu-{shape}.txt"
                found[shape] = ncu.profile(
                    device, workloads[result.shape], folder, entries[result.best], log, timeout_s
                )
                for launch, counters in found[shape].items():
                    _show([f"{shape}: {launch}", ""], [[name, f"{value:,.10g}"] for name, value in counters.items()])
    return found


def _finish(
    run: Run, ceilings: Ceilings, results: Sequence[ShapeResult], dtype: str | None, counters: dict[str, ncu.Counters]
) -> dict[str, Any]:
    plot = run.folder / "roofline.svg"
    run.add(ceilings)
    plot_roofline(plot, ceilings, results, dtype)
    shapes = [
        {"shape": shape_text(result.shape), "counters": counters.get(shape_text(result.shape))}
        | {key: getattr(result, key) for key in ("roof", "time_ns", "ceiling_fraction", "beats_ceiling")}
        for result in results
    ]
    result = run.finish({"ceilings": ceilings, "shapes": shapes, "plot": plot})
    terminal().print(f"\nPlot: {plot}\nRun: {run.link}")
    return result


def _show_ceilings(ceilings: Ceilings) -> None:
    rates = zip(ceilings.working_set_bytes, ceilings.read_bytes_per_s, ceilings.copy_bytes_per_s, strict=True)
    _show(
        ["working set", "read GB/s", "copy GB/s"],
        [[_size(size), f"{read / 1e9:,.1f}", f"{copy / 1e9:,.1f}"] for size, read, copy in rates],
    )
    _show(["dtype", "peak GFLOP/s"], [[name, f"{peak / 1e9:,.1f}"] for name, peak in ceilings.flops_per_s.items()])
    terminal().print(f"\nOne eager call costs {duration(ceilings.call_ns)}.")
    if ceilings.contended:
        terminal().print("Other work ran meanwhile, so these figures may be low. They were not cached.", style="yellow")


def _show_places(results: Sequence[ShapeResult]) -> None:
    rows = [
        [shape_text(result.shape), arm, duration(time_ns), f"{result.ceiling_fraction[arm]:.0%} of {result.roof.limit}"]
        for result in results
        if result.roof
        for arm, time_ns in result.time_ns.items()
    ]
    _show(["shape", "arm", "time", "ceiling reached"], rows)


def _size(count: int) -> str:
    return f"{count >> 20} MiB" if count >= 1 << 20 else f"{count >> 10} KiB"


def _show(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for place, heading in enumerate(headings):
        table.add_column(heading, justify="right" if place else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    terminal().print()
    terminal().print(table, soft_wrap=False)
