"""Each fast path on its own. The generic refit would hide their failures, but not their cost."""

import jax
import numpy as np
import pytest
from reference import assert_true, brute_force, make_case, spread

import jaxmc
from jaxmc.loo import _lanes
from jaxmc.loo._stages.hinge import _pivoting
from jaxmc.loo._stages.max_ent import _quasi_newton

each_hinge = pytest.mark.parametrize("loss", ["sum_hinge", "max_hinge"])


@pytest.fixture(autouse=True)
def no_generic_refit(skip_stages):
    skip_stages("refit")


def assert_true_of(case, loo, rows):
    """Brute force for some rows only."""
    part = jax.tree.map(lambda a: a[rows] if np.shape(a)[:1] == loo.rows.shape else a, loo)
    object.__setattr__(part, "error_interval", (0, 1))
    assert_true(case, part, brute_force(case, rows))


@each_hinge
@pytest.mark.parametrize("C", [0.01, 1.0, 100.0])
def test_pivoting_is_exact(loss, C):
    case = make_case(loss, C, shape=(70, 6, 5))
    case = case.but(
        x=case.x[np.r_[:60, :10]], y=case.y[np.r_[:60, :10]], mask=case.mask[np.r_[:60, :10]]
    )
    loo = jaxmc.leave_one_out(case.problem())
    assert loo.score_error[loo.refitted].max() < 1e-3
    assert_true(case, loo, brute_force(case))


def test_pivoting_regrows_its_working_set(monkeypatch):
    problem = make_case("max_hinge", 10.0, shape=(300, 12, 10), spread=0.8).problem()
    monkeypatch.setattr(_pivoting, "_SIZE_PER_FREE_PAIR", 0)
    monkeypatch.setattr(_pivoting, "_GROUP", 4)
    assert jaxmc.leave_one_out(problem).score_error.max() < 1e-2
    monkeypatch.setattr(_pivoting, "_RETRIES", 0)
    assert jaxmc.leave_one_out(problem).score_error.max() > 1e-2


def test_refinement_repairs_rounding(monkeypatch):
    problem = make_case("max_hinge", 1e4, shape=(70, 6, 5), spread=2.0).problem()
    refined = jaxmc.leave_one_out(problem).score_error
    monkeypatch.setattr(_pivoting, "_RETRIES", 1)
    assert refined.max() <= 1e-2 < jaxmc.leave_one_out(problem).score_error.max()


def test_pivoting_in_many_lanes(monkeypatch):
    """As on an accelerator."""
    monkeypatch.setattr(_lanes, "on_cpu", lambda problem: False)
    case = make_case("max_hinge", shape=(70, 6, 5))
    loo = jaxmc.leave_one_out(case.problem())
    assert loo.score_error[loo.refitted].max() < 1e-3
    assert_true(case, loo, brute_force(case))


@pytest.mark.parametrize(
    ("loss", "dtype", "tol"),
    [
        ("max_hinge", np.float64, 1e-10),
        ("max_hinge", np.float64, 1e-5),
        ("sum_hinge", np.float32, 1e-5),
    ],
)
@pytest.mark.filterwarnings("ignore:.*jax_enable_x64")
def test_dual_screening(loss, dtype, tol, skip_stages, request):
    if dtype == np.float32:
        request.getfixturevalue("x64_off")
    skip_stages("pivoting")
    case = make_case(loss, 0.5, shape=(1100, 4, 4))
    problem = case.problem(dtype)
    options = {"solution": jaxmc.solve(problem, tol=tol), "need": "predictions", "max_steps": 0}
    first = jaxmc.leave_one_out(problem, solver=jaxmc.solvers.Newton(), **options)
    loo = jaxmc.leave_one_out(problem, **options)
    gained = np.flatnonzero(loo.certified & ~first.certified)
    assert set(loo.stage[gained]) == {"dual_screen"}
    assert len(gained) > 0.3 * np.sum(~first.certified)
    assert_true_of(case, loo, gained[np.argsort(loo.score_error[gained])[:8]])


@pytest.mark.parametrize("loss", ["max_ent", "large_margin"])
@pytest.mark.parametrize("seed", range(4))
def test_second_order_screening(loss, seed, skip_stages):
    skip_stages("quasi_newton")
    case = make_case(loss, [0.03, 1.0, 10.0, 1000.0][seed], seed, shape=(200, 3, 3), spread=1.5)
    truth = brute_force(case)
    for tol in (0.0, 1e-4):
        solution = jaxmc.solve(case.problem(), tol=tol)
        loo = jaxmc.leave_one_out(case.problem(), solution, score_tol=1e-12, max_steps=0)
        assert_true(case, loo, truth)
        assert tol or np.median(loo.score_error) < 1e-2


def test_second_order_screening_is_nearly_tight(skip_stages):
    """With one feature and two classes there is little slack, so a wrong constant would show."""
    skip_stages("quasi_newton")
    case = make_case(jaxmc.MaxEnt(2.0), 100.0, shape=(400, 1, 2), plain=True)
    case = case.but(x=np.ones((400, 1)), y=1 * (np.arange(400) < 20))
    rows = np.array([0, 399])
    loo = jaxmc.leave_one_out(case.problem(), rows=rows, score_tol=1e-9)
    error = np.ptp(loo.scores - brute_force(case, rows)[2], axis=1)
    assert np.all((error <= loo.score_error) & (loo.score_error < 1.4 * error))


@pytest.mark.parametrize("shape", [(200, 3, 3), (25, 130, 3)])
def test_quasi_newton_converges(shape):
    for C in (1.0, 100.0):
        case = make_case("max_ent", C, shape=shape)
        loo = jaxmc.leave_one_out(case.problem(), score_tol=1e-5)
        assert loo.converged.all()
        assert_true_of(case, loo, np.argsort(loo.distance)[-8:])


def test_chunks_keep_their_order_and_the_callers_precision():
    def kernel(rows, count):
        return jax.numpy.asarray(rows * 1.0)

    with jax.enable_x64(False):
        chunks = list(_lanes.in_chunks(kernel, np.arange(23), 2, threads=3))
    assert np.array_equal(np.concatenate([values for _, values in chunks]), np.arange(23))
    assert {values.dtype for _, values in chunks} == {np.dtype(np.float32)}


def duplicated(C):
    case = make_case("large_margin", C)
    rows = np.r_[:27, 5:8]
    return case.but(x=case.x[rows], y=case.y[rows], mask=case.mask[rows])


@pytest.mark.parametrize("C", [0.3, 1000.0])
def test_chord_steps_alone_give_true_balls(C, monkeypatch, skip_stages):
    monkeypatch.setattr(_quasi_newton, "_CHORD_SCORES", range(2**16))
    passes = _quasi_newton.QuasiNewton.passes
    monkeypatch.setattr(_quasi_newton.QuasiNewton, "passes", lambda *given: [next(passes(*given))])
    skip_stages("newton_screen")
    case = duplicated(C)
    loo = jaxmc.leave_one_out(case.problem())
    assert_true(case, loo, brute_force(case))
    assert loo.refitted.sum() > 10
    assert C > 1 or loo.converged.all()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("C", "share"), [(1.0, 0.2), (100.0, 0.6)])
def test_the_newton_screen_estimates_where_it_proves_nothing(C, share, dtype):
    case = duplicated(C)
    truth = brute_force(case)
    loo = jaxmc.leave_one_out(case.problem(dtype), need="estimates")
    assert_true(case, loo, truth)
    assert not loo.refitted.any()
    missed, changed = (spread(scores - truth[2]) for scores in (loo.scores, case.x @ truth[0]))
    assert missed.sum() < share * changed.sum()
