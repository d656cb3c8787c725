"""The plots that workflows store with their runs."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, PercentFormatter

from kexp.bench.roofline.roof import bandwidth
from kexp.records import Ceilings, MixMeasured, Roof, ShapeResult, shape_text
from kexp.search.calibration.findings import Findings

MARKERS = "os^Dv<>"  # by arm; each shape has a colour
MARGINS = {"left": 0.08, "right": 0.98, "bottom": 0.12, "top": 0.92, "wspace": 0.25}  # as shares of the figure


def plot_roofline(
    path: Path, ceilings: Ceilings, results: Sequence[ShapeResult] = (), dtype: str | None = None
) -> None:
    """A device's ceilings, with a run's kernels under them. With a `dtype`, only that one's peak is drawn."""
    # Automatic layout, minor ticks and tick labels in TeX would take twice as long as the rest.
    figure = Figure(figsize=(11, 4.2))
    by_size, by_intensity = figure.subplots(1, 2, gridspec_kw=MARGINS)
    placed = [(result, result.roof) for result in results if result.roof and result.time_ns]
    _draw_bandwidth(by_size, ceilings)
    _draw_roofs(by_intensity, ceilings, dtype, [roof for _, roof in placed])
    for number, (result, roof) in enumerate(placed):
        for index, (arm, time_ns) in enumerate(result.time_ns.items()):
            style = {"color": f"C{number % 10}", "marker": MARKERS[index % len(MARKERS)], "linestyle": ""}
            label = f"{arm}, {shape_text(result.shape)}: {roof.floor_ns / time_ns:.0%}"
            by_size.plot(roof.bytes_moved, roof.bytes_moved / time_ns * 1e9, **style)
            by_intensity.plot(_intensity(roof), max(roof.flops, 1) / time_ns * 1e9, label=label, **style)
    for axes, x_label, y_unit in ((by_size, EngFormatter("B"), "B/s"), (by_intensity, "{x:g}", "FLOP/s")):
        axes.minorticks_off()
        axes.xaxis.set_major_formatter(x_label)
        axes.yaxis.set_major_formatter(EngFormatter(y_unit))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small", loc="best")
    figure.savefig(path, metadata={"Date": None})


def _draw_bandwidth(axes: Axes, ceilings: Ceilings) -> None:
    axes.loglog(ceilings.working_set_bytes, ceilings.read_bytes_per_s, "k-", label="read")
    axes.loglog(ceilings.working_set_bytes, ceilings.copy_bytes_per_s, "k--", label="copy")
    axes.set(title="Bandwidth", xlabel="working set")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))  # the rates may span less than a decade


def _draw_roofs(axes: Axes, ceilings: Ceilings, dtype: str | None, roofs: Sequence[Roof]) -> None:
    peaks = {name: peak for name, peak in ceilings.flops_per_s.items() if dtype in (None, name)}
    memory = bandwidth(ceilings, ceilings.working_set_bytes[-1])
    marks = [0.2, max(peaks.values()) / memory, *map(_intensity, roofs)]
    intensity = np.geomspace(min(marks) / 4, max(marks) * 4, 200)
    for (name, peak), line in zip(peaks.items(), ("-", "--", ":"), strict=False):
        axes.loglog(intensity, np.minimum(peak, intensity * memory), f"k{line}", label=f"{name}, from memory")
    for number, roof in enumerate(roofs):  # a shape that fits a cache has a higher roof of its own
        own = np.minimum(max(peaks.values()), intensity * roof.bytes_per_s)
        axes.loglog(intensity, own, color=f"C{number % 10}", linewidth=0.8)
    axes.set(title="Roofline", xlabel="FLOP per byte")


def _intensity(roof: Roof) -> float:
    return max(roof.flops, 1) / max(roof.bytes_moved, 1)


def plot_power(path: Path, findings: Findings, gate: str, threshold: float) -> None:
    """How often a gate promotes, against the gain that is really there."""
    rates = [findings.null, *findings.planted]
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.errorbar(
        [rate.obtained.estimate if rate.obtained else 0 for rate in rates],
        [rate.rate.estimate for rate in rates],
        [[abs(getattr(rate.rate, end) - rate.rate.estimate) for rate in rates] for end in ("low", "high")],
        marker="o",
        capsize=3,
        label=f"{gate}, with exact 95% intervals",
    )
    axes.axvline(threshold, color="grey", linestyle="--", label="threshold")
    axes.set(xlabel="gain obtained", ylabel="decisions that promoted", ylim=(-0.03, 1.03))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})


def plot_mixes(path: Path, mixes: Sequence[MixMeasured], loss: str) -> None:
    """Speed against loss for each mix of precisions that was tried. A line leads from each loss to its bound."""
    figure = Figure(figsize=(8, 4.2))
    axes = figure.subplots(gridspec_kw=MARGINS)
    for mix in mixes:
        marker, label = ("*", f"{mix.name}, judged") if mix.split == "judge" else ("o", mix.name)
        axes.plot([fmean(mix.losses), mix.bound], [mix.speedup] * 2, marker=marker, markevery=[0], label=label)
    axes.axvline(mixes[0].max_loss, color="black", linestyle="--", label="accuracy.max_loss")
    axes.axhline(1, color="grey", linewidth=1)
    axes.set(xscale="log", xlabel=f"loss ({loss}), and its 95% bound", ylabel="speedup over exact precision")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    figure.savefig(path)
