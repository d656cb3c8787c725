"""Paired effects and their intervals."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import geometric_mean, median, stdev

from kexp.records import Interval, Replicate

INTERVAL_VALUES = 6  # the fewest values whose range contains the true median at least 95% of the time
MARGIN_DEVIATIONS = 2.57  # Student's t for six values; `scripts/benchmark intervals` measures what it covers


def log_ratios(replicate: Replicate, over: str = "incumbent", arm: str = "candidate") -> list[float]:
    """Return the log time ratio of each round. It is positive where `arm` is faster."""
    pairs = zip(replicate.timings[over].samples_ns, replicate.timings[arm].samples_ns, strict=True)
    return [math.log(theirs / ours) for theirs, ours in pairs]


def log_speedup(replicate: Replicate, over: str = "incumbent", arm: str = "candidate") -> float:
    return median(log_ratios(replicate, over, arm))


def time_ns(replicates: Sequence[Replicate], arm: str) -> float:
    return median(median(replicate.timings[arm].samples_ns) for replicate in replicates if arm in replicate.timings)


def faults_per_call(replicates: Sequence[Replicate], arm: str) -> float:
    timings = (replicate.timings[arm] for replicate in replicates)
    return median(timing.page_faults / (timing.calls * len(timing.samples_ns)) for timing in timings)


def sign_test(wins: int, pairs: int) -> float:
    """The exact chance of that many wins or more from a fair coin."""
    return sum(math.comb(pairs, count) for count in range(wins, pairs + 1)) / 2**pairs


def median_interval(values: Sequence[float]) -> Interval:
    """The narrowest pair of order statistics that contains the true median at least 95% of the time."""
    ordered, count = sorted(values), len(values)
    trims = [trim for trim in range(count // 2) if 2 * sign_test(count - trim, count) <= 0.05]
    if not trims:
        raise ValueError(f"a 95% interval for a median needs {INTERVAL_VALUES} values, not {count}")
    return Interval(median(ordered), ordered[trims[-1]], ordered[-1 - trims[-1]])


def speedup(replicates: Sequence[Replicate], over: str) -> Interval:
    return median_interval(_ordered_speedups(replicates, over))


def speedup_in_one_sitting(replicates: Sequence[Replicate], over: str, is_brief: bool = False) -> Interval:
    """For replicates close in time, and so correlated: use their range, which needs only six to be independent.

    On a shared host, `speedup`'s interval from 11 such replicates contained the long-run median 71% of the time.
    Where six processes gave two replicates each, no process is lost with the lowest and the highest, so those go.

    A shared host can drift over minutes as much as its replicates scatter, and no averaging within seconds removes
    that. So the median of a brief sitting is taken to be as uncertain as one replicate. A baseline that one process
    timed shows no difference between processes, so it takes eager's margin where that is wider.
    """
    ratios = _ordered_speedups(replicates, over)
    workers = Counter(replicate.worker for replicate in replicates if over in replicate.timings)
    trim = 1 if sum(count > 1 for count in workers.values()) >= INTERVAL_VALUES else 0
    centre, margin = median(ratios), _drift_margin(ratios) if is_brief else 1
    if is_brief and len(workers) < len({replicate.worker for replicate in replicates}):
        margin = max(margin, _drift_margin(_ordered_speedups(replicates, "eager")))
    return Interval(centre, min(ratios[trim], centre / margin), max(ratios[-1 - trim], centre * margin))


def _ordered_speedups(replicates: Sequence[Replicate], over: str) -> list[float]:
    return sorted(math.exp(log_speedup(replicate, over)) for replicate in replicates if over in replicate.timings)


def _drift_margin(ordered: Sequence[float]) -> float:
    """The ratios are winsorised, or a stray one would widen the interval on its other side too."""
    winsorised = [ordered[1], *ordered[1:-1], ordered[-2]]
    return math.exp(MARGIN_DEVIATIONS * stdev(map(math.log, winsorised)))


def pooled(intervals: Sequence[Interval]) -> Interval:
    """Return the geometric mean. Its bounds assume that all errors have the same sign, so they are wide."""
    return Interval(*(geometric_mean(getattr(part, end) for part in intervals) for end in ("estimate", "low", "high")))


def binomial_interval(hits: int, trials: int) -> Interval:
    """A rate with its exact (Clopper-Pearson) 95% interval."""
    from scipy.special import betaincinv  # slow to import, and only a calibration needs it

    low = betaincinv(hits, trials - hits + 1, 0.025) if hits else 0.0
    high = betaincinv(hits + 1, trials - hits, 0.975) if hits < trials else 1.0
    return Interval(hits / trials, float(low), float(high))


def spread(values: Sequence[float]) -> float:
    """The median absolute deviation, scaled to equal the standard deviation of a normal sample."""
    centre = median(values)
    return 1.4826 * median(abs(value - centre) for value in values)
