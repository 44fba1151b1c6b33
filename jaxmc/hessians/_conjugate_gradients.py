"""Solving with the Hessian of `_hessian` without storing it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import matmul
from jaxmc.features._dense import Dense
from jaxmc.features._explicit import Explicit
from jaxmc.features._sharded import Sharded, storage
from jaxmc.hessians._dense import cholesky, curved_first, dense, factor_solve, plus_identity
from jaxmc.hessians._quadratic import Quadratic
from jaxmc.losses._base import Curvature
from jaxmc.problems import FlatProblem

_MAX_PRECONDITIONER = 1024
_MAX_STEPS = 500


def solve_iteratively(
    problem: FlatProblem,
    quadratic: Quadratic,
    curvature: Curvature,
    gain: Array,
    vector: Array,
    tol: Array,
    moments: Array | None = None,
) -> Array:
    """Solves with the Hessian at w = gain·C·s, to a relative residual of `tol`. `moments` may be
    the `mean_moments` of an earlier curvature."""
    num_rows = problem.num_rows
    if problem.loss.smooth or num_rows < 1024 or not isinstance(problem.features, Dense):
        return _solve(problem, quadratic, curvature, gain, vector, tol, moments)

    # Only the rows at a hinge's kink have curvature, and near the optimum they are few.
    order, curved = curved_first(curvature, problem.row_costs)

    def on_first(count: int) -> Array:
        rows = order[:count]
        part = jax.tree.map(lambda a: a[rows], curvature)
        return _solve(problem.take(rows), quadratic, part, gain, vector, tol)

    counts = (num_rows // 4, num_rows)
    branch = (curved > jnp.array(counts)).sum()
    return jax.lax.switch(branch, [functools.partial(on_first, count) for count in counts])


def hessian_times(
    problem: FlatProblem, quadratic: Quadratic, curvature: Curvature, gain: Array, vector: Array
) -> Array:
    """The product with the same Hessian."""
    change = curvature.apply(problem.violation_change(vector))
    return quadratic.apply(problem, vector) - gain * problem.dual_vector(change)


class _State(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    product: Array
    steps: Array


def _solve(
    problem: FlatProblem,
    quadratic: Quadratic,
    curvature: Curvature,
    gain: Array,
    vector: Array,
    tol: Array,
    moments: Array | None = None,
) -> Array:
    costs = gain * problem.row_costs
    precondition = _preconditioner(problem, quadratic.beta, curvature, costs, moments)
    # With a kernel, a first step of length 1 settles the rows without curvature exactly. Only so
    # do the parameters of rows that are no longer support vectors return to zero.
    forced = int(problem.features.implicit and not problem.loss.smooth)

    def inner(first: Array, second: Array) -> Array:
        return problem.features.inner(first, second).sum()

    # jax.scipy.sparse.linalg.cg would compile the product twice, and run it once on zeros.
    def step(state: _State) -> _State:
        preconditioned = precondition(state.residual)
        product = inner(state.residual, preconditioned)
        memory = jnp.where(state.steps > forced, product / state.product, 0)
        direction = preconditioned + memory * state.direction
        image = hessian_times(problem, quadratic, curvature, gain, direction)
        length = jnp.where(state.steps < forced, 1, product / inner(direction, image))
        solution = jnp.where(length > 0, state.solution + length * direction, state.solution)
        return _State(
            solution, state.residual - length * image, direction, product, state.steps + 1
        )

    goal = tol**2 * inner(vector * quadratic.beta, vector)

    def unsolved(state: _State) -> Array:
        large = inner(state.residual * quadratic.beta, state.residual) > goal
        return (state.steps < forced) | (large & (state.steps < _MAX_STEPS))

    zeros = jnp.zeros_like(vector)
    start = _State(zeros, vector, zeros, jnp.ones((), problem.dtype), jnp.array(0))
    return jax.lax.while_loop(unsolved, step, start).solution


def uses_moments(problem: FlatProblem) -> bool:
    """Whether the preconditioner undoes the correlations of the features."""
    narrow = problem.features.width <= min(_MAX_PRECONDITIONER, problem.num_rows)
    return problem.loss.smooth and narrow and isinstance(storage(problem.features), Dense)


def mean_moments(problem: FlatProblem, curvature: Curvature) -> Array:
    """The mean of φ(x_i)φ(x_i)ᵀ, with each row weighted by its curvature."""
    weights = problem.row_costs * curvature.trace()
    shares = weights / jnp.maximum(weights.sum(), jnp.finfo(problem.dtype).tiny)
    if isinstance(problem.features, Sharded):
        return problem.features.total(_moments, (shares,))
    return _moments(dense(problem), shares)


def _moments(features: Dense, shares: Array) -> Array:
    return features.adjoint(shares[:, None] * features.x)


def _preconditioner(
    problem: FlatProblem, beta: Array, curvature: Curvature, costs: Array, moments: Array | None
) -> Callable[[Array], Array]:
    """Spreads each row's curvature evenly over the classes, which undoes the scales of the
    features. Undoing their correlations too pays only where all rows are curved."""
    features = problem.features
    if not isinstance(features, Explicit | Sharded):
        return lambda residual: residual * beta
    if features.joint:
        sizes = features.column_squares(costs[:, None] * curvature.degrees(problem.labels))
        return lambda residual: residual / (1 + abs(sizes))
    weights = costs * curvature.trace() / problem.num_classes
    if not uses_moments(problem):
        return functools.partial(_feature_by_feature, beta, features.column_squares(weights))
    moments = weights.sum() * (mean_moments(problem, curvature) if moments is None else moments)
    if not problem.euclidean:
        sizes, axes = jnp.linalg.eigh(moments)
        return lambda residual: matmul(
            axes, _feature_by_feature(beta, jnp.maximum(sizes, 0), matmul(axes.T, residual))
        )
    factor = cholesky(plus_identity(moments))
    inverse = factor_solve(factor, jnp.eye(features.width, dtype=problem.dtype))

    def precondition(residual: Array) -> Array:
        # Along the mean over classes the Hessian is the identity.
        mean = residual.mean(1, keepdims=True)
        return mean + matmul(inverse, residual - mean)

    return precondition


def _feature_by_feature(beta: Array, sizes: Array, residual: Array) -> Array:
    """Solves with diag(1/β) + size·(I - 11ᵀ/c) for each feature, by Sherman and Morrison."""
    shares = 1 / (1 + sizes[:, None] * beta)
    diagonal = shares * beta
    shift = sizes * (diagonal * residual).sum(1) / shares.sum(1)
    return diagonal * (residual + shift[:, None])
