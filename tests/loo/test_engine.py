"""The driver: questions of any kind, the names of stages, and journals."""

import jax
import numpy as np
import pytest
from reference import ACCURACY, exact_solver, make_case, spread

import jaxmc
from jaxmc.loo import Journal, _driver, _refit
from jaxmc.loo._ledger import Ledger
from jaxmc.loo._questions import Questions
from jaxmc.loo._stages._base import Options, Run


@pytest.mark.parametrize("loss", ["max_hinge", "large_margin"])
@pytest.mark.parametrize("screen_only", [True, False])
def test_any_rows_can_be_removed_and_any_scored(loss, screen_only, skip_stages):
    case, rng = make_case(loss), np.random.default_rng(0)
    problem, solve, score_tol = case.problem(), exact_solver(case), np.array(1e-3)
    removed = rng.integers(30, size=(12, 3), dtype=np.int32)
    removed[0] = removed[0, 0]
    scored = np.r_[removed[:6, 1], rng.integers(30, size=6)].astype(np.int32)
    if screen_only:
        skip_stages("refit")
    method, max_steps = _refit.resolve(problem, None, None)
    full = _driver.polish(problem, None, score_tol, None, None)[1]
    options, ledger = (
        Options(method, score_tol, max_steps, True),
        Ledger(problem, scored, score_tol),
    )
    _driver.settle(Run(problem, full, options, Questions(removed, scored), ledger))

    exact = np.stack([solve(case.weights * ~np.isin(np.arange(30), rows)) for rows in removed])
    scores = np.einsum("kd,kdc->kc", case.x[scored], exact)
    distances = np.linalg.norm(exact - solve(case.weights), axis=(1, 2))
    reading, distance, distance_error, _ = ledger.balls(np.arange(12))
    assert np.all(spread(reading.scores - scores) <= reading.score_error + ACCURACY)
    assert np.all(abs(distance - distances) <= distance_error + ACCURACY)
    assert reading.score_error.max() <= (20 if screen_only else score_tol)


@pytest.mark.parametrize(
    ("loss", "screens", "refits"),
    [
        ("max_hinge", {"zero_dual"}, {"pivoting"}),
        ("large_margin", {"zero_dual", "newton_screen"}, {"quasi_newton"}),
    ],
)
def test_the_result_names_each_rows_stage(loss, screens, refits):
    loo = jaxmc.leave_one_out(make_case(loss).problem())
    assert set(loo.stage[~loo.refitted]) == screens
    assert set(loo.stage[loo.refitted]) == refits
    assert np.array_equal(jax.jit(lambda result: result)(loo).stage, loo.stage)


class Notebook(Journal):
    """Keeps all that it is given, and works in two shares."""

    def __init__(self, solution=None, records=()):
        self.solution, self.records, self.new = solution, list(records), []

    def begin(self, solution):
        self.polished = solution
        return solution

    def run(self, work, receive):
        for share in (slice(0, None, 2), slice(1, None, 2)):
            work(share, None, lambda record: (self.new.append(record), receive(record)))


def test_a_journal_resumes_a_run():
    problem, first = make_case("max_hinge").problem(), Notebook()
    whole = jaxmc.leave_one_out(problem, journal=first)
    second = Notebook(first.polished, first.new[:2])
    resumed = jaxmc.leave_one_out(problem, journal=second)
    done = [np.concatenate([r["rows"] for r in part]) for part in (second.records, second.new)]
    assert sorted(np.concatenate(done)) == list(range(30))
    assert np.array_equal(resumed.stage, whole.stage)
    assert np.all(spread(resumed.scores - whole.scores) <= resumed.score_error + whole.score_error)
    with pytest.raises(ValueError, match="another run's"):
        jaxmc.leave_one_out(problem, rows=[0], journal=second)


def test_a_journal_that_skips_rows_is_refused():
    class Idle(Journal):
        def run(self, work, receive):
            work(slice(0, 10), None, receive)

    with pytest.raises(ValueError, match="left 20 rows undone"):
        jaxmc.leave_one_out(make_case("max_hinge").problem(), journal=Idle())
