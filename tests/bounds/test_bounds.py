"""Zhang's inequalities on seeded random problems, with brute force for the left sides."""

import dataclasses

import jax
import numpy as np
import pytest
from reference import ACCURACY, LOSSES, MAIN, brute_force, cvxpy_dual, gram, make_case, mixed_norm

import jaxmc
from jaxmc import bounds
from jaxmc.kernels import RBF

HINGES = ("sum_hinge", "max_hinge")
# cvxpy's parameters are this close to the optimum when it needs power or exponential cones.
CONIC_ACCURACY = 1e-4
# For the cases that run no solver of jaxmc's, whose time is that of the brute force.
SMALL = (12, 4, 4)
SEPARABLE = (12, 12, 3)


def random_cases(loss, count=6):
    """Weighted and masked, with unit costs, at C from 0.01 to 100."""
    for seed, C in enumerate(np.geomspace(0.01, 100, count)):
        yield make_case(loss, C, seed, spread=[0.3, 1.0, 2.0][seed % 3]).but(cost=None)


def with_costs(problem):
    """The same problem. The theorems need `cost=None`, but other tests compile for a table."""
    ones = np.ones((problem.num_rows, problem.num_classes))
    return dataclasses.replace(problem, cost=ones) if problem.cost is None else problem


def solve(problem, **options):
    return jaxmc.solve(with_costs(problem), **options)


def leave_one_out(problem, solution=None, **options):
    return jaxmc.leave_one_out(with_costs(problem), solution, **options)


def mean(case, values):
    return np.average(values, weights=case.weights)


def kappas(case):
    modulus = case.norm_order - 1
    reach = 2 ** (modulus / case.norm_order) * np.linalg.norm(case.phi, axis=1)
    return case.C * case.weights * reach**2 / modulus


def orthonormal(loss, C, shape):
    """Orthonormal rows with one rival each. Those beyond the width have no weight."""
    n, d, _ = shape
    case = make_case(loss, C, shape=shape, plain=True)
    return case.but(
        x=np.eye(d)[np.arange(n) % d],
        weights=1.0 * (np.arange(n) < d),
        mask=case.one_hot + np.roll(case.one_hot, 1, 1) > 0,
    )


def assert_holds(case, bound, left, scores):
    low, high = bound.measured_interval
    assert low - ACCURACY <= left <= high + ACCURACY
    assert low <= bound.measured <= high <= low + 0.05
    assert left <= bound.value
    assert mean(case, case.predictions(scores) != case.y) <= bound.error_bound
    assert bound.vacuous == (bound.error_bound >= 1)
    assert bound.kind == "loo_estimate"


@pytest.mark.parametrize("loss", MAIN)
def test_lemma_a1(loss):
    for case in random_cases(loss):
        problem, (full, removed, scores) = case.problem(), brute_force(case)
        distance = np.linalg.norm(removed - full, axis=(1, 2))
        for tol in (0.3, 1e-12):
            solution = solve(problem, tol=tol)
            assert np.all(distance <= bounds.loo_distance(problem, solution).value + ACCURACY)
        bound = bounds.loo_distance(problem, solution, leave_one_out(problem, solution))
        low, high = bound.measured_interval
        assert np.all((low - ACCURACY <= distance) & (distance <= high + ACCURACY))

        sigma, training = np.sum(solution.dual, 1), case.x @ full
        simple = case.C * case.weights * sigma * np.sqrt(2 * np.sum(case.x**2, 1))
        assert np.all(bound.terms["subgradient"] <= simple * (1 + 1e-12))
        assert np.all(case.losses(scores) >= case.losses(training) - ACCURACY)
        if loss in HINGES:
            assert np.all(
                case.hinges(scores) <= case.hinges(training) + kappas(case) * sigma + 1e-6
            )


def test_lemma_a1_is_attained_with_the_dual_at_a_kink():
    # The multiplier is 0.9, where automatic differentiation would say 0.5.
    problem = orthonormal("sum_hinge", 0.5 / 0.9, SEPARABLE).problem()
    loo = jaxmc.leave_one_out(problem, score_tol=1e-5)
    np.testing.assert_allclose(loo.solution.dual.sum(1), 0.9, atol=1e-6)
    bound = bounds.loo_distance(problem, loo.solution, loo)
    np.testing.assert_allclose([bound.value, bound.measured], 0.5**0.5, atol=1e-4)


