"""Profiles, targets and a model's verdict on the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from kexp.cli.console import say, show_caveat, show_table
from kexp.models.extraction import Extracted
from kexp.models.scenario import Scenario
from kexp.models.selection import Choice
from kexp.notation import duration, factor, ratio
from kexp.records import Hotspot, ShapeResult

MOST_REFUSALS = 5


def _with_sites(label: str, sites: Sequence[str]) -> str:
    return f"{label}, {len(sites)} sites" if len(sites) > 1 else label


def _the_rest(hotspots: Sequence[Hotspot]) -> list[list[str]]:
    time_ns, share = sum(each.time_ns for each in hotspots), sum(each.share for each in hotspots)
    return [[f"{len(hotspots)} more", duration(time_ns), f"{share:.1%}"]] if hotspots else []


def show_profile(scenario: Scenario, wall_ns: float, hotspots: Sequence[Hotspot], top: int) -> None:
    unit = "step" if scenario.phase == "decode" else "run"
    say(f"\n{scenario.name}: {duration(wall_ns)} a {unit}, measured with no profiler", style="bold")
    rows = [
        [
            "\n  ".join([_with_sites(each.label, each.sites), *each.tensors[:1]]),
            duration(each.time_ns),
            f"{each.share:.1%}",
            str(each.calls or ""),
            "" if each.ceiling_fraction is None else f"{each.ceiling_fraction:.0%} {each.limit}",
            "" if each.projected_speedup is None else f"{each.projected_speedup:.2f}x",
        ]
        for each in hotspots[:top]
    ]
    show_table(("target", "self time", "share", "calls", "of ceiling", "at most*"), rows + _the_rest(hotspots[top:]))
    say("* A projection: the model's speedup if that row alone reached its ceiling.", style="dim")


def show_supplied(column: str, hotspots: Sequence[Hotspot], top: int) -> None:
    say(f"Supplied durations from the column {column!r}; kexp measured none", style="bold")
    rows = [[each.label, duration(each.time_ns), f"{each.share:.1%}", str(each.calls)] for each in hotspots[:top]]
    show_table(("name", "supplied time", "share", "calls"), rows + _the_rest(hotspots[top:]))


def show_targets(targets: Sequence[Extracted], refused: Mapping[str, str]) -> None:
    if extracted := [each for each in targets if each.op]:
        say("\nExtracted", style="bold")
        rows = (
            [
                _with_sites(each.label, each.sites),
                f"{each.share:.1%}",
                f"{'fused' if each.fused else each.op} {each.shape}",
                "" if each.headroom is None else f"{each.headroom:.1%}",
            ]
            for each in extracted
        )
        show_table(("target", "share", "op", "headroom*"), rows, (0, 2))
        say("* What a kernel at the roofline would save of the model with default kernels.", style="dim")
    if left := [each for each in targets if not each.op]:
        say("\nNot extracted", style="bold")
        rows = ([_with_sites(each.label, each.sites), f"{each.share:.1%}", each.reason] for each in left)
        show_table(("target", "share", "reason"), rows, (0, 2))
    for path, reason in list(refused.items())[:MOST_REFUSALS]:
        say(f"{path or 'The whole model'} is not one region: {reason}", style="dim")
    if len(refused) > MOST_REFUSALS:
        say(f"The result lists {len(refused) - MOST_REFUSALS} more such modules.", style="dim")


def show_checks(choice: Choice, tolerance: float) -> None:
    name = "every layer exact" if choice.variant.mix.precisions else choice.variant.name
    say(f"\nWith {name}, against eager on unseen inputs and under stress", style="bold")
    rows = (
        [
            each.name,
            f"{each.error:.1e}",
            "" if each.eager_error is None else f"{each.eager_error:.1e}",
            str(sum(each.kernel_calls.values())),
            each.tokens or "",
        ]
        for each in choice.checks
        if not each.skipped
    )
    show_table(("input", "error", "eager's own*", "kernel calls", "greedy tokens"), rows, (0, 4))
    say(f"* Where the error is over {tolerance:g}, both are measured against float64.", style="dim")
    for check in choice.checks:
        if check.skipped:
            say(f"Skipped {check.name}: {check.skipped}", style="dim")
        if check.fallbacks:
            listed = ", ".join(f"{reason} ({count})" for reason, count in check.fallbacks.items())
            say(f"Fell back at {check.name}: {listed}", style="dim")


def show_mixes(accuracy: Mapping[str, Any]) -> None:
    say(f"\nLoss ({accuracy['kind']}) on real inputs, with a limit of {accuracy['max_loss']:g}", style="bold")
    tried = [(mix, "choose") for mix in accuracy["mixes"].values()]
    rows = (
        [
            mix["name"],
            f"{accuracy['inputs'][split]} to {split}",
            f"{mix['speedup_over_exact']:.2f}x",
            *("not finite" if mix[key] is None else f"{mix[key]:.1e}" for key in ("loss", "bound")),
            "" if mix["same_top_token"] is None else f"{mix['same_top_token']:.1%}",
            "passes" if mix["passed"] else "fails",
        ]
        for mix, split in [*tried, (accuracy["judged"], "judge")]
        if mix
    )
    show_table(("layers", "inputs", "over exact", "loss", "95% bound*", "same top token", ""), rows, (0, 1))
    say("* While choosing, a forecast of the judged bound. The speed is from a short screen.", style="dim")


def show_result(scenario: Scenario, result: ShapeResult) -> None:
    if not result.speedup:
        return
    say(f"\n{scenario.name}{', for each step' if scenario.phase == 'decode' else ''}", style="bold")
    rows = (
        [
            "kexp" if arm == "candidate" else arm,
            duration(time_ns),
            duration(result.p95_ns[arm]),
            ratio(result.speedup[arm], result.disturbance) if arm in result.speedup else "",
            f"{result.peak_bytes[arm] / 2**20:,.1f} MiB" if arm in result.peak_bytes else "",
        ]
        for arm, time_ns in result.time_ns.items()
    )
    show_table(("arm", "p50", "p95", "speedup over it [95%]", "peak memory"), rows)
    projected, measured = result.hypothesis.predicted_speedup, factor(result.speedup["eager"], result.disturbance)
    projection = f"; projected from the promoted kernels alone, {projected:.2f}x" if projected != 1 else ""
    say(f"Measured {measured}{projection}. {result.decision.capitalize()}: {result.reason}.")
    show_caveat(result)
