"""How times and speedups are written, alike on the terminal, in MLflow and in the report."""

from kexp.records import Hypothesis, Interval


def duration(time_ns: float) -> str:
    unit, size = next((pair for pair in (("s", 1e9), ("ms", 1e6), ("us", 1e3)) if time_ns >= pair[1]), ("ns", 1))
    return f"{time_ns / size:.4g} {unit}"


def ratio(interval: Interval, disturbance: str | None = None) -> str:
    # A stored result has null for a bound that too few replicates leave open.
    estimate, low, high = ("?" if value is None else f"{value:.2f}" for value in vars(interval).values())
    return f"{'doubtful: ' if disturbance else ''}{estimate}x [{low}, {high}]"


def factor(interval: Interval, disturbance: str | None) -> str:
    """The estimate alone, for a sentence."""
    return f"{'a doubtful ' if disturbance else ''}{interval.estimate:.2f}x"


def doubt(disturbance: str | None) -> str:
    return f"The reported times are doubtful: {disturbance}." if disturbance else ""


def prediction(claim: Hypothesis) -> str:
    return " to ".join(f"{speedup:.2f}x" for speedup in claim.predicted_range or [claim.predicted_speedup])
