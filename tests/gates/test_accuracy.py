import math

import numpy as np
import pytest

from kexp.gates.accuracy import upper_bound

RUNS = 300
# Each has a mean of 1.
LOSSES = {
    "normal": lambda rng, n: rng.normal(1, 0.2, n),
    "exponential": lambda rng, n: rng.exponential(1, n),
    "lognormal": lambda rng, n: rng.lognormal(-0.5, 1, n),
    "heavy_lognormal": lambda rng, n: rng.lognormal(-1.125, 1.5, n),
    "mostly_zero": lambda rng, n: 5 * (rng.random(n) < 0.2),
    "a_few_at_the_cap": lambda rng, n: np.where(rng.random(n) < 0.05, 10, 0.5 / 0.95),
}


@pytest.mark.parametrize("judged", [63, 250])
@pytest.mark.parametrize("kind", LOSSES)
def test_a_model_just_over_the_limit_passes_at_most_one_time_in_twenty(kind, judged):
    rng = np.random.default_rng(0)
    assert sum(upper_bound(1.01 * LOSSES[kind](rng, judged), 1) < 1 for _ in range(RUNS)) <= 0.05 * RUNS


@pytest.mark.parametrize(("judged", "mean"), [(63, 0.3), (250, 0.7)])
def test_a_model_well_under_the_limit_passes(judged, mean):
    rng = np.random.default_rng(0)
    assert sum(upper_bound(mean * LOSSES["exponential"](rng, judged), 1) < 1 for _ in range(100)) >= 95


def test_a_few_inputs_show_nothing_however_small_their_loss():
    assert upper_bound([0.0] * 20, 1) > 1


@pytest.mark.parametrize("bad", [math.nan, math.inf, 200.0])
def test_one_ruined_output_fails_the_model(bad):
    assert upper_bound([0.0] * 249 + [bad], 1) > 1
