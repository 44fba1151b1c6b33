"""The driver: questions of any kind, the names of stages, and journals."""

import jax
import numpy as np
import pytest
from reference import ACCURACY, exact_solver, make_case, spread

import jaxmc
from jaxmc.loo import Journal, _driver, _settling
from jaxmc.loo._removals import Reader, Removals


class Keeper(Reader):
    """Keeps every ball, and wants a radius for each removal."""

    def __init__(self, radii):
        self.radii, self.least, self.seen = radii, np.full(len(radii), np.inf), []

    def read(self, index, balls):
        self.least[index] = np.minimum(self.least[index], balls.radii)
        self.seen += zip(index, balls.centers, balls.radii, strict=True)

    def wanted(self, index):
        return np.where(self.least[index] <= self.radii[index], np.inf, self.radii[index])


@pytest.mark.parametrize("loss", ["max_hinge", "large_margin"])
@pytest.mark.parametrize("screens", [True, False])
def test_a_reader_gets_true_balls_until_it_has_enough(loss, screens):
    case, rng, ended = make_case(loss), np.random.default_rng(0), []
    problem, solve = case.problem(), exact_solver(case)
    sets = [rng.integers(30, size=size) for size in (3, 1, 1, 2, 9, 25)]
    reader = Keeper(np.array([np.inf, 1e-4, 0.1, 1e-3, 1e-3, 1e-2]))
    reader.screens = screens
    full = _driver.polish(problem, None, None, None, None)[1]
    _settling.solve_removals(problem, full, Removals.of(sets), reader, closed=ended.extend)

    exact = [solve(case.weights * ~np.isin(np.arange(30), rows)) for rows in sets]
    assert all(np.linalg.norm(c - exact[k]) <= radius + ACCURACY for k, c, radius in reader.seen)
    assert np.all(reader.least <= reader.radii)
    assert sorted(ended) == list(range(6))
    assert [k for k, *_ in reader.seen].count(0) == screens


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