@pytest.mark.parametrize("loss", HINGES)
def test_theorem_2_1(loss):
    for case in random_cases(loss):
        problem, (full, _, scores) = case.problem(), brute_force(case)
        loo = leave_one_out(problem, solve(problem, tol=1e-12))
        total, kappa, n = case.weights.sum(), kappas(case).max(), len(case.y)
        identity = case.weights @ case.losses(case.x @ full) + case.lam * n * np.sum(full**2)
        assert case.weights @ np.sum(loo.solution.dual, 1) == pytest.approx(identity, rel=1e-5)

        left = mean(case, case.hinges(scores))
        bound = bounds.loo_hinge_loss(problem, loo.solution, loo)
        assert bound.value == pytest.approx(
            max(1 + kappa, 2 * kappa) * n * case.primal(full) / total
        )
        assert_holds(case, bound, left, scores)
        rough = solve(problem, tol=0.5)
        assert bounds.loo_hinge_loss(problem, rough).value >= bound.value
        if loss == "max_hinge":
            bound = bounds.loo_max_hinge_loss(problem, loo.solution, loo)
            right = mean(case, case.hinges(case.x @ full)) + kappa
            assert bound.value == pytest.approx(right, rel=1e-4)
            assert bounds.loo_max_hinge_loss(problem, rough).value >= right
            assert_holds(case, bound, left, scores)


@pytest.mark.parametrize("loss", HINGES)
def test_corollary_2_1(loss):
    for seed in range(4):
        case = make_case(loss, 10.0, seed, shape=SEPARABLE, plain=True, spread=0.3)
        case = case.but(mask=np.ones((12, 3), bool))
        problem, scores = case.problem(), brute_force(case)[2]
        loo = jaxmc.leave_one_out(problem)
        left = mean(case, case.hinges(scores))
        assert_holds(
            case, bounds.loo_separable_hinge_loss(problem, loo.solution, loo), left, scores
        )
        separator = np.linalg.solve(case.x, case.one_hot)
        bound = bounds.loo_separable_hinge_loss(problem, loo.solution, separator=3 * separator)
        assert bound.value == pytest.approx(kappas(case).max() / 10 * np.sum(separator**2) / 12)


def test_corollary_2_1_is_attained():
    """So M² is 2·K(x, x), and cannot be K(x, x)."""
    problem = orthonormal("sum_hinge", 1.0, SEPARABLE).problem()
    loo = jaxmc.leave_one_out(problem)
    bound = bounds.loo_separable_hinge_loss(problem, loo.solution, loo)
    assert bound.terms["squared_reach"] == pytest.approx(2)
    np.testing.assert_allclose([bound.value, bound.measured], 1, atol=1e-3)


@pytest.mark.parametrize("loss", [jaxmc.MaxEnt(), jaxmc.MaxEnt(0.3, 2.0), jaxmc.MaxEnt(8.0, 1.0)])
def test_theorem_3_1(loss):
    for case in random_cases(loss):
        problem, (full, _, scores) = case.problem(), brute_force(case)
        training = case.losses(case.x @ full)
        rise = kappas(case) * -np.expm1(-loss.scale * training)
        assert np.all(case.losses(scores) - training <= rise + 1e-9)
        loo = leave_one_out(problem)
        bound = bounds.loo_max_ent_loss(problem, loo.solution, loo)
        q = float(len(case.y) * case.primal(full) / case.weights.sum())
        assert bound.value == pytest.approx(q + kappas(case).max() * (1 - np.exp(-loss.scale * q)))
        least = np.log1p(np.exp(loss.scale * loss.margin)) / loss.scale
        assert bound.error_bound == pytest.approx(bound.value / least)
        assert_holds(case, bound, mean(case, case.losses(scores)), scores)


def test_the_factor_of_theorem_3_1_cannot_be_squared():
    case = orthonormal("max_ent", 5.0, (30, 4, 4))
    problem = case.problem()
    loo = leave_one_out(problem)
    bound = bounds.loo_max_ent_loss(problem, loo.solution, loo)
    training = case.losses(case.x @ np.asarray(loo.solution.params))[:4]
    factor = -np.expm1(-training)
    rise = loo.loss[:4] - training
    assert np.all(
        (bound.terms["kappa"] * factor**2 < rise) & (rise < bound.terms["kappa"] * factor)
    )


