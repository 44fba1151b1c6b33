"""From a `LeaveOneOut` to its metrics."""

from typing import Any

import numpy as np
from scipy.special import expit

from jaxmc import _inputs
from jaxmc.loo import LeaveOneOut
from jaxmc.loo._folds import as_numbered
from jaxmc.metrics import _auc, _counts
from jaxmc.metrics._result import Evaluation, Metric, Reliability
from jaxmc.metrics._sampling import Sample
from jaxmc.metrics._scores import (
    Ends,
    Scores,
    brier_scores,
    log_losses,
    weighted_mean,
    why_no_probabilities,
)
from jaxmc.problems import FlatProblem, Problem


def evaluate(
    problem: Problem,
    loo: LeaveOneOut,
    *,
    groups: Any = None,
    weights: Any = None,
    top_k: int | None = None,
    confidence: float = 0.95,
    bins: int = 10,
    seed: int = 0,
) -> Evaluation:
    """The metrics of held-out scores, each with certified ends and a sampling interval.

    Args:
        problem: of rows or of candidate lists.
        loo: from `leave_one_out` on that problem, for all rows or some.
        groups: a number or text for each row of the problem. Sampling intervals take whole groups
            as the independent draws. By default those that `loo` left out together.
        weights: what each row of the problem counts for; by default its weight in training.
        top_k: the k of `top_k_error`; by default 5, or half of the classes if that is less.
        confidence: the level of the sampling intervals.
        bins: the number of equal ranges of probability in the reliability diagram.
        seed: for the bootstrap, which gives the sampling intervals of log loss and Brier score.
    """
    problem = _checked_problem(problem, loo)
    classes, lists = problem.num_classes, problem.features.joint
    top_k = min(5, (classes + 1) // 2) if top_k is None else _count(top_k, "top_k", 1, classes)
    bins, seed = _count(bins, "bins", 1), _count(seed, "seed", 0)
    confidence = float(_inputs.as_scalar(confidence, "confidence", float))
    _inputs.require(confidence < 1, "confidence", "between 0 and 1", confidence)
    weights = _inputs.per_row(
        problem.weights if weights is None else weights, "weights", problem.num_rows
    )
    weights = _inputs.non_negative(weights, "weights", float)
    kept = weights[np.asarray(loo.rows)] > 0
    if not kept.any():
        raise ValueError("no held-out row has any weight, so there is nothing to evaluate")

    rows = np.asarray(loo.rows)[kept]
    units = loo.groups
    if groups is not None:
        units = as_numbered(groups, "groups", problem.num_rows)
        if not units.any():
            raise ValueError("groups holds one group only, and a sampling interval needs 2")
        units = units[np.asarray(loo.rows)]
    sample = Sample.of(weights[rows], rows if units is None else units[kept], confidence)
    labels = np.asarray(problem.labels)[rows]
    mask = None if problem.mask is None else np.asarray(problem.mask)[rows]
    scores = Scores.of(np.asarray(loo.scores)[kept], np.asarray(loo.score_error)[kept], mask)
    certified, proved = np.asarray(loo.certified)[kept], np.asarray(loo.prediction)[kept]
    predictions = _counts.Predictions.of(scores, certified, proved)
    metrics = {
        "error": _counts.top_k_error(predictions, labels, 1, sample),
        "top_k_error": _counts.top_k_error(predictions, labels, top_k, sample),
    }
    unavailable: dict[str, str] = {}
    reliability, binary = None, classes == 2 and not lists
    if reason := why_no_probabilities(problem):
        unavailable |= dict.fromkeys(("log_loss", "brier"), reason)
        ranks = scores.leads()
    else:
        ranks = scores.log_odds(problem.loss)
        metrics |= _mean_losses(ranks, labels, binary, sample, seed)
        stated = np.ones_like(labels) if binary else predictions.predicted
        probabilities = expit(ranks.value[np.arange(len(rows)), stated])
        reliability = _reliability(probabilities, stated == labels, bins, sample)
    if lists:
        names = "auc", "class_auc", "precision", "recall", "confusion"
        unavailable |= dict.fromkeys(names, "a position in a candidate list is not a class")
    else:
        metrics |= _auc.areas(ranks, labels, sample)
        metrics |= _counts.by_class(predictions, labels, sample)
    return Evaluation(
        metrics=metrics,
        unavailable=unavailable,
        classes=None if lists else problem.class_labels or tuple(range(classes)),
        num_rows=len(rows),
        num_groups=None if units is None else int(sample.units.max()) + 1,
        open_rows=int(np.sum(~predictions.settled)),
        top_k=top_k,
        confidence=confidence,
        auc_score="lead" if reason else "probability",
        bins=reliability,
    )


def _checked_problem(problem: Problem, loo: LeaveOneOut) -> FlatProblem:
    if not (isinstance(problem, Problem) and isinstance(loo, LeaveOneOut)):
        given = f"{type(problem).__name__} and {type(loo).__name__}"
        raise ValueError(f"evaluate takes a problem and its LeaveOneOut, but got {given}")
    if not isinstance(problem, FlatProblem):
        raise ValueError(
            "evaluate takes rows or candidate lists. For label sequences, read `error` and "
            "`token_error` of the LeaveOneOut itself"
        )
    if (shape := np.shape(loo.solution.dual)) != problem.dual_shape:
        raise ValueError(
            f"the LeaveOneOut is of another problem: its rows and classes are {shape}, and this "
            f"problem's are {problem.dual_shape}"
        )
    return problem


def _count(value: Any, name: str, least: int, most: float = np.inf) -> int:
    if not (_inputs.is_integer(value) and least <= value <= most):
        limit = f" to {most}" * (most < np.inf)
        raise ValueError(f"{name} must be an integer from {least}{limit}, but got {value!r}")
    return int(value)


def _mean_losses(
    odds: Ends, labels: np.ndarray, binary: bool, sample: Sample, seed: int
) -> dict[str, Metric]:
    # With two classes the two terms are equal, and the custom is to count one.
    share = 0.5 if binary else 1
    brier = Ends(*(share * end for end in brier_scores(odds, labels)))
    rows = {"log_loss": (log_losses(odds, labels), np.inf), "brier": (brier, 2 * share)}
    values = np.column_stack([ends.value for ends, _ in rows.values()])
    infinite = np.isinf(values).any(0)
    intervals = np.where(infinite, np.inf, sample.means(np.where(infinite, 0, values), seed))
    return {
        name: Metric.of(weighted_mean(ends, sample.weights, most), tuple(np.clip(each, 0, most)))
        for (name, (ends, most)), each in zip(rows.items(), np.transpose(intervals), strict=True)
    }


def _reliability(stated: np.ndarray, came: np.ndarray, bins: int, sample: Sample) -> Reliability:
    places = np.maximum(np.ceil(stated * bins), 1)
    places = np.unique(places, return_inverse=True)[1]
    totals = np.bincount(places, sample.weights)
    means = (np.bincount(places, sample.weights * values) / totals for values in (stated, came))
    members = (places == place for place in range(len(totals)))
    low, high = np.hstack([sample.take(rows).rate(came[rows, None]) for rows in members])
    return Reliability(next(means), next(means), (low, high), np.bincount(places))
