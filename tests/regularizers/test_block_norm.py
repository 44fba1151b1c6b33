"""The ℓp-norm SVM: its duals as pure functions, its solvers, and the traps near norm_order 1."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import ADAM, LBFGS, exact, make_case, mixed_norm

import jaxmc
from jaxmc.solvers import Alternating, DualAscent

ORDERS = (1.0, 1.01, 1.25, 1.5)
primal, dual, gap = map(jax.jit, (jaxmc.primal_objective, jaxmc.dual_objective, jaxmc.duality_gap))
representer, partial_dual, optimal_beta = map(
    jax.jit, (jaxmc.representer, jaxmc.partial_dual_objective, jaxmc.optimal_beta)
)


def block_case(order, C=1.0, seed=0, loss="max_hinge"):
    return make_case(loss, C, seed, norm_order=order)


def random_pair(case):
    rng = np.random.default_rng(0)
    return rng.normal(size=(4, 4)), case.rivals * rng.random((30, 4)) / 4


def with_an_idle_class(case):
    """Class 3 is nobody's label or candidate, so its block is zero."""
    y = case.y % 3
    mask = (case.mask | np.eye(4, dtype=bool)[y]) & (np.arange(4) < 3)
    return case.but(y=y, mask=mask)


@pytest.mark.parametrize("order", ORDERS)
def test_objectives_agree_with_numpy(order):
    case = block_case(order)
    problem, (params, a) = case.problem(), random_pair(case)
    assert primal(problem, params) == pytest.approx(case.primal(params), rel=1e-13)
    assert dual(problem, a) == pytest.approx(float(case.extended_dual(a)), rel=1e-13)
    assert case.gap(params, a) <= gap(problem, params, a) <= case.gap(params, a) * (1 + 1e-11)


@pytest.mark.parametrize("order", ORDERS[1:])
def test_the_representer_attains_the_conjugate(order):
    case = block_case(order)
    problem, a = case.problem(), random_pair(case)[1]
    params, vector = np.asarray(representer(problem, a)), case.dual_params(a)
    size = mixed_norm(vector, order / (order - 1))
    assert mixed_norm(params, order) == pytest.approx(size, rel=1e-12)
    assert np.sum(params * vector) == pytest.approx(size**2, rel=1e-12)
    assert not np.any(representer(problem, 0 * a))

    solution = jaxmc.solve(problem, tol=1e-13)
    np.testing.assert_allclose(representer(problem, solution.dual), exact(case), atol=1e-3)


@pytest.mark.parametrize("order", ORDERS)
def test_the_beta_update_attains_the_norm(order):
    case = block_case(order)
    params = random_pair(case)[0]
    beta = np.asarray(optimal_beta(case.problem(), params))
    assert np.linalg.norm(beta, order / (2 - order)) == pytest.approx(1)
    assert np.sum(params**2 / beta) == pytest.approx(mixed_norm(params, order) ** 2)
    np.testing.assert_allclose(optimal_beta(case.problem(), 0 * params), 4 ** (1 - 2 / order))
    assert np.all(optimal_beta(case.problem(), params * [1, 1, 1, 0]) > 0)


@pytest.mark.parametrize("order", [1.0, 1.5])
def test_the_partial_dual_is_no_lower_bound(order):
    case = block_case(order)
    problem = case.problem()
    solution = jaxmc.solve(problem, tol=1e-12)
    a, best = np.asarray(solution.dual), case.primal(exact(case))
    beta = optimal_beta(problem, solution.params)
    assert partial_dual(problem, a, beta) == pytest.approx(best, rel=1e-8)
    np.testing.assert_allclose(representer(problem, a, beta), solution.params, atol=1e-5)

    lopsided = np.eye(4)[np.argmin(beta)]
    squares = (case.dual_params(a) ** 2).sum(0)
    expected = np.mean(case.weights * (a * case.margins).sum(1)) - case.lam / 2 * lopsided @ squares
    assert partial_dual(problem, a, lopsided) == pytest.approx(expected, rel=1e-13)
    assert order == 1 or expected > 1.01 * best


@pytest.mark.parametrize(
    ("solver", "loss", "orders"),
    [
        (DualAscent(), "max_hinge", ORDERS[1:]),
        (Alternating(), "max_hinge", ORDERS),
        (LBFGS, "large_margin", ORDERS[1:]),
    ],
    ids=["dual_ascent", "alternating", "lbfgs"],
)
def test_solvers_agree_with_cvxpy(solver, loss, orders):
    for seed, order in enumerate(orders):
        case = block_case(order, [1.0, 10.0][seed % 2], seed, loss)
        solution, best = jaxmc.solve(case.problem(), solver), case.primal(exact(case))
        assert solution.converged
        assert solution.dual_value <= best
        assert case.primal(solution.params) == pytest.approx(best, rel=1e-6)


