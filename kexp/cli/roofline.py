"""The `roofline` command on the terminal."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Table

from kexp.cli.console import Progress, show_all_runs, terminal
from kexp.notation import duration
from kexp.records import Ceilings, ShapeResult, shape_text
from kexp.workflows.config.schema import RooflineConfig
from kexp.workflows.roofline import roofline


def main(config: RooflineConfig) -> dict[str, Any]:
    outcome = roofline(config, Progress().show)
    _show_ceilings(outcome.ceilings)
    if outcome.results:
        _show_places(outcome.results)
    for entry in outcome.result["shapes"]:
        for launch, counters in (entry["counters"] or {}).items():
            rows = [[name, "" if value is None else f"{value:,.10g}"] for name, value in counters.items()]
            _show([f"{entry['shape']}: {launch}", ""], rows)
    terminal().print(f"\nPlot: {outcome.result['plot']}\nRun: {outcome.run.link}")
    show_all_runs(outcome.run)
    return outcome.result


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
