import random

import pytest
from scipy.stats import binomtest

from kexp.gates.statistics import binomial_interval, median_interval, pooled, sign_test, speedup_in_one_sitting
from kexp.records import Interval, Replicate, Timing


@pytest.mark.parametrize(("hits", "trials"), [(0, 100), (1, 100), (16, 20), (20, 20)])
def test_binomial_figures_agree_with_scipy(hits, trials):
    interval = binomial_interval(hits, trials)
    assert (interval.low, interval.high) == pytest.approx(binomtest(hits, trials).proportion_ci())
    assert sign_test(hits, trials) == pytest.approx(binomtest(hits, trials, alternative="greater").pvalue)


@pytest.mark.parametrize("count", [6, 11, 31])
def test_median_interval_covers_a_heavy_tailed_median(count):
    rng = random.Random(count)
    intervals = [median_interval([rng.paretovariate(1) for _ in range(count)]) for _ in range(600)]
    assert 0.94 <= sum(interval.low <= 2 <= interval.high for interval in intervals) / 600 < 1


def test_too_few_values_give_no_interval():
    with pytest.raises(ValueError, match="needs 6"):
        median_interval([1, 2, 3, 4, 5])


def test_shapes_pool_by_geometric_mean():
    assert vars(pooled([Interval(2, 1, 4), Interval(8, 4, 9)])) == pytest.approx({"estimate": 4, "low": 2, "high": 6})


def test_a_reported_interval_holds_the_median_when_neighbouring_replicates_are_alike():
    rng, covered = random.Random(0), 0
    for _ in range(1000):
        states = [rng.lognormvariate(0, 0.3) for _ in range(6)]
        times = [{"candidate": 1.0, "eager": states[turn // 2]} for turn in range(11)]
        replicates = [Replicate(0, {arm: Timing((ns,), 1, 0) for arm, ns in each.items()}) for each in times]
        interval = speedup_in_one_sitting(replicates, "eager")
        covered += interval.low <= 1 <= interval.high
    assert covered >= 950


@pytest.mark.parametrize(("workers", "ends"), [(6, (2, 11)), (1, (1, 12))])
def test_one_stray_replicate_widens_no_interval_that_six_processes_bound(workers, ends):
    timings = [{"candidate": Timing((1.0,), 1), "eager": Timing((float(ns),), 1)} for ns in range(1, 13)]
    replicates = [Replicate(0, each, worker=turn % workers) for turn, each in enumerate(timings)]
    interval = speedup_in_one_sitting([*replicates, Replicate(0, {"candidate": Timing((1.0,), 1)})], "eager")
    assert (interval.low, interval.high) == pytest.approx(ends)


def sitting(speedups):
    timings = [{"candidate": Timing((1.0,), 1), "eager": Timing((speedup,), 1)} for speedup in speedups]
    return [Replicate(0, each, worker=turn % 6) for turn, each in enumerate(timings)]


def test_a_brief_sitting_covers_the_median_of_a_host_that_drifts_as_much_as_it_scatters():
    rng, covered = random.Random(0), {False: 0, True: 0}
    for _ in range(1000):
        drift = rng.gauss(0, 0.1)
        replicates = sitting(rng.lognormvariate(drift, 0.1) for _ in range(24))
        for is_brief in covered:
            interval = speedup_in_one_sitting(replicates, "eager", is_brief)
            covered[is_brief] += interval.low <= 1 <= interval.high
    assert covered[False] < 900 and covered[True] >= 950


def test_the_interval_of_a_quiet_machine_stays_narrow_beside_a_stray_replicate():
    interval = speedup_in_one_sitting(sitting([*[1.99, 2.01] * 6, 9.0]), "eager", is_brief=True)
    assert 1.95 < interval.low < 1.99 and 2.01 < interval.high < 2.05


def test_a_stray_replicate_in_the_kernels_favour_does_not_lower_the_interval_of_one_process():
    timings = [{"candidate": Timing((1.0,), 1), "compile": Timing((speedup,), 1)} for speedup in [2.0] * 11 + [6.0]]
    interval = speedup_in_one_sitting([Replicate(0, each) for each in timings], "compile", is_brief=True)
    assert (interval.low, interval.high) == pytest.approx((2, 6))


def test_a_baseline_that_one_process_timed_is_as_uncertain_as_eager_in_six():
    timings = {"candidate": Timing((1.0,), 1), "eager": Timing((2.0,), 1), "compile": Timing((4.0,), 1)}
    replicates = [*sitting([1.5, 2.0, 2.5] * 4), *[Replicate(0, timings, worker=6)] * 12]
    eager, compiled = (speedup_in_one_sitting(replicates, over, is_brief=True) for over in ("eager", "compile"))
    assert compiled.high / compiled.low == pytest.approx(eager.high / eager.low) and compiled.low < 3.5
