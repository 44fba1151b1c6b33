"""What is known about the held-out rows at one point, and the metrics that follow."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxmc._rates import error_rate, margins
from jaxmc.loo import LeaveOneOut
from jaxmc.losses import Loss
from jaxmc.metrics._scores import row_log_loss, weighted_mean
from jaxmc.selection._weights import balanced
from jaxmc.solvers import Solution


class Verdict(NamedTuple):
    """The last axis runs over rows."""

    prediction: np.ndarray
    margin: np.ndarray
    """The label's lead over its best rival."""
    score_error: np.ndarray
    """The exact solution's margin, and any difference of its scores, is within this."""
    decided: np.ndarray
    """Whether the exact solution is proved to be right, or proved to be wrong."""
    scores: np.ndarray | None
    """With one more axis, and -inf off the candidates. None where nothing reads them."""


def judge(scores: np.ndarray, score_error: np.ndarray, labels: Any, mask: Any) -> Verdict:
    """The verdict of (..., m, c) scores."""
    if mask is not None:
        scores = np.where(np.asarray(mask), scores, -np.inf)
    margin = margins(scores, labels)
    return Verdict(scores.argmax(-1), margin, score_error, abs(margin) > score_error, scores)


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


def measure(
    verdict: Verdict, held: HeldOut, has_classes: bool, loss: Loss | None
) -> dict[str, float]:
    """Each metric with the ends of its range, in which an undecided row is counted both ways.

    Args:
        loss: that of the fits, if the log loss is wanted.
    """
    wrong = (verdict.prediction != held.labels) | np.isnan(verdict.margin)
    metrics: dict[str, tuple[Any, ...]] = {}
    for metric in ("error", "balanced_error"):
        if not held.weights.any() or (metric != "error" and not has_classes):
            metrics[metric] = np.nan, np.nan, np.nan
            continue
        weights = held.weights if metric == "error" else balanced(held.labels, held.weights)
        rate, ends = error_rate(wrong, verdict.decided, weights)
        metrics[metric] = rate, *ends
    if loss is not None and (scores := verdict.scores) is not None:
        rows = row_log_loss(loss, scores, verdict.score_error, held.labels, scores != -np.inf)
        metrics["log_loss"] = weighted_mean(rows, held.weights)
    return {
        metric + end: float(value)
        for metric, values in metrics.items()
        for end, value in zip(("", "_low", "_high"), values, strict=True)
    }
