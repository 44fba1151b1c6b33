"""With x64 on, float32 data certifies as float64 does, and gets float32 results."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.sparse
from reference import RBF, assert_true, brute_force, exact, make_case, make_sparse_case, spread

import jaxmc
from jaxmc.problems._promotion import promoted
from jaxmc.selection import select


def lists(x):
    return jaxmc.Candidates(x, np.ones((10, 3), bool)), np.zeros(10, int)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", ["rows", "kernel", "lists", "chain"])
def test_promotion_gives_the_problem_of_the_same_numbers(kind, sparse):
    case = make_sparse_case("max_ent")

    def problem(dtype):
        x, y = case.x.astype(np.float32).astype(dtype), case.y
        x = scipy.sparse.csr_array(x) if sparse else x
        if kind == "lists":
            x, y = lists(x)
        if kind == "chain":
            x, y = jaxmc.Chain(x, np.full(10, 3)), y.reshape(10, 3)
        kernel = {"kernel": RBF} if kind == "kernel" else {}
        return jaxmc.make_problem(x, y, loss=case.loss, lam=0.25, **kernel)

    wide, double = promoted(problem(np.float32)), problem(np.float64)
    assert jax.tree.structure(wide) == jax.tree.structure(double)
    for leaf, expected in zip(jax.tree.leaves(wide), jax.tree.leaves(double), strict=True):
        np.testing.assert_array_equal(leaf, expected, strict=True)


@dataclasses.dataclass(frozen=True)
class RoughHinge(jaxmc.SumHinge):
    """Its value is off by less than float32 can tell."""

    def value(self, violations):
        return (1 + 1e-8) * super().value(violations)


def test_a_loss_that_is_good_only_to_float32_stays_there():
    problem = make_case(RoughHinge()).problem(np.float32)
    assert promoted(problem) is problem


@pytest.mark.parametrize("score_tol", [None, 1e-9])
def test_float32_results_have_true_bounds_as_narrow_as_float64s(score_tol):
    case = make_case("max_hinge", 30.0)
    problem = case.problem(np.float32)
    case = case.but(C=1 / (30 * float(problem.lam)))
    loo = jaxmc.leave_one_out(problem, score_tol=score_tol)
    assert_true(case, loo, brute_force(case))
    assert np.array_equal(loo.certified, jaxmc.leave_one_out(case.problem()).certified)
    assert np.array_equal(loo.converged, loo.certified & (loo.score_error <= (score_tol or 1e-2)))
    assert loo.score_error.max() <= 1e-2
    arrays = jax.tree.leaves(dataclasses.replace(loo, stage_seconds=None))
    assert not any(getattr(array, "dtype", None) == np.float64 for array in arrays)
    solution = loo.solution
    assert (
        case.primal(np.asarray(solution.params, float)) - case.primal(exact(case)) <= solution.gap
    )
    assert solution.gap <= 1e-4 * solution.primal_value


@pytest.mark.parametrize("folds", [None, 3])
def test_selection_decides_as_in_float64(folds):
    case = make_case("max_hinge")
    options = {name: getattr(case, name) for name in ("loss", "weights", "mask", "cost")}
    single, double = (
        select(case.x.astype(dtype), case.y, C=[30.0], folds=folds, **options)
        for dtype in (np.float32, np.float64)
    )
    for name in ("error_low", "error_high"):
        assert single.table[name] == double.table[name]
    assert single.model.params.dtype == single.problem.dtype == np.float32
    assert folds or single.loo.scores.dtype == np.float32


def test_with_x64_off_one_warning_names_it(x64_off):
    problem = make_case("sum_hinge", 1000.0).problem(np.float32)
    for function in (jaxmc.leave_one_out, jaxmc.selection.audit):
        with pytest.warns(UserWarning, match="jax_enable_x64") as caught:
            function(problem)
        assert len(caught) == 1


class Diary(jaxmc.loo.Journal):
    def __init__(self):
        self.records = []

    def begin(self, solution):
        self.solution = jax.device_get(solution)
        return solution

    def run(self, work, receive):
        work(slice(None), None, lambda record: (self.records.append(record), receive(record)))


def test_a_run_begun_in_float32_resumes_in_float64_but_not_the_reverse():
    case, diary = make_case("max_ent"), Diary()
    problem = case.problem(np.float32)
    options = {"score_tol": 1e-9, "journal": diary}
    with jax.enable_x64(False):
        jaxmc.leave_one_out(problem, max_seconds=0, **options)
    loo = jaxmc.leave_one_out(problem, **options)
    exact = brute_force(case.but(C=1 / (30 * float(problem.lam))))[2]
    assert np.median(loo.score_error) < 1e-6
    assert np.all(spread(loo.scores - exact) <= loo.score_error + 1e-12)
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        jaxmc.leave_one_out(problem, **options)
