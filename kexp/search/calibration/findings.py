"""From a calibration's records to its rates, and to whether it passed."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from kexp.gates.statistics import binomial_interval, log_ratios, spread
from kexp.records import Control, Interval, Measured, Planted, Protocol, Record


@dataclass(frozen=True)
class Rate:
    """The decisions at one gain."""

    gain: float
    decisions: int
    promoted: int
    inconclusive: int
    unstable: int  # of the inconclusive ones, those that the stability gate stopped
    rate: Interval  # of promotion
    median_s: float  # per decision
    obtained: Interval | None = None


@dataclass(frozen=True)
class Findings:
    passed: bool
    failures: list[str]
    null: Rate
    planted: list[Rate]
    smallest_gain: float | None  # the smallest planted gain at and above which all were detected at the required rate
    noise_within: float  # of one round's log ratio, around its replicate's
    noise_between: float  # of one replicate's log ratio


def findings_of(protocol: Protocol, records: Sequence[Record]) -> Findings:
    controls = [record for record in records if isinstance(record, Control)]
    null = _rate(controls, 0.0)
    planted = [_rate(controls, record.gain, record.obtained) for record in records if isinstance(record, Planted)]
    missed = max((rate.gain for rate in planted if rate.rate.estimate < protocol.required_power), default=0)
    last_null = max(index for index, record in enumerate(records) if isinstance(record, Control) and not record.gain)
    ratios = [log_ratios(record.replicate) for record in records[:last_null] if isinstance(record, Measured)]
    failures = _failures(protocol, null, planted, controls)
    return Findings(
        not failures,
        failures,
        null,
        planted,
        min((rate.gain for rate in planted if rate.gain > missed), default=None),
        noise_within=median(map(spread, ratios)),
        noise_between=spread(list(map(median, ratios))),
    )


def _rate(controls: Sequence[Control], gain: float, obtained: Interval | None = None) -> Rate:
    verdicts = [control.verdict for control in controls if control.gain == gain]
    decisions = [verdict.decision for verdict in verdicts]
    return Rate(
        gain,
        len(decisions),
        decisions.count("promoted"),
        decisions.count("inconclusive"),
        sum(verdict.unstable for verdict in verdicts),
        binomial_interval(decisions.count("promoted"), len(decisions)),
        median(control.elapsed_s for control in controls if control.gain == gain),
        obtained,
    )


def _failures(protocol: Protocol, null: Rate, planted: Sequence[Rate], controls: Sequence[Control]) -> list[str]:
    failures = []
    if null.rate.estimate > protocol.max_promoted_share:
        failures.append(f"identical code was promoted in {null.promoted} of {null.decisions} decisions")
    if null.unstable / null.decisions > protocol.max_unstable_share:
        cause = next(control.verdict.reason for control in controls if control.verdict.unstable)
        failures.append(f"the stability gate stopped {null.unstable} of {null.decisions} null controls ({cause})")
    required = next((rate for rate in planted if rate.gain == protocol.required_gain), None)
    if required is None:
        failures.append(
            f"no gain of {protocol.required_gain:.0%} was planted, so a gate that never promotes would pass"
        )
    elif required.rate.estimate < protocol.required_power:
        failures.append(f"a gain of {required.gain:.0%} was found in only {required.promoted} of {required.decisions}")
    return failures
