"""The metrics that count rows by their predictions."""

from typing import NamedTuple, Self

import numpy as np

from jaxmc.metrics._result import Metric
from jaxmc.metrics._sampling import Sample
from jaxmc.metrics._scores import Ends, Scores, summing_error


class Predictions(NamedTuple):
    """What is known of the exact fits' predictions."""

    scores: Scores
    predicted: np.ndarray
    possible: np.ndarray
    """(n, c): the classes that the exact fit might predict."""

    @classmethod
    def of(cls, scores: Scores, certified: np.ndarray, proved: np.ndarray) -> Self:
        """Where `certified`, the prediction is `proved`, although its float32 score may tie."""
        values = scores.values
        predicted = np.where(certified, proved, values.argmax(1))
        near = (values.max(1, keepdims=True) - values <= scores.error[:, None]) & (values > -np.inf)
        own = np.arange(values.shape[1]) == predicted[:, None]
        return cls(scores, predicted, np.where(certified[:, None], own, near))

    @property
    def settled(self) -> np.ndarray:
        return self.possible.sum(1) == 1

    def cases(self) -> Ends:
        """(n, c) booleans: the predicted class, the same where it is sure, and the possible."""
        own = np.arange(self.possible.shape[1]) == self.predicted[:, None]
        return Ends(own, own & self.settled[:, None], self.possible)


def top_k_error(predictions: Predictions, labels: np.ndarray, k: int, sample: Sample) -> Metric:
    """The share of rows in which k rivals are ahead of the label. The lower index wins a tie."""
    values, error = predictions.scores.values, predictions.scores.error[:, None]
    classes, own = np.arange(values.shape[1]), labels[:, None]
    with np.errstate(invalid="ignore"):  # A label that the fit never saw scores -inf.
        leads = values - np.take_along_axis(values, own, 1)
    rivals, sure = (classes != own) & (values > -np.inf), predictions.cases().low
    surely, maybe = (leads > error) | sure, (leads >= -error) & ~np.take_along_axis(sure, own, 1)
    seemingly = (leads > 0) | ((leads == 0) & (classes < own))
    ahead = Ends(surely | (maybe & seemingly), surely, maybe)
    missed = Ends(*((rivals & case).sum(1) >= k for case in ahead))
    rates = Ends(*(sample.weights[case].sum() / sample.weights.sum() for case in missed))
    low, high = sample.rate(missed.value[:, None])
    return Metric.of(_rounded(rates, sample, 1), (low[0], high[0]))


def by_class(predictions: Predictions, labels: np.ndarray, sample: Sample) -> dict[str, Metric]:
    """Precision, recall, and the confusion matrix with the labels on its rows."""
    cases, classes = predictions.cases(), np.arange(predictions.possible.shape[1])
    members = [np.flatnonzero(labels == j) for j in classes]
    support = np.bincount(labels, sample.weights, len(classes))
    counts = Ends(*(np.array([sample.weights[r] @ case[r] for r in members]) for case in cases))
    low, high = np.stack([sample.take(rows).rate(cases.value[rows]) for rows in members], 1)
    chosen = (np.flatnonzero(column) for column in cases.value.T)
    precisions = [sample.take(r).rate(labels[r, None] == j) for j, r in enumerate(chosen)]

    right = Ends(*(np.diag(count) for count in counts))
    wrong = Ends(*(count.sum(0, where=classes[:, None] != classes) for count in counts))
    with np.errstate(invalid="ignore"):
        recall = Ends(*(count / support for count in right))
        value = right.value / (right.value + wrong.value)
        least, most = right.low / (right.low + wrong.high), right.high / (right.high + wrong.low)
    # Where one extreme predicts the class for no row, every other case is as the other extreme.
    precision = Ends(value, np.fmin(least, most), np.fmax(least, most))
    cells = np.nan_to_num(support[:, None] * low), np.nan_to_num(support[:, None] * high)
    return {
        "precision": Metric.of(_rounded(precision, sample, 1), tuple(np.hstack(precisions))),
        "recall": Metric.of(_rounded(recall, sample, 1), (np.diag(low), np.diag(high))),
        "confusion": Metric.of(_rounded(counts, sample, np.inf), cells),
    }


def _rounded(ends: Ends, sample: Sample, most: float) -> Ends:
    """Whole weights have exact sums, so the ends are then the nearest floats to the true ones."""
    weights = sample.weights
    if weights.sum() < 2**53 and not np.any(weights % 1):
        return ends
    return ends.widened(summing_error(len(weights)), most)
