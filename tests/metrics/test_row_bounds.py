"""Each row's probabilities and losses, against exact arithmetic on scores within the bounds."""

import itertools
from decimal import Decimal, localcontext

import numpy as np
import pytest

import jaxmc
from jaxmc.metrics._scores import Scores, brier_scores, row_log_loss, weighted_mean
from jaxmc.models import Model

LOSSES = [jaxmc.MaxEnt(), jaxmc.MaxEnt(2.0, 1.0), jaxmc.MaxEnt(30.0, 2.0), jaxmc.MaxEnt(0.5, -6.0)]


def random_rows(seed, spread, dtype=float):
    rng = np.random.default_rng(seed)
    scores, labels = (spread * rng.normal(size=(12, 4))).astype(dtype), rng.integers(4, size=12)
    mask = rng.random(scores.shape) < 0.8
    mask[0], mask[1], scores[1] = False, True, 1
    mask[np.arange(12), labels] = True
    return scores, rng.choice([0, 1e-9, 0.1, 3], 12).astype(dtype), labels, mask


def exact_losses(loss, scores, label):
    """The log loss and the Brier score of Decimal scores by class."""
    scale, margin = Decimal(loss.scale), Decimal(loss.margin)
    terms = {j: (scale * score).exp() for j, score in scores.items()}
    others = {j: sum(terms[k] for k in terms if k != j) for j in terms}
    shares = {j: t * (others[j] + t * (-scale * margin).exp()) for j, t in terms.items()}
    own, total = shares[label], sum(shares.values())
    rivals = [share for j, share in shares.items() if j != label]
    odds = sum(rivals) / own
    log_loss = odds - odds**2 / 2 if odds < 1e-20 else (1 + odds).ln()
    brier = (sum(rivals) ** 2 + sum(share**2 for share in rivals)) / total**2
    return log_loss, min(brier, 2)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("spread", "dtype"), [(1, float), (1, np.float32), (400, float)])
def test_the_ends_hold_at_every_corner(loss, spread, dtype):
    scores, error, labels, mask = random_rows(spread, spread, dtype)
    log_loss = row_log_loss(loss, scores, error, labels, mask)
    brier = brier_scores(Scores.of(scores, error, mask).log_odds(loss), labels)
    for row, label in enumerate(labels):
        classes = np.flatnonzero(mask[row])
        with localcontext(prec=80):
            centre = np.array([Decimal(float(score)) for score in scores[row, classes]])
            moves = itertools.product([0, Decimal(float(error[row]))], repeat=len(classes))
            corners = (dict(zip(classes, centre + move, strict=True)) for move in moves)
            exact = np.array([exact_losses(loss, corner, label) for corner in corners])
        for ends, values in zip((log_loss, brier), exact.T, strict=True):
            assert ends.low[row] <= min(values) <= max(values) <= ends.high[row]
            assert ends.value[row] == pytest.approx(float(values[0]), rel=1e-9, abs=1e-300)
        if loss.margin == 0:
            tightest = float(min(exact[:, 0])), float(max(exact[:, 0]))
            assert (log_loss.low[row], log_loss.high[row]) == pytest.approx(tightest, rel=1e-8)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_probabilities_are_those_of_a_model(loss):
    scores, error, labels, mask = random_rows(0, 0.3)
    probabilities = np.asarray(jaxmc.probabilities(Model(np.eye(4), loss), scores, mask))
    expected = -np.log(probabilities[np.arange(12), labels])
    value = row_log_loss(loss, scores, error, labels, mask).value
    np.testing.assert_allclose(value, expected, atol=1e-12)


@pytest.mark.parametrize("loss", LOSSES)
def test_rows_of_which_nothing_is_known(loss):
    scores = [[1, 2, 3], [np.nan, 0, 0], [1, 2, 3], [1, 2, 3], [1, 2, np.nan]]
    mask = [[1, 1, 1], [1, 1, 1], [1, 1, 1], [1, 0, 0], [1, 1, 0]]
    rows = row_log_loss(loss, scores, [np.inf, 0, np.nan, np.inf, 0], np.zeros(5, int), mask)
    assert np.isfinite(rows.value).all()
    assert rows.low[:4].tolist() == [0, 0, 0, 0]
    assert rows.high[:4].tolist() == [np.inf, np.inf, np.inf, 0]
    assert weighted_mean(rows, np.ones(5)).high == np.inf
    assert weighted_mean(rows, np.array([0, 0, 0, 1, 3.0])) == pytest.approx(
        3 * [0.75 * rows.value[4]]
    )
    assert np.isnan(weighted_mean(rows, np.zeros(5))).all()
