"""What bounds on rows' scores say of their probabilities and losses: docs/metrics.md, "Proofs".

All of it is NumPy in float64, whatever the precision of the scores.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit

from jaxmc.loo._probabilities import Link
from jaxmc.problems import FlatProblem
from jaxmc.problems.intercept._frame import NEVER

# 512 roundings, for formulas of a few dozen.
SLACK = 2.0**-44
_TINY, _HUGE = 2.0**-1000, float(np.finfo(float).max)


class Ends(NamedTuple):
    """Estimates, and the ends between which the exact values lie."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def around(cls, value: np.ndarray, error: np.ndarray) -> Self:
        """An infinite value is exact, and a finite one is of something finite."""
        exact = np.isinf(value)
        with np.errstate(invalid="ignore", over="ignore"):
            low, high = np.maximum(value - error, -_HUGE), np.minimum(value + error, _HUGE)
        return cls(value, np.where(exact, value, low), np.where(exact, value, high))

    def widened(self, relative: float, most: float = np.inf) -> Self:
        """For the rounding of ends from 0 to `most`."""
        with np.errstate(over="ignore"):
            low, high = self.low * (1 - relative), self.high * (1 + relative)
        return type(self)(np.minimum(self.value, most), low, np.minimum(high, most))


class Scores(NamedTuple):
    """(n, c) scores, which are -inf off the candidates, and the (n,) bounds on their errors."""

    values: np.ndarray
    error: np.ndarray

    @classmethod
    def of(cls, scores: Any, score_error: Any, mask: Any = None) -> Self:
        """A row with a score of NaN, or near overflow, gets equal ones and no bound."""
        scores, error = np.asarray(scores, float), np.asarray(score_error, float)
        mask = True if mask is None else np.asarray(mask, bool)
        mask = mask & (scores != NEVER)
        known = ((abs(scores) < 1e150) | np.logical_not(mask)).all(1)
        values = np.where(mask, np.where(known[:, None], scores, 0), -np.inf)
        return cls(values, np.where(known & (error >= 0), error, np.inf))

    def leads(self) -> Ends:
        """Each class's score, less the best of the others."""
        second, best = np.hsplit(np.partition(self.values, -2)[:, -2:], 2)
        leads = self.values - np.where(self.values == best, second, best)
        return Ends.around(leads, (1 + SLACK) * self.error[:, None] + SLACK * abs(leads))

    def log_odds(self, loss: Any) -> Ends:
        """ln(p/(1 - p)) for each of the probabilities of `jaxmc.probabilities`."""
        scale, margin = float(loss.scale), float(loss.scale) * float(loss.margin)
        logits = scale * (self.values - self.values.max(1, keepdims=True))
        size = logits.shape[1] + abs(margin) - logits.min(1, where=logits > -np.inf, initial=0)
        odds = _log_odds(logits)
        if margin:
            log_rest, log_own = -np.logaddexp(0, odds), -np.logaddexp(0, -odds)
            odds = _log_odds(logits + np.logaddexp(log_rest, log_own - margin))
        with np.errstate(over="ignore"):
            error = (1 + SLACK) * (1 + (margin < 0)) * scale * self.error + SLACK * size
        return Ends.around(odds, error[:, None])


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """Each logit, less the log-sum-exp of the others."""
    best = np.arange(logits.shape[1]) == logits.argmax(1)[:, None]
    logits = logits - logits[best][:, None]
    # The best class's rivals are summed by themselves, since 1 - p would cancel.
    rivals = np.where(best, -np.inf, logits)
    second = rivals.max(1, keepdims=True, initial=-_HUGE)
    with np.errstate(divide="ignore"):
        log_rivals = second + np.log(np.exp(rivals - second).sum(1, keepdims=True))
    terms = np.exp(rivals)
    rest = np.log1p(terms.sum(1, keepdims=True) - terms)
    return logits - np.where(best, log_rivals, rest)


def why_no_probabilities(problem: FlatProblem) -> str | None:
    """None if the problem's scores determine class probabilities."""
    return Link.of(problem, np.arange(0)).refusal.removesuffix(".") or None


def log_losses(odds: Ends, labels: np.ndarray) -> Ends:
    """-ln Pr(label) of each row."""
    value, low, high = (end[np.arange(len(labels)), labels] for end in odds)
    losses = np.logaddexp(0, -np.array([value, high, np.where(low == -_HUGE, -np.inf, low)]))
    return _rounded(Ends(*losses), value < np.inf, SLACK, np.inf)


def brier_scores(odds: Ends, labels: np.ndarray) -> Ends:
    """Σ_j (Pr(j) - [j is the label])² of each row."""
    own = np.arange(odds.value.shape[1]) == labels[:, None]
    nearest, furthest = np.where(own, -odds.high, odds.low), np.where(own, -odds.low, odds.high)
    value = expit(np.where(own, -odds.value, odds.value)) ** 2
    low, high = expit(nearest) ** 2, expit(furthest) ** 2
    # The rivals' probabilities add up to what the label's lacks.
    rivals = ((odds.value > -np.inf) & ~own).sum(1)
    least, most = low[own] * (1 + 1 / np.maximum(rivals, 1)), 2 * high[own]
    ends = Ends(value.sum(1), np.maximum(low.sum(1), least), np.minimum(high.sum(1), most))
    return _rounded(ends, rivals > 0, SLACK * own.shape[1], 2)


def _rounded(ends: Ends, has_rivals: Any, relative: float, most: float) -> Ends:
    """With room for underflow too. A row without rivals has exact zeros."""
    low, high = np.maximum(ends.low - _TINY, 0), ends.high + _TINY * has_rivals
    return Ends(ends.value, low, high).widened(relative, most)


def row_log_loss(loss: Any, scores: Any, score_error: Any, labels: Any, mask: Any = None) -> Ends:
    """Each row's log loss, for a loss that passes `why_no_probabilities`.

    `scores` and `mask` are (n, c), and the others (n,). Only a row without a bound has an
    infinite end.
    """
    return log_losses(Scores.of(scores, score_error, mask).log_odds(loss), np.asarray(labels))


def weighted_mean(rows: Ends, weights: np.ndarray, most: float = np.inf) -> Ends:
    """Of values from 0 to `most`, over the rows with weight; NaN without any."""
    if not (kept := weights > 0).any():
        return Ends(*np.full(3, np.nan))
    shares = weights[kept].astype(float) / weights[kept].sum(dtype=float)
    means = Ends(*(np.sum(shares * end[kept]) for end in rows))
    return _rounded(means, rows.high[kept].any(), summing_error(len(shares)), most)


def summing_error(terms: int) -> float:
    """The relative error of a ratio of sums, or of sums of sums, of that many positive terms."""
    return SLACK + terms * 2.0**-50
