"""Margins and weighted error rates on the host, with the ends that uncertain rows leave open."""

import math
from typing import Any

import numpy as np


def mean(values: Any, weights: np.ndarray) -> float:
    """NaN without any weight. The sums are exact, so equal rates tie in any order of the rows."""
    total = math.fsum(weights.tolist())
    return math.fsum((weights * values).tolist()) / total if total else np.nan


def error_rate(
    wrong: np.ndarray, certain: np.ndarray, weights: np.ndarray, most: Any = 1
) -> tuple[float, tuple[float, float]]:
    """The rate, and its range with each row that is not `certain` counted both ways.

    `wrong` counts each row's errors, of which it can have `most`.
    """
    cases = wrong, np.where(certain, wrong, 0), np.where(certain, wrong, most)
    possible = mean(most, weights)
    rate, low, high = (mean(case, weights) / possible for case in cases)
    return rate, (low, high)


def margins(scores: np.ndarray, labels: Any) -> np.ndarray:
    """Of (..., n, c) scores, each row's at its label less the best other; inf without another."""
    own = np.asarray(labels)[:, None] == np.arange(scores.shape[-1])
    with np.errstate(invalid="ignore", over="ignore"):
        return scores[..., own] - np.where(own, -np.inf, scores).max(-1)
