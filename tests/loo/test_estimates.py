"""Estimates: what is kept of them, and the bounds that are reported with them."""

import types

import jax
import numpy as np
import pytest
from reference import ACCURACY, assert_true, brute_force, exact_solver, make_case, spread

import jaxmc
from jaxmc.loo import Journal, _driver, _lanes, _settling
from jaxmc.loo._ball import guessed_ball
from jaxmc.loo._ledger import Ledger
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

        refits = [stage for stage in _settling.STAGES if stage.refits]
        monkeypatch.setattr(_settling, "STAGES", (_settling.STAGES[0], Guess(), *refits))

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


class Diary(Journal):
    def __init__(self, earlier=None):
        self.solution = earlier and earlier.polished
        self.records, self.new = earlier.records + earlier.new if earlier else [], []

    def begin(self, solution):
        self.polished = solution
        return solution

    def run(self, work, receive):
        self.polished = self.solution or self.polished
        work(slice(None), None, lambda record: (self.new.append(record), receive(record)))


@pytest.fixture
def one_second_a_refit(monkeypatch):
    """A clock that only refits move."""
    now, improve = [0], Ledger.improve

    def timed(self, index, balls, stage, refits, guesses):
        now[0] += refits * len(index)
        return improve(self, index, balls, stage, refits, guesses)

    monkeypatch.setattr(Ledger, "improve", timed)
    monkeypatch.setattr(_lanes, "on_threads", lambda function, items, _: map(function, items))
    monkeypatch.setattr(_lanes._Pace, "_last", property(lambda _: (1, 1), lambda *_: None), False)
    for module in (_driver, _lanes, _settling):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: now[0]))


def test_a_time_limit_serves_predictions_first_and_resumes(guess, one_second_a_refit):
    case = make_case("max_hinge")
    problem, exact = case.problem(), exact_scores(case)
    guess(exact)
    runs, journal = [], None
    while not runs or runs[-1].timed_out:
        journal = Diary(journal)
        runs.append(jaxmc.leave_one_out(problem, max_seconds=5 if runs else 0, journal=journal))
        assert np.all(spread(runs[-1].scores - exact) <= runs[-1].score_error + ACCURACY)
        assert len(runs) < 20
    screened, second, last = runs[0], runs[1], runs[-1]
    assert not screened.refitted.any()
    assert spread(screened.scores - exact).max() <= 1e-2
    assert second.refitted.sum() == 5
    assert not screened.certified[second.refitted].any()
    assert second.certified[second.refitted].all()
    assert last.converged.all()
    assert sum(work.rows for work in last.stage_summary.values()) == 30
    assert last.stage_summary["pivoting"].seconds >= last.refitted.sum()


def test_in_a_hurry_heavy_rows_and_clear_leads_come_first():
    problem = jaxmc.make_problem(
        np.eye(3), [0, 1, 1], C=1.0, weights=[1, 1, 9], loss=jaxmc.MaxEnt()
    )
    ledger, index = Ledger(problem, np.arange(3), np.inf), np.arange(3)
    ball = jax.device_get(guessed_ball(np.array([[0, 0.01], [0, 1], [0, 0.01]])))
    ball = ball._replace(reading=ball.reading._replace(score_error=np.full(3, 2.0)))
    ledger.improve(index, ball, "zero_dual", False)
    ledger.hurried = True
    assert ledger.pending().tolist() == [2, 1, 0]


@pytest.mark.parametrize("seconds", [-1, np.nan, [1, 2], "soon"])
def test_a_bad_time_limit_is_refused(seconds):
    with pytest.raises((ValueError, TypeError), match="max_seconds"):
        jaxmc.leave_one_out(make_case("max_hinge").problem(), max_seconds=seconds)


@pytest.mark.filterwarnings("ignore:the best .* edge", "error:.*converge")
def test_select_and_audit_take_estimates():
    case = make_case("max_hinge")
    options = {name: getattr(case, name) for name in ("loss", "weights", "mask", "cost")}
    rough, exact = (
        jaxmc.selection.select(case.x, case.y, C=[0.03, 1.0], need=need, **options)
        for need in ("estimates", "predictions")
    )
    assert rough.converged
    assert not rough.loo.refitted.any()
    assert np.all(rough.table["error_low"] <= exact.table["error"])
    assert np.all(exact.table["error"] <= rough.table["error_high"])
    held = case.x, case.y
    with pytest.raises(ValueError, match="need is for leave-one-out"):
        jaxmc.selection.select(case.x, case.y, need="estimates", validation=held, **options)

    report = jaxmc.selection.audit(case.problem(), need="estimates")
    wrong = case.predictions(exact_scores(case)) != case.y
    assert report.disputed.any()
    assert wrong[report.rows[report.disputed]].all()


@pytest.mark.parametrize("steps", [1, 2, None])
def test_the_newton_screen_holds_after_a_solver_that_keeps_its_own_dual(steps):
    """That dual is not the loss's derivative, and far from it after a few steps."""
    case, solver = make_case("max_ent", 0.1), jaxmc.solvers.CoordinateAscent()
    loo = jaxmc.leave_one_out(case.problem(), need="estimates", solver=solver, max_steps=steps)
    assert_true(case, loo, brute_force(case))
    assert np.sum(loo.stage == "newton_screen") > 20


def test_saved_rows_that_may_rest_on_that_dual_are_computed_again():
    case, solver = make_case("max_ent", 0.1), jaxmc.solvers.CoordinateAscent()
    saved = []

    class Keeping(Journal):
        def run(self, work, receive):
            work(slice(None), None, lambda record: saved.append(record) or receive(record))

    def resume(records, **options):
        journal = Keeping()
        journal.records = list(records)
        return jaxmc.leave_one_out(case.problem(), need="estimates", journal=journal, **options)

    def spoiled(*lacking):
        kept = ({name: r[name] for name in r if name not in lacking} for r in first)
        return [record | {"score_error": 0 * record["score_error"]} for record in kept]

    resume([], solver=solver)
    first = list(saved)
    with pytest.warns(UserWarning, match="earlier jaxmc"):
        assert_true(case, resume(spoiled("revision"), solver=solver), brute_force(case))
    saved.clear()
    # This release's, the first release's, and those of a solver without the fault.
    resume(spoiled(), solver=solver)
    resume(spoiled("revision", "stage"), solver=solver)
    resume(spoiled("revision"))
    assert not saved
