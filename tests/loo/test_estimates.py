"""Estimates: what is kept of them, and the bounds that are reported with them."""

import numpy as np
import pytest
from reference import ACCURACY, exact_solver, make_case, spread

import jaxmc
from jaxmc.loo import _driver
from jaxmc.loo._ball import guessed_ball
from jaxmc.loo._stages._base import Pass, Stage


def exact_scores(case):
    solve = exact_solver(case)
    return np.stack([case.x[k] @ solve(case.weights * (np.arange(30) != k)) for k in range(30)])


@pytest.fixture
def guess(monkeypatch):
    """Makes the given scores the only estimates, and the first screen the only one."""

    def install(scores):
        class Guess(Stage):
            name, refits, guesses = "newton_screen", False, True

            def applies(self, run):
                return run.options.estimates

            def passes(self, run):
                pending = run.ledger.pending()
                yield Pass(lambda chunk, _: guessed_ball(scores[chunk.scored]), pending, 8, 1)

        refits = [stage for stage in _driver.STAGES if stage.refits]
        monkeypatch.setattr(_driver, "STAGES", (_driver.STAGES[0], Guess(), *refits))

    return install


@pytest.mark.parametrize("noise", [0, 1, 1e6, np.nan])
def test_bounds_hold_whatever_the_estimate(noise, guess):
    case = make_case("max_hinge")
    exact = exact_scores(case)
    guess(exact + noise * np.random.default_rng(0).normal(size=exact.shape))
    loo = jaxmc.leave_one_out(case.problem(), need="estimates")
    assert loo.converged.all()
    assert not loo.refitted.any()
    assert np.all(spread(loo.scores - exact) <= loo.score_error + ACCURACY)
    assert 0 < loo.certified.sum() < 30
    predictions = np.where(case.mask, exact, -np.inf).argmax(1)
    assert np.array_equal(loo.prediction[loo.certified], predictions[loo.certified])
    assert loo.score_error.max() < 100
    if noise == 0:
        assert spread(loo.scores - exact).max() <= 1e-2
