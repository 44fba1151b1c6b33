"""Sampling intervals against SciPy, and their coverage in simulations."""

import dataclasses

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from jaxmc.metrics import evaluate


def subjects(rng, count, size, classes=3):
    """Rows of a subject share most of their noise."""
    groups = np.repeat(np.arange(count), size)
    y = rng.integers(classes, size=count)[groups]
    noise = rng.normal(size=(count, classes))[groups] + rng.normal(0, 0.4, (len(y), classes))
    return noise + np.eye(classes)[y], y, groups


def test_rates_of_independent_rows_have_clopper_and_pearsons_interval(held_out):
    scores, y, _ = subjects(np.random.default_rng(0), 200, 1)
    evaluation, predicted = evaluate(*held_out(scores, y), confidence=0.9), scores.argmax(1)

    def exact(events):
        return tuple(stats.binomtest(events.sum(), len(events)).proportion_ci(0.9))

    assert evaluation.error.sampling_interval == pytest.approx(exact(predicted != y))
    precision, recall, cells = (
        np.array(evaluation[name].sampling_interval)
        for name in ("precision", "recall", "confusion")
    )
    assert precision[:, 1] == pytest.approx(exact(y[predicted == 1] == 1))
    assert recall[:, 2] == pytest.approx(exact(predicted[y == 2] == 2))
    assert cells[:, 2, 0] / np.sum(y == 2) == pytest.approx(exact(predicted[y == 2] == 0))


def test_without_errors_the_units_alone_count(held_out):
    y = np.arange(200) % 2
    perfect = held_out(9.0 * np.eye(2)[y], y)
    for groups, units in ((None, 200), (np.arange(200) // 20, 10)):
        evaluation, least = evaluate(*perfect, groups=groups), 0.025 ** (1 / units)
        assert evaluation.error.sampling_interval == pytest.approx((0, 1 - least))
        assert evaluation.auc.sampling_interval == pytest.approx((least, 1))


def test_copies_of_rows_in_groups_add_nothing(held_out):
    scores, y, groups = subjects(np.random.default_rng(1), 200, 1)
    once = evaluate(*held_out(scores, y))
    copies = held_out(np.repeat(scores, 5, 0), np.repeat(y, 5))
    names = np.char.mod("s%03d", np.repeat(groups, 5))
    grouped, plain = evaluate(*copies, groups=names), evaluate(*copies)
    assert (grouped.num_groups, plain.num_groups) == (200, None)
    for name in ("error", "log_loss", "brier"):
        interval = once[name].sampling_interval
        assert grouped[name].sampling_interval == pytest.approx(interval, rel=0.01)
        assert np.ptp(plain[name].sampling_interval) < 0.5 * np.ptp(interval)
    recorded = dataclasses.replace(copies[1], groups=np.repeat(groups, 5))
    assert evaluate(copies[0], recorded).to_dict() == grouped.to_dict()
    reseeded = evaluate(*copies, groups=names, seed=1)
    assert reseeded.log_loss.sampling_interval != grouped.log_loss.sampling_interval


def test_coverage_with_subjects(held_out):
    rng = np.random.default_rng(2)
    scores, y, _ = subjects(rng, 100_000, 1)
    probabilities = softmax(scores, 1)
    truth = {
        "error": np.mean(scores.argmax(1) != y),
        "log_loss": -np.log(probabilities[np.arange(len(y)), y]).mean(),
        "brier": np.sum((probabilities - np.eye(3)[y]) ** 2, 1).mean(),
        "auc": roc_auc_score(y, probabilities, multi_class="ovr"),
    }
    covered = []
    for _ in range(150):
        scores, y, groups = subjects(rng, 40, 5)
        evaluation = evaluate(*held_out(scores, y), groups=groups, confidence=0.8)
        intervals = np.array([evaluation[name].sampling_interval for name in truth])
        covered.append(np.prod(intervals.T - list(truth.values()), 0) < 0)
    # Three standard errors are 0.1.
    np.testing.assert_allclose(np.mean(covered, 0), 0.8, atol=0.1)
