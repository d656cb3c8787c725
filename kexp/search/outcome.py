"""From a search's records to the fields of its result."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kexp.gates.statistics import pooled
from kexp.records import Decision, FinalVerdict, Interval, Note, Proposed, Record, ShapeResult, Trial, shape_text


def overall_decision(decisions: Iterable[Decision]) -> Decision:
    return min(decisions, key=("promoted", "inconclusive", "rejected").index)


def final_verdict(results: Sequence[ShapeResult], threshold: float) -> FinalVerdict:
    """One bundle handles all of a model's sizes, so any size at which it measured slower vetoes it."""
    decision = overall_decision(result.decision for result in results)
    slower = tuple(result.shape for result in results if _is_slower(result, threshold))
    return FinalVerdict("rejected", slower) if decision == "promoted" and slower else FinalVerdict(decision)


def _is_slower(result: ShapeResult, threshold: float) -> bool:
    if result.decision == "promoted" or not result.speedup:
        return False
    return result.speedup["eager"].estimate * (1 + threshold) < 1


def overall_speedup(speedups: Iterable[dict[str, Interval] | None]) -> dict[str, Interval] | None:
    """The geometric mean over the shapes that were timed, against each baseline that ran on all of them."""
    timed = [speedup for speedup in speedups if speedup]
    if not timed:
        return None
    return {name: pooled([each[name] for each in timed]) for name in timed[0] if all(name in each for each in timed)}


def interval_caveat(decisions: Sequence[Decision], speedup: Mapping[str, Interval] | None) -> str:
    """Why a promotion holds beside an interval that shows no gain, or "". `speedup` covers the shapes so decided."""
    unclear = [name for name, interval in (speedup or {}).items() if round(interval.low, 2) <= 1]  # as it is printed
    if "promoted" not in decisions:
        return ""
    sentences, rival = [], "default" if "default" in (speedup or {}) else "eager"
    if rival in unclear:
        pooled_in = ", and it includes shapes that were not promoted" if set(decisions) != {"promoted"} else ""
        sentences.append(
            f"The interval over {rival} does not show a gain by itself: it spans the scatter of a few later "
            f"replicates, which slow ones widen{pooled_in}. The gate decided on separate replicates."
        )
    if others := [name for name in unclear if name != rival]:
        sentences.append(f"No gain is shown over {' or '.join(others)}, which the gate does not decide against.")
    return " ".join(sentences)


def candidate_fields(records: Sequence[Record]) -> list[dict[str, Any]]:
    """One entry per candidate and shape, a model's kernels aside. A fault found while timing replaces the trial."""
    proposed = {r.candidate.sha256: r.candidate for r in records if isinstance(r, Proposed) and r.role != "kernel"}
    trials = {(r.shape, r.sha256): r for r in records if isinstance(r, Trial) and r.sha256 in proposed}
    return [
        {key: getattr(proposed[trial.sha256], key) for key in ("family", "name", "params")}
        | vars(trial)
        | {"shape": shape_text(trial.shape)}
        for trial in trials.values()
    ]


def validation_fields(records: Sequence[Record], backward: bool = False) -> dict[str, Any]:
    notes = dict.fromkeys(record.text for record in records if isinstance(record, Note))
    checked = "the forward and backward passes" if backward else "the forward pass only"
    return {"candidates": candidate_fields(records), "checked": checked, "notes": list(notes)}


def caveat_notes(records: Sequence[Record]) -> Iterator[Note]:
    """For the stored report, which shows each shape's decision beside its intervals."""
    for result in (record for record in records if isinstance(record, ShapeResult)):
        if caveat := interval_caveat([result.decision], result.speedup):
            yield Note(f"At {shape_text(result.shape)}: {caveat}")


def result_fields(records: Sequence[Record], backward: bool = False) -> dict[str, Any]:
    shapes = [record for record in records if isinstance(record, ShapeResult)]
    final = [record.decision for record in records if isinstance(record, FinalVerdict)]
    return {
        "decision": overall_decision(final or (result.decision for result in shapes)),
        "speedup": overall_speedup(result.speedup for result in shapes),
        "shapes": [vars(result) | {"shape": shape_text(result.shape)} for result in shapes],
        **validation_fields(records, backward),
    }
