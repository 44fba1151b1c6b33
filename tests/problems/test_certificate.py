"""The objectives, the gap and the ball, for any iterate and in both precisions."""

import jax
import numpy as np
import pytest
from reference import ACCURACY, LOSSES, MAIN, cvxpy_dual, exact, make_case

import jaxmc
from jaxmc.features._dense import Dense

each_dtype = pytest.mark.parametrize(
    "dtype", [pytest.param(np.float32, marks=pytest.mark.rounding), np.float64]
)
# The two hinges take the same products, so one of them is compiled with optimisation.
each_loss_and_dtype = pytest.mark.parametrize(
    ("loss", "dtype"),
    [
        *((loss, np.float64) for loss in MAIN),
        ("sum_hinge", np.float32),
        pytest.param("max_hinge", np.float32, marks=pytest.mark.rounding),
        pytest.param("large_margin", np.float32, marks=pytest.mark.rounding),
    ],
)
primal_objective, dual_objective, project_dual, duality_gap = map(
    jax.jit, (jaxmc.primal_objective, jaxmc.dual_objective, jaxmc.project_dual, jaxmc.duality_gap)
)


@jax.jit
def bounded_scores(x, params):
    return Dense.of(x).bounded_scores(params)


def random_pair(case, seed):
    rng = np.random.default_rng(seed)
    dual = project_dual(case.problem(), 0.4 * rng.normal(size=case.one_hot.shape))
    return rng.normal(size=(case.x.shape[1], case.num_classes)), np.asarray(dual)


@pytest.mark.parametrize("loss", LOSSES)
def test_objectives_agree_with_numpy(loss):
    case = make_case(loss, C=0.7)
    problem, (params, dual) = case.problem(), random_pair(case, 0)
    primal, lower = case.primal(params), float(case.extended_dual(dual))
    assert primal_objective(problem, params) == pytest.approx(primal, rel=1e-13)
    assert dual_objective(problem, dual) == pytest.approx(lower, rel=1e-13)
    gap = duality_gap(problem, params, dual)
    assert primal - lower <= gap <= (primal - lower) * (1 + 1e-11)


def test_objectives_need_no_jit():
    case = make_case("sum_hinge")
    problem, (params, dual) = case.problem(), random_pair(case, 0)
    np.testing.assert_array_equal(jaxmc.project_dual(problem, dual), dual)
    assert jaxmc.duality_gap(problem, params, dual) == pytest.approx(case.gap(params, dual))


@pytest.mark.parametrize("loss", MAIN)
@pytest.mark.parametrize("fault", ["negative", "too large", "at the label", "masked"])
def test_an_infeasible_dual_proves_nothing(loss, fault):
    case = make_case(loss)
    places = {"at the label": case.one_hot > 0, "masked": ~case.mask}.get(fault, case.rivals)
    dual = np.zeros(places.shape)
    dual[tuple(np.argwhere(places)[0])] = {"negative": -1e-6, "too large": 1.001}.get(fault, 0.1)
    problem = case.problem()
    assert dual_objective(problem, dual) == -np.inf
    assert duality_gap(problem, np.zeros((4, 4)), dual) == np.inf
    repaired = project_dual(problem, dual)
    assert np.isfinite(dual_objective(problem, repaired))
    np.testing.assert_array_equal(project_dual(problem, repaired), repaired)


@pytest.mark.parametrize("loss", MAIN)
def test_the_gradient_at_zero_is_finite(loss):
    differentiate = jax.jit(jax.grad(jaxmc.primal_objective, 1))
    gradient = np.asarray(differentiate(make_case(loss).problem(), np.zeros((4, 4))))
    assert np.isfinite(gradient).all()
    assert np.abs(gradient).max() > 0


@pytest.mark.parametrize("loss", MAIN)
@each_dtype
def test_the_ball_holds_the_solution(loss, dtype):
    rng = np.random.default_rng(0)
    for C in (0.01, 1.0, 1000.0):
        case = make_case(loss, C)
        problem, optimum = case.problem(dtype), exact(case)
        if dtype == np.float32:  # The reference is exact enough, and needs no compilation.
            pair = optimum, cvxpy_dual(case)
        else:
            solution = jaxmc.solve(case.problem(), tol=0.0)
            pair = jax.device_get((solution.params, solution.dual))
        for size in (1, 1e-2, 1e-4, 1e-6, 0):
            params, dual = ((a + size * rng.normal(size=a.shape)).astype(dtype) for a in pair)
            found = jax.jit(jaxmc.Problem.certify)(problem, params, dual)
            assert np.linalg.norm(found.center - optimum) <= found.radius() + ACCURACY
            assert case.primal(params) - case.primal(optimum) <= found.gap(problem)


@each_loss_and_dtype
@pytest.mark.parametrize("shift", [0, 30])
def test_the_allowance_covers_rounding(loss, dtype, shift):
    """At the rounding floor, with many equal rows, whose errors do not average out."""
    case = make_case(loss, C=2.0, shape=(512, 5, 3), plain=True)
    case = case.but(x=np.tile(case.x[:8] + shift, (64, 1)).astype(np.float32).astype(float))
    case = case.but(y=np.tile(case.y[:8], 64))
    solution = jaxmc.solve(case.problem(dtype), tol=0.0)
    params, dual = (np.asarray(a, np.longdouble) for a in (solution.params, solution.dual))
    if loss != "sum_hinge":
        dual /= np.maximum(dual.sum(1, keepdims=True), 1)
    assert case.gap(params, dual) <= solution.gap

    found = jax.jit(jaxmc.Problem.certify)(case.problem(dtype), solution.params, solution.dual)
    if case.loss.smooth:
        scores = case.x @ params
        dual = np.exp(case.loss.scale * (case.violations(scores) - case.losses(scores)[:, None]))
    error = params - case.dual_params(dual) - np.asarray(found.residual)
    assert float(np.linalg.norm(error)) <= found.residual_error


@each_dtype
@pytest.mark.parametrize("terms", [1, 256, 257, 3000])
@pytest.mark.parametrize("kind", ["normal", "constant", "cancelling", "wide", "zero"])
def test_bounded_products(dtype, terms, kind):
    rng = np.random.default_rng(terms)
    a, b = rng.normal(size=(20, terms)), rng.normal(size=(terms, 5))
    if kind == "constant":
        a, b = 0 * a + a[:, :1], 0 * b + b[:1]
    elif kind == "cancelling":
        a, b = a + 1e4, b - b.mean(0)
    elif kind == "wide":
        a, b = a * np.exp(4 * rng.normal(size=a.shape)), b * 1e-6
    elif kind == "zero":
        a[3], b[:, 1] = 0, 0
    a, b = a.astype(dtype), b.astype(dtype)
    product = jax.device_get(bounded_scores(a, b))
    true = a.astype(np.longdouble) @ b.astype(np.longdouble)
    assert np.all(np.abs(product.value - true).max(1) <= product.error)
    assert np.all(np.abs(product.value).max(1) <= product.size * (1 + terms * 1e-15))
    if dtype == np.float32 and kind == "normal":
        assert np.all(product.error <= 100 * np.finfo(dtype).eps * np.abs(true).max())
