"""Solving with the Hessian of `_hessian` without storing it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._rounding import matmul
from jaxmc.losses._base import Curvature
from jaxmc.problem import Problem
from jaxmc.solvers._hessian import cholesky, curved_first, factor_solve, plus_identity

_MAX_PRECONDITIONER = 1024
_MAX_STEPS = 500


def solve_iteratively(
    problem: Problem, curvature: Curvature, gain: Array, vector: Array, tol: Array
) -> Array:
    """Solves with the Hessian at w = gain·C·s, to a relative residual of `tol`."""
    num_rows = problem.num_rows
    if problem.loss.smooth or num_rows < 1024:
        return _solve(problem, curvature, gain, vector, tol)

    # Only the rows at a hinge's kink have curvature, and near the optimum they are few.
    order, curved = curved_first(curvature, problem._row_costs)

    def on_first(count: int) -> Array:
        rows = order[:count]
        part = jax.tree.map(lambda a: a[rows], curvature)
        return _solve(problem._take(rows), part, gain, vector, tol)

    counts = (num_rows // 10, num_rows // 4, num_rows // 2, num_rows)
    branch = (curved > jnp.array(counts)).sum()
    return jax.lax.switch(branch, [functools.partial(on_first, count) for count in counts])


class _State(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    product: Array
    steps: Array


def _solve(problem: Problem, curvature: Curvature, gain: Array, vector: Array, tol: Array) -> Array:
    """The preconditioner spreads each row's curvature evenly over the classes, which undoes the
    scales of the features. Undoing their correlations too pays only where all rows are curved."""
    features = problem.features
    weights = gain * problem._row_costs * curvature.trace() / problem.num_classes
    if problem.loss.smooth and features.width <= min(_MAX_PRECONDITIONER, problem.num_rows):
        factor = cholesky(plus_identity(features.adjoint(weights[:, None] * features.x)))
        inverse = factor_solve(factor, jnp.eye(features.width, dtype=problem.dtype))
    else:
        inverse = 1 / (1 + matmul(features.transpose**2, weights))

    def precondition(residual: Array) -> Array:
        # Along the mean over classes the Hessian is the identity.
        mean = residual.mean(1, keepdims=True)
        rest = residual - mean
        return mean + (matmul(inverse, rest) if inverse.ndim == 2 else inverse[:, None] * rest)

    # jax.scipy.sparse.linalg.cg would compile the product twice, and run it once on zeros.
    def step(state: _State) -> _State:
        preconditioned = precondition(state.residual)
        product = (state.residual * preconditioned).sum()
        direction = preconditioned + product / state.product * state.direction
        change = curvature.apply(problem._violation_change(direction))
        image = direction - gain * problem._dual_params(change)
        length = product / (direction * image).sum()
        solution = jnp.where(length > 0, state.solution + length * direction, state.solution)
        return _State(
            solution, state.residual - length * image, direction, product, state.steps + 1
        )

    def unsolved(state: _State) -> Array:
        large = jnp.sum(state.residual**2) > tol**2 * jnp.sum(vector**2)
        return large & (state.steps < _MAX_STEPS)

    zeros = jnp.zeros_like(vector)
    start = _State(zeros, vector, zeros, jnp.ones((), problem.dtype), jnp.array(0))
    return jax.lax.while_loop(unsolved, step, start).solution
