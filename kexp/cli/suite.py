"""`optimize` on a folder of problems, on the terminal."""

from collections.abc import Sequence
from typing import Any

from kexp.cli.console import COLOURS, Progress, say, show_links, show_table
from kexp.notation import duration, factor, ratio
from kexp.records import ProblemResult
from kexp.workflows.config.schema import OptimizeConfig
from kexp.workflows.suite import optimize_suite


def run_suite(config: OptimizeConfig) -> dict[str, Any]:
    progress = Progress()

    def show(event: object) -> None:
        if isinstance(event, ProblemResult):
            speedup = event.speedup.get("eager")
            speed = f"{event.best} at {factor(speedup, event.disturbance)} eager's speed" if speedup else ""
            say(f"  {event.status}: {speed or event.reason}", style=COLOURS.get(event.status, "red"))
        progress.show(event)

    outcome = optimize_suite(config, show)
    result = outcome.result
    _show_problems([each for each in outcome.records if isinstance(each, ProblemResult)], list(result["fast_p"]))
    _show_scores(result)
    say(f"\nTable: {result['table']}")
    show_links(outcome.run, hint=" (`python -m kexp.ui` serves it)")
    return result


def _show_problems(results: Sequence[ProblemResult], baselines: Sequence[str]) -> None:
    figures = ["eager", *(f"over {name}" for name in baselines), "seconds"]
    rows = []
    for result in results:
        eager = duration(result.time_ns["eager"]) if result.time_ns else ""
        speedups = [ratio(each, result.disturbance) if (each := result.speedup.get(name)) else "" for name in baselines]
        family = (result.best or "").partition("/")[0]
        rows.append([result.name, result.status, family, eager, *speedups, f"{result.elapsed_s:.0f}"])
    say()
    show_table(["problem", "status", "family", *figures], rows, text_columns=(0, 1, 2), whole=("status", *figures))


def _show_scores(result: dict[str, Any]) -> None:
    total, promoted = result["total"], result["promoted"]
    say(f"\nOf all {total} problems: " + ", ".join(f"{count} {status}" for status, count in result["statuses"].items()))
    for name, shares in result["fast_p"].items():
        untimed = f" ({count} correct, but not timed against it)" if (count := result["untimed"][name]) else ""
        say(f"Against {name}: " + ", ".join(f"fast_{p} {share:.1%}" for p, share in shares.items()) + untimed)
    if count := result["doubtful"]:
        say(f"fast_p rests on doubtful times for {count} of them; run it again on a quiet machine.", style="yellow")
    if result["generated"]["count"] < promoted["count"]:
        say("fast_p counts each problem's best candidate of any family; family=cpp or triton scores kexp's own alone.")
    say(
        f"The gate promoted {promoted['count']} ({promoted['share']:.1%}) over eager. "
        f"Generated kernels won {result['generated']['count']} of those ({result['generated']['share']:.1%} of all).",
        style="bold",
    )
