"""Guesses at the inverse of a `FlatHessian`, from the features alone."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.linalg import cholesky, factor_solve, plus_identity
from jaxmc._numerics.rounding import matmul, sum_products
from jaxmc.features._dense import Dense
from jaxmc.features._explicit import Explicit
from jaxmc.features._sharded import Sharded, storage
from jaxmc.hessians._dense import dense
from jaxmc.losses._base import Curvature
from jaxmc.problems import FlatProblem

_MAX_PRECONDITIONER = 1024


def uses_moments(problem: FlatProblem) -> bool:
    """Whether the preconditioner undoes the correlations of the features."""
    narrow = problem.features.width <= min(_MAX_PRECONDITIONER, problem.num_rows)
    # Another regulariser is stiff in single entries, which a change of axes would mix.
    narrow &= problem.block_normed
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


def by_features(
    problem: FlatProblem, beta: Array, curvature: Curvature, costs: Array, moments: Array | None
) -> Callable[[Array], Array]:
    """Spreads each row's curvature evenly over the classes, which undoes the scales of the
    features. Undoing their correlations too pays only where all rows are curved."""
    features = problem.features
    if not isinstance(features, Explicit | Sharded):
        return lambda residual: residual * beta
    if features.joint:
        sizes = features.column_squares(costs[:, None] * curvature.degrees(problem.labels))
        return lambda residual: residual / (1 / beta + abs(sizes))
    if not problem.block_normed:
        # The entries that a sparse penalty leaves free are those of the most curved classes.
        sizes = features.column_squares(costs[:, None] * abs(curvature.degrees(problem.labels)))
        return _entry_by_entry(beta, sizes)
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
    shift = sizes * sum_products(diagonal, residual) / shares.sum(1)
    return diagonal * (residual + shift[:, None])


def _entry_by_entry(beta: Array, sizes: Array) -> Callable[[Array], Array]:
    """The same with diag(1/β + s) - ssᵀ/Σs, for a size s of each class."""
    shares = sizes / (1 + sizes * beta)
    diagonal, total = beta / (1 + sizes * beta), shares.sum(1, keepdims=True)
    coupling = shares * beta * jnp.where(total > 0, total**-0.5, 0)
    return lambda residual: (
        diagonal * residual + coupling * sum_products(coupling, residual)[:, None]
    )
