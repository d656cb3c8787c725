"""The sentence that a model's run ends with."""

from collections.abc import Callable, Mapping, Sequence

from kexp.models.selection import NOTHING_TO_REPLACE
from kexp.notation import ratio
from kexp.records import FinalVerdict, Record, ShapeResult, shape_text
from kexp.search.outcome import interval_caveat, overall_speedup

MOST_GRAPH_BREAKS = 3


def summary(records: Sequence[Record], graph_breaks: Callable[[], Mapping[str, str]]) -> str:
    """`graph_breaks` traces the model again, so it is called only where the answer depends on it."""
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
        return f"Promoted: the whole model was measured at {speed}. {caveat}".rstrip()
    if verdict.decision == "inconclusive":
        return f"Inconclusive, so there is no bundle: {reason}."
    if not speed and reason != NOTHING_TO_REPLACE:
        return f"Rejected, since no variant of the model was valid: {reason}."
    if breaks := graph_breaks():
        measured = f"With kernels in the rest, it was measured at {speed}." if speed else "No kernel ran in the rest."
        return f"Rejected: the model could not be traced in full. {_listed(breaks)}. {measured}"
    return f"Kernels cannot help here: {f'with them the model was measured at {speed}' if speed else reason}."


def _listed(breaks: Mapping[str, str]) -> str:
    shown = [f"{path or 'the top-level module'} ({reason})" for path, reason in breaks.items()][:MOST_GRAPH_BREAKS]
    more = f", and {len(breaks) - len(shown)} more" if len(breaks) > len(shown) else ""
    return f"Graph breaks: {', '.join(shown)}{more}"
