"""Approximate intervals for the chance in drawing the rows. None of them is a bound.

A *unit* is what is drawn independently: a group, or else a row.
"""

from typing import NamedTuple, Self

import numpy as np
import scipy.sparse
from scipy.special import betaincinv, stdtrit

_CHUNK_ENTRIES = 2**21
Interval = tuple[np.ndarray, np.ndarray]


class Sample(NamedTuple):
    """Rows with positive weights."""

    weights: np.ndarray
    units: np.ndarray
    """Each row's, numbered from 0 without gaps."""
    confidence: float

    @classmethod
    def of(cls, weights: np.ndarray, units: np.ndarray, confidence: float) -> Self:
        return cls(weights, np.unique(units, return_inverse=True)[1], confidence)

    def take(self, rows: np.ndarray) -> Self:
        return self.of(self.weights[rows], self.units[rows], self.confidence)

    def totals(self, values: np.ndarray) -> np.ndarray:
        """The sums of (n,) or (n, m) values over each unit."""
        if values.ndim == 1:
            return np.bincount(self.units, values)
        rows = np.arange(len(values))
        return scipy.sparse.csr_array((np.ones(len(rows)), (self.units, rows))) @ values

    def rate(self, events: np.ndarray) -> Interval:
        """For the weighted share of rows in each column of (n, m) events; NaN without rows."""
        if not len(events):
            return np.full(events.shape[1], np.nan), np.full(events.shape[1], np.nan)
        shares = self.weights / self.weights.sum()
        rate = np.where(events.all(0), 1, shares @ events)
        return self.proportion(rate, shares[:, None] * (events - rate), shares)

    def proportion(self, value: np.ndarray, pulls: np.ndarray, shares: np.ndarray) -> Interval:
        """Clopper and Pearson's interval, at the number of independent rows that would be as
        variable as this sample, after Korn and Graubard (1998).

        `pulls` are the rows' first-order terms in the value's error, and `shares` their parts in
        the value, which sum to 1.
        """
        rows, units = 1 / np.sum(shares**2), 1 / np.sum(self.totals(shares) ** 2)
        value, tail = np.clip(value, 0, 1), (1 - self.confidence) / 2
        spread = value * (1 - value)
        with np.errstate(divide="ignore", invalid="ignore"):
            size = np.minimum(spread / np.sum(self.totals(pulls) ** 2, axis=0), rows)
            # Few units tell their own variance badly.
            doubt = (stdtrit(rows - 1, tail) / stdtrit(units - 1, tail)) ** 2
            doubt *= (1 - 1 / units) / (1 - 1 / rows)
            size = np.fmax(size * doubt, np.minimum(size, units))
        # Without a single event, nothing shows that a unit's rows do not all fail together.
        size = np.where(spread > 0, size, units)
        events, others = size * value, size * (1 - value)
        low = np.where(events > 0, betaincinv(events, others + 1, tail), 0)
        return low, np.where(others > 0, betaincinv(events + 1, others, 1 - tail), 1)

    def means(self, values: np.ndarray, seed: int) -> Interval:
        """For the weighted mean of each column of (n, m) values: a studentised bootstrap of the
        units, which follows a long tail of losses better than a symmetric interval does."""
        shares = self.weights / self.weights.sum()
        mean = shares @ values
        pulls = self.totals(shares[:, None] * (values - mean))
        if (count := len(pulls)) < 2:
            return mean - np.inf, mean + np.inf
        sizes = np.broadcast_to(self.totals(shares)[:, None], pulls.shape)
        terms = np.hstack([pulls, sizes, pulls**2, pulls * sizes, sizes**2])
        tail, rng = (1 - self.confidence) / 2, np.random.default_rng(seed)
        draws, step = int(np.clip(50 / tail, 1000, 20000)), max(_CHUNK_ENTRIES // count, 1)
        sums = [_resampled(terms, min(step, draws - done), rng) for done in range(0, draws, step)]
        pull, size, squares, cross, size_squares = np.hsplit(np.vstack(sums), 5)
        shift = pull / size
        variance = np.maximum(squares - 2 * shift * cross + shift**2 * size_squares, 0)
        error = np.sqrt(np.sum(pulls**2, axis=0))
        with np.errstate(divide="ignore", invalid="ignore"):
            moves = np.where(pull == 0, 0, error * pull / np.sqrt(variance))
        up, down = np.quantile(moves, [tail, 1 - tail], axis=0, method="inverted_cdf")
        return mean - np.maximum(down, 0), mean - np.minimum(up, 0)


def _resampled(terms: np.ndarray, draws: int, rng: np.random.Generator) -> np.ndarray:
    """The sums of `terms` over each of some samples of its rows, drawn with replacement."""
    count = len(terms)
    picks = rng.integers(count, size=(draws, count))
    return np.array([np.bincount(each, minlength=count) for each in picks], float) @ terms
