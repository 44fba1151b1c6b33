"""Maximising the partial dual D_β of a moderate number of rows, by three-operator splitting.

A Gram matrix has a few large eigenvalues, which force plain ascent into short steps. Here a
low-rank part that holds them is inverted, the rest is met by gradient steps, and the loss by its
prox: the method of Davis and Yin. The variable u is the dual with -σ at the label, so that
α_i = -C·s_i·u_i has the same form in every row, and Σ_j u_ij = 0 joins the quadratic.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._rounding import matmul, norm
from jaxmc.losses._base import is_label
from jaxmc.problem import Problem, less_mean
from jaxmc.solvers._anderson import fixed_point
from jaxmc.solvers._ascent import own_curvatures
from jaxmc.solvers._hessian import cholesky

_RANK = 128
_POWER_STEPS = 6
_RELAXATION = 1.4
_SHRINK = 0.01
_MAX_STEPS = 200
_BALANCE = 0.25


def improve(
    problem: Problem, dual: Array, scores: Array, beta: Array, multipliers: Array
) -> tuple[Array, Array]:
    """A better dual, given the scores at this one, in which other rows may have a part.

    `multipliers` estimate the violations at the optimum, and are NaN where unknown. Theirs is a
    far better start than the violations of an inexact dual, so new ones are returned too.
    """
    features, loss, costs = problem.features, problem._row_loss, problem._row_costs[:, None]
    own = own_curvatures(problem)[:, None]
    lengths = costs * features.norms[:, None]
    free = is_label(problem.labels, problem.num_classes) & (not loss._centered)
    margins = problem._on_rivals(problem._violations(jnp.zeros_like(dual)))
    start = jnp.where(free, -dual.sum(1, keepdims=True), dual)
    slope = margins + problem._relative_scores(scores)
    multipliers = jnp.where(jnp.isnan(multipliers), slope, multipliers)

    # The penalty ρ must cover the curvature that is left, and should balance slopes and masses.
    factor, rest = _low_rank(problem)
    masses = jnp.maximum(norm(lengths * start), 0.1 * norm(lengths / jnp.maximum(own, 1)))
    balance = norm(lengths / own * multipliers) / masses
    penalty = jnp.maximum(beta.max() * rest, _BALANCE * balance)
    damp = _damping(factor, penalty / beta.max(), lengths)
    step = 1 / (penalty * own)

    def respond(point: Array) -> Array:
        return loss.prox(problem._on_rivals(point, -jnp.inf), step[:, 0])

    def residual(point: Array) -> Array:
        u = jnp.where(free, point, respond(point))
        moved = features.scores(features.adjoint(costs * less_mean(start - u))) * beta
        push = u - point + step * (slope + problem._relative_scores(moved))
        mean = push.mean(1, keepdims=True) if loss._centered else -u.mean(1, keepdims=True)
        return _RELAXATION * (mean + damp(less_mean(push)))

    point = fixed_point(residual, start + step * multipliers, lengths, _SHRINK, _MAX_STEPS)
    dual = respond(point)
    return dual, jnp.where(free, 0, point - dual) / step


def _low_rank(problem: Problem) -> tuple[Array, Array]:
    """For the Gram matrix G of the rows at unit length, Nyström's B with B·Bᵀ <= G, and an
    estimate of ‖G - B·Bᵀ‖."""
    features, num_rows = problem.features, problem.num_rows
    scales = jnp.where(problem._row_costs * features.norms > 0, 1 / features.norms, 0)[:, None]

    def times(vectors: Array) -> Array:
        return scales * features.scores(features.adjoint(scales * vectors))

    rank = min(_RANK, num_rows)
    sample = jnp.arange(rank) * num_rows // rank
    columns = scales * features.gram(jnp.arange(num_rows), sample) * scales[sample, 0]
    basis = matmul(columns, _inverse_root(matmul(columns.T, columns)))
    image = times(basis)
    factor = matmul(image, _inverse_root(matmul(basis.T, image)))

    def power_step(_: Array, vector: Array) -> Array:
        vector /= norm(vector)
        return times(vector) - matmul(factor, matmul(factor.T, vector))

    # Any start will do that has no pattern in common with the data.
    vector = jnp.cos(jnp.arange(num_rows, dtype=problem.dtype) ** 1.5)[:, None]
    return factor, norm(jax.lax.fori_loop(0, _POWER_STEPS, power_step, vector))


def _damping(factor: Array, penalty: Array, lengths: Array) -> Callable[[Array], Array]:
    """(I + B·Bᵀ/penalty)⁻¹ by Woodbury's identity, for rows that are scaled by `lengths`."""
    core = matmul(factor.T, factor) + penalty * jnp.eye(factor.shape[1], dtype=factor.dtype)
    half = matmul(factor, _inverse_root(core))
    left, right = jnp.where(lengths > 0, half / lengths, 0), (lengths * half).T
    return lambda vectors: vectors - matmul(left, matmul(right, vectors))


def _inverse_root(matrix: Array) -> Array:
    """R with R·Rᵀ = the inverse of a positive semidefinite matrix, shifted beyond its rounding."""
    identity, info = jnp.eye(len(matrix), dtype=matrix.dtype), jnp.finfo(matrix.dtype)
    shift = 4 * info.eps * jnp.trace(matrix) + info.tiny**0.5
    factor = cholesky((matrix + matrix.T) / 2 + shift * identity)
    return jax.scipy.linalg.solve_triangular(factor, identity, lower=True).T
