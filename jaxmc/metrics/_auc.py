"""The area under the ROC curve of each class against the rest, and the mean of those."""

import numpy as np

from jaxmc.metrics._result import Metric
from jaxmc.metrics._sampling import Sample
from jaxmc.metrics._scores import Ends, summing_error


def areas(ranks: Ends, labels: np.ndarray, sample: Sample) -> dict[str, Metric]:
    """From the (n, c) numbers that each class ranks the rows by.

    A class with no row, or with all of them, has NaN and no part in the mean.
    """
    classes, weights = ranks.value.shape[1], sample.weights
    counts = np.bincount(labels, minlength=classes)
    present = np.flatnonzero((counts > 0) & (counts < len(labels)))
    table, all_pulls = np.full((5, classes), np.nan), np.zeros(len(labels))
    for j in present:
        own, (value, low, high) = labels == j, (np.ascontiguousarray(end[:, j]) for end in ranks)
        shares = weights / np.where(own, weights[own].sum(), weights[~own].sum())
        cases = value, np.where(own, low, high), np.where(own, high, low)
        placements = [_placements(case, own, shares) for case in cases]
        table[:3, j] = [_area(placement[own], shares[own]) for placement in placements]
        # These are the terms of DeLong's variance.
        pulls = shares * (placements[0] - table[0, j])
        table[3:, j] = sample.proportion(table[0, j], pulls, shares / 2)
        all_pulls += pulls
    means = np.full(5, np.nan)
    if len(present):
        means[:3] = table[:3, present].mean(1)
        shares = weights / np.bincount(labels, weights)[labels] / len(present)
        means[3:] = sample.proportion(means[0], all_pulls / len(present), shares)
    rounding = summing_error(len(labels) + classes)
    return {
        name: Metric.of(Ends(*rows[:3]).widened(rounding, 1), (rows[3], rows[4]))
        for name, rows in (("auc", means), ("class_auc", table))
    }


def _area(placements: np.ndarray, shares: np.ndarray) -> float:
    return min(float(np.average(placements, weights=shares)), 1)


def _placements(ranks: np.ndarray, own: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """For each row, the share of the other side that it is in the right order with; a tie counts
    half. Only the class's own rows are sorted."""
    members, rest = np.flatnonzero(own), ~own
    members = members[np.argsort(ranks[members])]
    above = np.append(np.cumsum(shares[members][::-1])[::-1], 0)
    placements = np.zeros(len(ranks))
    for side in ("left", "right"):
        places = np.searchsorted(ranks[members], ranks[rest], side)
        below = np.cumsum(np.bincount(places, shares[rest], len(above)))
        placements[rest] += above[places] / (2 * above[0])
        placements[members] += below[:-1] / (2 * below[-1])
    return placements
