import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import RBF, assert_true, brute_force, exact, gram, make_case
from sklearn.metrics import pairwise

import jaxmc
from jaxmc import kernels
from jaxmc.features import _gram
from jaxmc.solvers import Decomposition
from jaxmc.solvers._decomposition import _solver

X, Y = np.random.default_rng(0).normal(size=(30, 4)), np.arange(30) % 4
PEERS = {
    "linear": (kernels.Linear(), pairwise.linear_kernel(X)),
    "rbf": (kernels.RBF(0.3), pairwise.rbf_kernel(X, gamma=0.3)),
    "polynomial": (kernels.Polynomial(2, 0.5, 3), pairwise.polynomial_kernel(X, None, 2, 0.5, 3)),
    "intercept": (kernels.WithIntercept(kernels.Linear()), X @ X.T + 1),
    "function": (lambda x, z: jnp.exp(-jnp.abs(x - z).sum() / 4), pairwise.laplacian_kernel(X)),
}


def problem_of(x, kernel, **options):
    return jaxmc.make_problem(x, Y, loss=jaxmc.MaxHinge(), C=1.0, kernel=kernel, **options)


def as_matrix(case, kernel=None):
    """The case with a precomputed kernel, so that all such cases share a compilation."""
    matrix = gram(kernel or case.kernel, case.x, case.x)
    return case.but(x=matrix, kernel=kernels.Precomputed())


@jax.jit
def bounded(features, params):
    return features.bounded_scores(params), features.bounded_lengths(params)


@pytest.mark.parametrize(("kernel", "matrix"), PEERS.values(), ids=PEERS)
def test_stored_and_blockwise_products(kernel, matrix, monkeypatch):
    monkeypatch.setattr(_gram, "_MAX_BLOCK_ENTRIES", 7 * 30)
    stored, blockwise = (problem_of(X, kernel, gram_budget=b).features for b in (7200, 7199))
    assert blockwise.matrix is None
    np.testing.assert_allclose(stored.matrix, matrix, atol=1e-12)
    assert kernel(X[0], X[1]) == pytest.approx(matrix[0, 1])
    scores = jax.jit(lambda features: features.scores(features.lift(X)))(blockwise)
    np.testing.assert_allclose(scores, matrix @ X, atol=1e-11)


@pytest.mark.parametrize("budget", [0, 2e9])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.rounding
def test_rounding_bounds_hold_far_from_the_origin(dtype, budget):
    errors = []
    for shift in (0, 1000):
        x, params = (X + shift).astype(dtype), (X - X.mean(0)).astype(dtype)
        features = problem_of(x, RBF, gram_budget=budget).features
        scores, (lengths, slack) = jax.device_get(bounded(features, params))
        true = gram(RBF, *[x.astype(np.longdouble)] * 2) @ params
        assert np.all(np.abs(scores.value - true).max(1) <= scores.error)
        assert np.all(np.abs(lengths - np.sqrt((params * true).sum(0))) <= slack)
        errors.append(scores.error.max())
    assert errors[1] < 1.1 * errors[0] < 1e4 * np.finfo(dtype).eps


@pytest.mark.rounding
def test_rbf_on_shifted_points_in_float32():
    case = make_case("max_hinge", 0.3, kernel=RBF)
    case = case.but(x=np.round(64 * case.x) / 64)
    solution = jaxmc.solve(case.but(x=case.x + 1000).problem(np.float32))
    assert solution.converged
    assert (
        0 <= case.primal(case.explicit(solution.params)) - case.primal(exact(case)) <= solution.gap
    )


@pytest.mark.rounding
@pytest.mark.parametrize(
    ("dtype", "size", "kernel", "budget"),
    [
        (np.float64, 1e10, kernels.RBF(1.0), 2e9),
        (np.float32, 1e5, kernels.RBF(1.0), 0),
        (np.float32, 1e-19, kernels.RBF(2.0**126), 0),
        (np.float32, 1e-19, kernels.Polynomial(2, 2.0**126, 0.0), 0),
    ],
)
def test_rounding_bounds_hold_where_entries_cancel_or_underflow(dtype, size, kernel, budget):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x, params = (size * X[rng.integers(0, 9, 30)]).astype(dtype), X.astype(dtype)
        features = problem_of(x, kernel, gram_budget=budget).features
        true = gram(kernel, *[x.astype(np.longdouble)] * 2)
        np.testing.assert_allclose(features.norms**2, np.diag(true).astype(float), rtol=1e-5)
        scores = jax.device_get(bounded(features, params)[0])
        assert np.all(np.abs(scores.value - true @ params).max(1) <= scores.error)


@pytest.mark.rounding
def test_a_part_of_a_blockwise_kernel_has_its_own_errors():
    # The first rows lie at the mean of all, but far from the mean of the part.
    x, rows = (X + np.repeat([0, 300, -300], 10)[:, None]).astype(np.float32), np.arange(20)
    part = jax.jit(lambda features: features.take(rows))(problem_of(x, RBF, gram_budget=0).features)
    error = np.abs(part.matrix - gram(RBF, *[x[rows].astype(float)] * 2))
    assert np.all(error <= part.errors + part.errors[:, None])


