"""The accuracy gate: a one-sided 95% bound on the mean of losses that were measured on independent inputs.

Losses are skewed, so Student's t would pass a model over the limit too often. This bound assumes no distribution, only
that no loss exceeds a cap. It is the least mean that a bet against it fails to refute: were that mean the true one,
the bettor's expected wealth would stay 1, so by Markov's inequality it reaches 20 at most one time in 20.
"""

from collections.abc import Sequence

import numpy as np

ALPHA = 0.05
CAP = 10  # times the limit, or the largest loss if that is more. A higher cap allows for rarer inputs, and needs more
STAKES = np.array([[1.0], [0.3]])  # shares of the wealth: all of it suits alike losses, and a part suits scattered ones
FEWEST_INPUTS = 100  # of which 63 are judged: enough to pass a loss of 45% of the limit


def upper_bound(losses: Sequence[float], limit: float) -> float:
    """Infinite if a loss is not finite. A model passes if this is under `limit`."""
    values = np.maximum(np.asarray(losses, dtype=np.float64), 0)
    if not np.isfinite(values).all():
        return np.inf
    cap = max(CAP * limit, values.max())
    low, high = values.mean(), cap
    for _ in range(40):
        mean = (low + high) / 2
        with np.errstate(all="ignore"):  # a loss at the cap takes the whole stake
            wealth = np.exp(np.log1p(STAKES * (mean - values) / (cap - mean)).sum(1)).mean()
        low, high = (low, mean) if wealth >= 1 / ALPHA else (mean, high)
    return float(high)
