"""Draws speedups with their intervals as SVG, for the pages of studies and sweeps."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kexp.records import Interval

_MOST_LABELS = 24
_MOST_SERIES = 12  # in the legend


@dataclass(frozen=True)
class Point:
    place: int  # among the chart's labels
    speedup: Interval | None  # None is drawn as a cross on the axis
    colour: str
    doubtful: bool  # drawn hollow


@dataclass(frozen=True)
class Chart:
    title: str
    labels: Sequence[str]
    points: Sequence[Point]
    lines: Mapping[str, Sequence[tuple[int, float]]]  # by name: places and speedups
    stepped: bool = False

    @property
    def caption(self) -> str:
        return self.title + "; a hollow dot's times are doubtful" * any(point.doubtful for point in self.points)

    def data_uri(self) -> str:
        import matplotlib  # takes a second, which only a page needs
        from matplotlib.figure import Figure

        svg = io.BytesIO()
        with matplotlib.rc_context({"text.parse_math": False}):  # the labels are the user's text
            figure = Figure(figsize=(9, 3.4), layout="constrained")
            axes = figure.subplots()
            axes.axhline(1, color="grey", linewidth=0.8, linestyle="--")
            style = "steps-post" if self.stepped else "default"
            lines = [axes.plot(*zip(*line, strict=True), drawstyle=style)[0] for line in self.lines.values()]
            for point in self.points:
                if (speedup := point.speedup) is None:
                    axes.plot(point.place, 0, "x", color=point.colour, markersize=9, clip_on=False)
                    continue
                ends = [[abs((end or speedup.estimate) - speedup.estimate)] for end in (speedup.low, speedup.high)]
                face = "white" if point.doubtful else point.colour
                axes.errorbar(point.place, speedup.estimate, ends, marker="o", mfc=face, capsize=3, color=point.colour)
            every = -(-len(self.labels) // _MOST_LABELS)
            axes.set_xticks(range(0, len(self.labels), every), [label[-24:] for label in self.labels[::every]])
            axes.tick_params("x", labelrotation=30 if sum(map(len, self.labels[::every])) > 90 else 0)
            axes.set(title=self.caption, ylabel="speedup over eager", xlim=(-0.5, len(self.labels) - 0.5), ylim=0)
            axes.grid(axis="y", alpha=0.3)
            if any(self.lines):
                figure.legend(lines[:_MOST_SERIES], list(self.lines)[:_MOST_SERIES], loc="outside right upper")
            figure.savefig(svg, format="svg", metadata={"Date": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