def test_a_linear_kernel_is_the_linear_model():
    for C in (0.1, 100.0):
        case = make_case("max_hinge", C)
        linear = jaxmc.solve(case.problem(), tol=1e-12)
        solution = jaxmc.solve(case.but(kernel=kernels.Linear()).problem(gram_budget=0), tol=1e-10)
        assert solution.converged
        np.testing.assert_allclose(case.x.T @ solution.params, linear.params, atol=1e-4)
        support = np.asarray(solution.dual).any(1) & (case.weights > 0)
        assert np.array_equal(np.asarray(solution.params).any(1), support)
    assert (~support & (case.weights > 0)).any()


@pytest.mark.parametrize(
    ("loss", "orders"), [("max_hinge", (1, 1.5)), ("lee_lin_wahba", (2,))], ids=["hinge", "centred"]
)
def test_decomposition_agrees_with_cvxpy(loss, orders, monkeypatch):
    monkeypatch.setattr(_solver, "_LEAST_ROWS", 20)
    for order in orders:
        for C, kernel in [(10.0, RBF), (1.0, kernels.Linear()), (0.1, kernels.Polynomial())]:
            case = make_case(loss, C, norm_order=order, kernel=kernel)
            case = case.but(x=case.x * (np.arange(30) != 7)[:, None])
            solution = jaxmc.solve(as_matrix(case).problem(), Decomposition())
            assert solution.converged
            found = case.primal(case.explicit(solution.params))
            assert found == pytest.approx(case.primal(exact(case)), rel=1e-6)


def test_screening_on_the_support_vectors(skip_stages):
    skip_stages("refit", "pivoting")
    case = make_case("max_hinge", 3.0, kernel=RBF)
    problem, truth = case.problem(), brute_force(case)
    for tol in (1e-2, 1e-9):
        options = {"solution": jaxmc.solve(problem, tol=tol), "need": "predictions", "max_steps": 0}
        loo = jaxmc.leave_one_out(problem, **options)
        assert_true(case, loo, truth)
    first = jaxmc.leave_one_out(problem, solver=jaxmc.solvers.Newton(), **options)
    assert loo.certified.sum() >= first.certified.sum() + 3


def test_an_indefinite_kernel_that_shows_while_solving_proves_nothing():
    problem = jax.jit(lambda x: problem_of(x, kernels.Precomputed()))(2 * np.eye(30) - 1)
    params = np.ones((30, 4))
    assert jax.jit(jaxmc.duality_gap)(problem, params, 0 * params) == np.inf


def test_indefinite_rows_are_found_between_the_sampled_ones():
    rng, options = np.random.default_rng(0), {"loss": jaxmc.MaxHinge(), "C": 1}
    x, y = rng.normal(size=(1100, 3)), np.arange(1100) % 2
    matrix = (x @ x.T).astype(np.float32)
    jaxmc.make_problem(matrix, y, kernel=kernels.Precomputed(), **options)
    first, second = np.setdiff1d(np.arange(1100), np.linspace(0, 1099, 1024).astype(int))[:2]
    matrix[first, second] = matrix[second, first] = 9
    with pytest.raises(ValueError, match="positive semidefinite"):
        jaxmc.make_problem(matrix, y, kernel=kernels.Precomputed(), **options)


@pytest.mark.parametrize(
    ("x", "kernel", "message"),
    [
        (X, "rbf", "kernel must be an object"),
        (X, kernels.RBF, "kernel must be an object"),
        (X, kernels.RBF(0), "gamma must be positive"),
        (X, kernels.Polynomial(2.5), "degree must be a whole number"),
        (X, kernels.Polynomial(2, 1, -1), "coef0 must be non-negative"),
        (1e30 * X, kernels.Polynomial(9), "must be finite"),
        (X, kernels.Precomputed(), "must be square"),
        (np.triu(np.ones((30, 30))), kernels.Precomputed(), "must be symmetric"),
        (2 * np.eye(30) - 1, kernels.Precomputed(), "positive semidefinite"),
        (X, lambda x, z: jnp.tanh(x @ z), "positive semidefinite"),
        (X, lambda x, z: x * z, "one number"),
        (X, lambda x, z: np.exp(np.dot(x, z)), "jax.numpy"),
    ],
)
def test_bad_kernels(x, kernel, message):
    with pytest.raises(ValueError, match=message):
        problem_of(x, kernel)


def test_a_gram_matrix_beyond_memory_is_refused_unless_blockwise():
    x, options = np.ones((10**6, 1)), {"loss": jaxmc.MaxHinge(), "C": 1, "kernel": RBF}
    with pytest.raises(ValueError, match=r"GB.*gram_budget"):
        jaxmc.make_problem(x, np.arange(10**6) % 2, gram_budget=np.inf, **options)
    assert jaxmc.make_problem(x, np.arange(10**6) % 2, **options).features.matrix is None
