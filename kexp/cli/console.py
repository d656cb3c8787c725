"""What every command writes to the terminal: lines, tables in one style, progress and links."""

import os
import sys
from collections.abc import Container, Iterable, Sequence

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table

from kexp.records import Measured, Note, Proposed, ShapeResult, Trial, shape_text
from kexp.search.outcome import interval_caveat
from kexp.tracking import Run
from kexp.workflows.outcome import Notice

LOG_WIDTH = 120  # for output that goes to a file or a pipe
COLOURS = {"promoted": "green", "rejected": "red", "inconclusive": "yellow"}
STAGES = {"screen": "screening", "confirm": "confirming the fastest", "report": "measuring against the baselines"}


def say(content: str | Table = "", style: str | None = None) -> None:
    """Users' text is never read as markup, and links stay on one line."""
    width = None if sys.stdout.isatty() or "COLUMNS" in os.environ else LOG_WIDTH
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    console.print(content, style=style, soft_wrap=isinstance(content, str))


def show_table(
    headings: Sequence[str],
    rows: Iterable[Iterable[str]],
    text_columns: Container[int] = (0,),
    whole: Container[str] = (),
) -> None:
    """Text is aligned left, and figures right. Under the headings in `whole`, a narrow terminal breaks no line."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        justify: JustifyMethod = "left" if index in text_columns else "right"
        table.add_column(heading, justify=justify, overflow="fold", no_wrap=heading in whole)
    for row in rows:
        table.add_row(*row)
    say(table)


class Progress:
    """A line as each stage begins. There is no spinner, whose thread would run beside the timing."""

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}  # of the candidates, by hash
        self._step = ""

    def show(self, event: object) -> None:
        match event:
            case Notice(text, routine):
                say(text, style="dim" if routine else "yellow")
            case Note(text):
                say(f"note: {text}", style="yellow")
            case Proposed(shape, candidate):
                self._labels[candidate.sha256] = candidate.label
                self.step(f"{shape_text(shape)}: generating, building and validating")
            case Trial(_, sha256, status, reason) if status != "valid":
                say(f"  {self._labels[sha256]} {status}: {reason}", style="red")
            case Measured(shape, stage):
                self.step(f"{shape_text(shape)}: {STAGES[stage]}")

    def step(self, text: str, style: str = "dim") -> None:
        """Shown only if it differs from the step before."""
        if text != self._step:
            self._step = text
            say(text, style=style)


def show_links(run: Run, lead: str = "", hint: str = "") -> None:
    say(f"{lead}Run: {run.link}{hint}")
    show_all_runs(run)


def show_all_runs(run: Run) -> None:
    if run.study_link:
        say(f"Study: {run.study_link}")
    if run.table_link:
        say(f"All runs: {run.table_link}")


def show_caveat(result: ShapeResult) -> None:
    if caveat := interval_caveat([result.decision], result.speedup):
        say(caveat, style="yellow")
