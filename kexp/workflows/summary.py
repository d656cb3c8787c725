"""The sentence that a model's run ends with."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from kexp.models.precision.mixes import NOT_ACCURATE
from kexp.models.selection import NOTHING_TO_REPLACE
from kexp.notation import doubt, ratio
from kexp.records import FinalVerdict, MixMeasured, Record, ShapeResult, shape_text
from kexp.search.outcome import interval_caveat, overall_speedup

MOST_GRAPH_BREAKS = 3


def summary(records: Sequence[Record], graph_breaks: Mapping[str, str]) -> str:
    verdict = _verdict(records, is_traced=not graph_breaks)
    doubts = (doubt(record.disturbance) for record in records if isinstance(record, ShapeResult))
    breaks = f"Tracing failed in {_listed(graph_breaks)}." if graph_breaks else ""
    return " ".join(filter(None, [verdict, *dict.fromkeys(doubts), breaks]))


def _verdict(records: Sequence[Record], is_traced: bool) -> str:
    verdict = next(record for record in records if isinstance(record, FinalVerdict))
    if verdict.slower_at:
        where = ", ".join(map(shape_text, verdict.slower_at))
        return f"Rejected: the model gains at some sizes, but is slower at {where}. Tune the others on their own."
    results = [record for record in records if isinstance(record, ShapeResult)]
    speedup = overall_speedup(result.speedup for result in results) or {}
    reason = next(result.reason for result in results if result.decision == verdict.decision)
    speed = ", ".join(f"{ratio(interval)} {name}" for name, interval in speedup.items())
    if verdict.decision == "promoted":
        caveat = interval_caveat([result.decision for result in results], speedup)
        return f"Promoted: the whole model was measured at {speed}. {_loss(records)}{caveat}".rstrip()
    if verdict.decision == "inconclusive":
        return f"Inconclusive, so there is no bundle: {reason}."
    if reason.startswith(NOT_ACCURATE):
        return f"Rejected, since {reason}."
    if not speed and reason != NOTHING_TO_REPLACE:
        return f"Rejected, since no variant of the model was valid: {reason}."
    if not is_traced:
        measured = f"With kernels in the rest, it was measured at {speed}." if speed else "No kernel ran in the rest."
        return f"Rejected: the model could not be traced in full. {measured}"
    return f"Kernels cannot help here: {f'with them the model was measured at {speed}' if speed else reason}."


def _loss(records: Sequence[Record]) -> str:
    for mix in records:
        if isinstance(mix, MixMeasured) and mix.split == "judge" and mix.passed:
            return f"Its loss is {fmean(mix.losses):.2g}, and under {mix.bound:.2g} at 95% (layers: {mix.name}). "
    return ""


def _listed(breaks: Mapping[str, str]) -> str:
    """Each cause once, with the outermost module that it keeps from being a region."""
    paths = {reason: path for path, reason in reversed(list(breaks.items()))}
    causes = dict.fromkeys(breaks.values())
    shown = [f"{paths[reason] or 'the top-level module'}: {reason}" for reason in causes][:MOST_GRAPH_BREAKS]
    return "; ".join(shown) + (f"; and {len(causes) - len(shown)} more" if len(causes) > len(shown) else "")