def test_an_optimizer_on_a_hinge_has_a_true_gap_at_order_one():
    case = block_case(1.0)
    solution = jaxmc.solve(case.problem(), ADAM, max_steps=2000)
    excess = case.primal(solution.params) - case.primal(exact(case))
    assert excess <= solution.gap < 0.01 * solution.primal_value


@pytest.mark.parametrize("solver", [None, Alternating()])
@pytest.mark.parametrize("order", [1.0, 1.01])
def test_blocks_vanish_and_grow_back(solver, order):
    case = block_case(order)
    start = jaxmc.solve(with_an_idle_class(case).problem(), solver)
    assert start.converged
    assert not np.any(start.params[:, 3])
    solution = jaxmc.solve(case.problem(), solver, init=start)
    assert solution.converged
    assert solution.primal_value == pytest.approx(case.primal(exact(case)), rel=1e-6)


@pytest.mark.rounding
def test_near_order_one_in_float32():
    for C in (0.01, 1.0, 10.0):
        case = block_case(1.01, C)
        # The blocks of V are then longer than 3, whose 101st power overflows.
        case = case.but(x=4 * case.x, C=C / 4)
        solution, best = jaxmc.solve(case.problem(np.float32)), case.primal(exact(case))
        assert solution.converged
        assert solution.params.dtype == np.float32
        assert case.primal(solution.params) - best <= solution.gap <= 1e-4 * best * 1.001


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_zero_blocks_have_finite_gradients(dtype):
    gradient = jax.jit(jax.grad(jaxmc.primal_objective, 1))
    for order in (1.01, 1.5):
        case = block_case(order)
        for params in (np.zeros((4, 4)), 1e3 * random_pair(case)[0] * [1, 0, 1, 1]):
            assert np.isfinite(gradient(case.problem(dtype), params.astype(dtype))).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_ball_holds_the_solution(dtype):
    rng, check = np.random.default_rng(0), jax.jit(jaxmc.Problem.certify)
    for order, C in [(1.0, 1.0), (1.01, 0.01), (1.1, 100.0), (1.5, 1.0)]:
        case = block_case(order, C)
        solution = jaxmc.solve(case.problem(), tol=0.0)
        assert solution.primal_value == pytest.approx(case.primal(exact(case)), rel=1e-8)
        for size in (1, 1e-2, 1e-4, 0):
            params, a = (
                (v + size * rng.normal(size=v.shape)).astype(dtype)
                for v in (solution.params, solution.dual)
            )
            found = check(case.problem(dtype), params, a)
            assert mixed_norm(params - np.asarray(solution.params), order) <= found.radius()
            feasible = np.asarray(found.dual, np.longdouble)
            feasible /= np.maximum(feasible.sum(1, keepdims=True), 1)
            assert case.gap(params, feasible) <= found.gap(case.problem(dtype))


def test_vmap_over_the_order():
    case, orders = block_case(1.5), np.array([1.0, 1.3, 2.0, 2.5])
    params, a = random_pair(case)
    values = jax.jit(jax.vmap(lambda p: primal(case.but(norm_order=p).problem(), params)))(orders)
    expected = [case.but(norm_order=p).primal(params) for p in orders[:3]]
    np.testing.assert_allclose(values, [*expected, np.nan])
    assert jnp.isfinite(gap(case.problem(), params, a))


def test_refusals():
    problem = block_case(1.0).problem()
    with pytest.raises(ValueError, match="not strongly convex"):
        jaxmc.leave_one_out(problem)
    with pytest.raises(ValueError, match="not strongly convex"):
        jaxmc.loo.refit(problem, jaxmc.solve(problem), 0)
    with pytest.raises(ValueError, match="Alternating"):
        jaxmc.solve(problem, DualAscent())
    with pytest.raises(ValueError, match="pass beta"):
        jaxmc.representer(problem, np.zeros((30, 4)))
    for order in (0.99, 2.01, np.nan):
        with pytest.raises(ValueError, match="norm_order must be"):
            block_case(order).problem()
    with pytest.raises(ValueError, match="LeeLinWahba needs norm_order 2"):
        block_case(1.5, loss="lee_lin_wahba").problem()