@pytest.mark.parametrize("scale", [0.5, 20.0])
def test_the_large_scale_bound(scale):
    for case in random_cases(jaxmc.MaxEnt(scale, 1.0), 3):
        problem, scores = case.problem(), brute_force(case)[2]
        loo = leave_one_out(problem)
        bound = bounds.loo_large_scale_hinge_loss(problem, loo.solution, loo)
        hinge = case.but(loss=jaxmc.MaxHinge())
        optimum = float(hinge.primal(brute_force(hinge, [0])[0]))
        excess = mean(case, np.log(case.mask.sum(1))) / scale
        right = len(case.y) * optimum / case.weights.sum() + kappas(case).max() + excess
        assert bound.value == pytest.approx(right, rel=1e-5)
        assert_holds(case, bound, mean(case, case.hinges(scores)), scores)


def test_a_solution_of_another_problem_cannot_break_a_bound():
    case = next(random_cases("large_margin"))
    other = solve(case.but(C=100.0).problem())
    problem, (full, removed, scores) = case.problem(), brute_force(case)
    assert mean(case, case.losses(scores)) <= bounds.loo_max_ent_loss(problem, other).value
    distance = np.linalg.norm(removed - full, axis=(1, 2))
    assert np.all(distance <= bounds.loo_distance(problem, other).value)


def test_screened_rows_widen_the_measured_interval():
    case = next(random_cases("max_hinge")).but(C=0.3)
    problem, left = case.problem(), mean(case, case.hinges(brute_force(case)[2]))
    loo = leave_one_out(problem, need="predictions", rows=np.arange(30)[::-1])
    low, high = bounds.loo_hinge_loss(problem, loo.solution, loo).measured_interval
    assert low + 0.01 < left < high - 0.01
    for rows in ([1, 2], np.zeros(30)):
        partial = leave_one_out(problem, loo.solution, rows=rows)
        assert bounds.loo_hinge_loss(problem, loo.solution, partial).measured is None


@pytest.mark.parametrize(
    ("loss", "changes", "theorem", "reason"),
    [
        ("max_ent", {}, bounds.loo_hinge_loss, "for the sum and max hinges"),
        ("max_hinge", {"cost": np.full((30, 4), 2)}, bounds.loo_hinge_loss, "unit costs"),
        ("sum_hinge", {}, bounds.loo_max_hinge_loss, "for the max hinge"),
        ("max_hinge", {}, bounds.loo_separable_hinge_loss, "unit weights"),
        ("max_hinge", {"weights": np.ones(30), "C": 1e-3}, bounds.loo_separable_hinge_loss, "M²"),
        (
            "max_hinge",
            {"weights": np.ones(30)},
            bounds.loo_separable_hinge_loss,
            "positive margins",
        ),
        ("max_hinge", {}, bounds.loo_max_ent_loss, "maximum entropy"),
        ("large_margin", {}, bounds.loo_large_scale_hinge_loss, "margin of 1"),
    ],
)
def test_conditions_are_enforced(loss, changes, theorem, reason):
    problem = make_case(loss, spread=3.0).but(**{"cost": None} | changes).problem()
    solution = solve(problem)
    with pytest.raises(ValueError, match=reason):
        theorem(problem, solution)
    assert theorem.__name__ not in bounds.applicable(problem, solution)


@pytest.mark.parametrize("loss", ["max_hinge", "large_margin"])
def test_bounds_can_be_traced(loss):
    problem = next(random_cases(LOSSES[loss])).problem()
    solution = solve(problem)
    eager, traced = (
        bounds.applicable(problem, solution),
        jax.jit(bounds.applicable)(problem, solution),
    )
    assert eager
    for name, bound in traced.items():
        assert bound.value == pytest.approx(eager[name].value if name in eager else np.inf)


def as_solution(case, weights, dual):
    """Explicit weights as a `Solution`, whose claims of a zero objective and gap are false."""
    params = weights if case.kernel is None else np.linalg.lstsq(case.phi.T, weights)[0]
    return jaxmc.Solution(params, dual, 0.0, 0.0, 0.0, 0, 0)


