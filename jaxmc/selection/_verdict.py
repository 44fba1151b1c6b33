"""What is known about the held-out rows at one point, and the error rates that follow."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxmc._rates import error_rate, margins
from jaxmc.loo import LeaveOneOut
from jaxmc.selection._weights import balanced
from jaxmc.solvers import Solution


class Verdict(NamedTuple):
    """The last axis runs over rows."""

    prediction: np.ndarray
    margin: np.ndarray
    """The label's lead over its best rival."""
    score_error: np.ndarray
    """The exact solution's margin is within this."""

    @property
    def decided(self) -> np.ndarray:
        """Whether the exact solution is proved to be right, or proved to be wrong."""
        return abs(self.margin) > self.score_error


def judge(scores: np.ndarray, score_error: np.ndarray, labels: Any, mask: Any) -> Verdict:
    """The verdict of (..., m, c) scores."""
    if mask is not None:
        scores = np.where(np.asarray(mask), scores, -np.inf)
    return Verdict(scores.argmax(-1), margins(scores, labels), score_error)


class Trial(NamedTuple):
    """One point. It has the fit of all training rows if the method made that anyway."""

    verdict: Verdict
    shortfall: str | None
    """Why a fit did not converge."""
    fits: list[dict[str, Any]]
    """How each fit ended."""
    solution: Solution | None = None
    loo: LeaveOneOut | None = None


class HeldOut(NamedTuple):
    """The rows that errors are counted on, and the trial of each point of the path in turn."""

    labels: np.ndarray
    weights: np.ndarray
    trials: Iterable[Trial]


def error_rates(verdict: Verdict, held: HeldOut, has_classes: bool) -> dict[str, float]:
    """Each metric, and its range with every undecided row counted both ways."""
    wrong = (verdict.prediction != held.labels) | np.isnan(verdict.margin)
    metrics = {"error": held.weights, "balanced_error": balanced(held.labels, held.weights)}
    rates: dict[str, float] = {}
    for metric, weights in metrics.items():
        rate, (low, high) = error_rate(wrong, verdict.decided, weights)
        rates |= {metric: rate, f"{metric}_low": low, f"{metric}_high": high}
    return {k: np.nan if "balanced" in k and not has_classes else v for k, v in rates.items()}