@pytest.mark.parametrize(
    ("loss", "orders", "kernel", "names"),
    [
        ("max_hinge", (1.5, 1.1), None, {"loo_hinge_loss", "loo_max_hinge_loss"}),
        ("large_margin", (1.5,), RBF(0.5), {"loo_max_ent_loss"}),
        ("lq_hinge", (1.5,), None, {"loo_hinge_loss"}),
        ("lee_lin_wahba", (2,), None, set()),
        ("composite", (2,), None, set()),
    ],
)
def test_block_norms_kernels_and_further_losses(loss, orders, kernel, names):
    for seed, order in enumerate(orders):
        case = make_case(
            loss, [1.0, 0.05][seed], seed, shape=SMALL, norm_order=order, kernel=kernel
        )
        case = case.but(cost=None)
        problem, (full, removed, scores) = case.problem(), brute_force(case)
        distance, dual = mixed_norm(removed - full, order), cvxpy_dual(case)
        exact = as_solution(case, full, dual)
        assert bounds.loo_distance(problem, exact).terms["inexactness"] < 0.01
        for shrink, dual_shrink in [(1, 1), (0.9, 1), (1, 0), (0, 0), (-2, 0.5)]:
            solution = as_solution(case, shrink * full, dual_shrink * dual)
            assert np.all(distance <= bounds.loo_distance(problem, solution).value + CONIC_ACCURACY)
            found = bounds.applicable(problem, solution)
            assert set(found) == names
            for bound in found.values():
                left = case.losses(scores) if case.loss.smooth else case.hinges(scores)
                assert mean(case, left) <= bound.value
                assert mean(case, case.predictions(scores) != case.y) <= bound.error_bound

        found, kappa = bounds.applicable(problem, exact), kappas(case).max()
        q = len(case.y) * case.primal(full) / case.weights.sum()
        right = {
            "loo_hinge_loss": max(1 + kappa, 2 * kappa) * q,
            "loo_max_ent_loss": q - kappa * np.expm1(-getattr(case.loss, "scale", 1) * q),
        }
        for name in names & set(right):
            assert found[name].value == pytest.approx(right[name])


def test_lemma_a1_needs_the_modulus():
    case = make_case("max_hinge", 0.05, 6, shape=SMALL, norm_order=1.1).but(cost=None)
    (full, removed, _), dual = brute_force(case), cvxpy_dual(case)
    alpha = case.C * case.weights[:, None] * (case.one_hot * dual.sum(1, keepdims=True) - dual)
    without_modulus = np.linalg.norm(case.x, axis=1) * np.linalg.norm(alpha, 11, axis=1)
    lemma = bounds.loo_distance(case.problem(), as_solution(case, full, dual)).terms["subgradient"]
    np.testing.assert_allclose(lemma, without_modulus / 0.1, atol=1e-6)
    assert np.any(mixed_norm(removed - full, 1.1) > 1.5 * without_modulus + CONIC_ACCURACY)


def test_corollary_2_1_measures_a_separator_through_the_kernel():
    case = make_case("max_hinge", 10.0, plain=True, kernel=RBF(0.5))
    matrix = gram(case.kernel, case.x, case.x)
    separator = np.linalg.solve(matrix, case.one_hot)
    solution = as_solution(case, np.zeros((30, 4)), np.zeros((30, 4)))
    bound = bounds.loo_separable_hinge_loss(case.problem(), solution, separator=3 * separator)
    assert bound.value == pytest.approx(2 * np.trace(separator.T @ matrix @ separator) / 30)
    with pytest.raises(ValueError, match="separator must have the shape"):
        bounds.loo_separable_hinge_loss(case.problem(), solution, separator=np.ones((4, 4)))
    with pytest.raises(ValueError, match="norm_order of 2"):
        bounds.loo_separable_hinge_loss(case.but(norm_order=1.5).problem(), solution)


@pytest.mark.parametrize("loss", ["max_hinge", jaxmc.MaxEnt(2.0, 1.0)])
def test_norm_order_1_is_refused(loss):
    case = make_case(loss, norm_order=1.0).but(cost=None)
    solution = as_solution(case, np.ones((4, 4)), np.zeros((30, 4)))
    assert bounds.applicable(case.problem(), solution) == {}
    with pytest.raises(ValueError, match="not strongly convex"):
        bounds.loo_distance(case.problem(), solution)


def test_what_is_not_a_number_is_vacuous():
    case = make_case("max_hinge", shape=SMALL, norm_order=1.5).but(cost=None)
    problem, solution = case.problem(), as_solution(case, np.ones((4, 4)), np.zeros((12, 4)))
    for found in (
        bounds.applicable(problem, dataclasses.replace(solution, params=np.full((4, 4), np.nan))),
        bounds.applicable(case.but(weights=np.zeros(12)).problem(), solution),
    ):
        assert [bound.vacuous for bound in found.values()] == [True, True]
