"""Maximising the partial dual D_β of a moderate number of rows, by three-operator splitting.

A Gram matrix has a few large eigenvalues, which force plain ascent into short steps. Here a
low-rank part that holds them is inverted, the rest is met by gradient steps, and the loss by its
prox: the method of Davis and Yin. The variable u is the dual with -σ at the label, so that
α_i = -C·s_i·u_i has the same form in every row, and Σ_j u_ij = 0 joins the quadratic.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxmc._numerics.linalg import cholesky
from jaxmc._numerics.rounding import matmul, norm
from jaxmc.losses._base import is_label, less_mean
from jaxmc.problems import FlatProblem
from jaxmc.solvers._ascent import own_curvatures
from jaxmc.solvers._decomposition._anderson import fixed_point

# Products act on changes of the dual, so the rounding of this precision shrinks with them.
_FAST = jnp.float32
_RANK = 128
_POWER_STEPS = 6
_RELAXATION = 1.2
_SHRINK = 0.01
_MAX_STEPS = 200
_BALANCE = 0.25
_LEAST_PENALTY = 1e-5


def improve(
    problem: FlatProblem, dual: Array, scores: Array, beta: Array, multipliers: Array
) -> tuple[Array, Array]:
    """A better dual, given the scores at this one, in which other rows may have a part.

    `multipliers` estimate the violations at the optimum, and are NaN where unknown. Theirs is a
    far better start than the violations of an inexact dual, so new ones are returned too.
    """
    loss, dtype, norms = problem.row_loss, problem.dtype, problem.features.norms[:, None]
    own, lengths = own_curvatures(problem)[:, None], problem.row_costs[:, None] * norms
    free = is_label(problem.labels, problem.num_classes) & (not loss.centered)
    margins = problem.on_rivals(problem.violations(jnp.zeros_like(dual)))
    start = jnp.where(free, -dual.sum(1, keepdims=True), dual)
    slope = margins + problem.relative_scores(scores)
    multipliers = jnp.where(jnp.isnan(multipliers), slope, multipliers)

    # The penalty ρ must cover the curvature that is left, and should balance slopes and masses.
    gram = _unit_gram(problem)
    factor, rest = _low_rank(gram)
    masses = jnp.maximum(norm(lengths * start), 0.1 * norm(lengths / jnp.maximum(own, 1)))
    balance = norm(lengths / own * multipliers) / masses
    least = jnp.maximum(rest, _LEAST_PENALTY * norm(factor) ** 2)
    penalty = jnp.maximum(beta.max() * least, _BALANCE * balance)
    half = _woodbury(factor.astype(dtype), penalty / beta.max()).astype(_FAST)
    across = half.T
    step = 1 / (penalty * own)

    def respond(point: Array) -> Array:
        return loss.prox(problem.on_rivals(point, -jnp.inf), step[:, 0])

    def residual(point: Array) -> tuple[Array, Array]:
        u = jnp.where(free, point, respond(point))
        moved = norms * beta * _times(gram, lengths * less_mean(start - u))
        push = u - point + step * (slope + problem.relative_scores(moved))
        mean = push.mean(1, keepdims=True) if loss.centered else -u.mean(1, keepdims=True)
        push = less_mean(push)
        damping = jnp.where(lengths > 0, _times(half, _times(across, lengths * push)) / lengths, 0)
        return _RELAXATION * (mean + push - damping), norm(lengths * (u - start))

    point = fixed_point(residual, start + step * multipliers, lengths, _SHRINK, _MAX_STEPS)
    response = respond(point)
    multipliers = jnp.where(free, 0, point - response) / step
    return _ascend(problem, gram, beta, slope, dual, response), multipliers


def _ascend(
    problem: FlatProblem, gram: Array, beta: Array, slope: Array, dual: Array, proposed: Array
) -> Array:
    """`proposed` if it is no worse than `dual`, and otherwise the best point on the way to it."""
    loss, costs = problem.row_loss, problem.row_costs
    change = problem.features.norms[:, None] * problem.coefficients(proposed - dual)
    bend = (beta * change * _times(gram, change)).sum()
    rises = ((proposed - dual) * slope).sum(1) - (loss.potential(proposed) - loss.potential(dual))
    sizes = (dual * abs(slope)).sum(1) + loss.potential_size(dual)
    rise = (costs * (rises + 16 * jnp.finfo(dual.dtype).eps * sizes)).sum()
    share = jnp.where(rise > 0, rise / bend, 0)
    return jnp.where(2 * rise >= bend, proposed, dual + share * (proposed - dual))


def _unit_gram(problem: FlatProblem) -> Array:
    """G: the Gram matrix of the rows at unit length, and zero for rows that have no effect."""
    norms, rows = problem.features.norms, jnp.arange(problem.num_rows)
    scales = jnp.where(problem.row_costs * norms > 0, 1 / norms, 0)
    return (scales[:, None] * problem.features.gram(rows, rows) * scales).astype(_FAST)


def _times(matrix: Array, vectors: Array) -> Array:
    # CPUs are faster on whole vector registers.
    padded = jnp.pad(vectors.astype(_FAST), ((0, 0), (0, -vectors.shape[1] % 8)))
    return matmul(matrix, padded)[:, : vectors.shape[1]].astype(vectors.dtype)


def _low_rank(gram: Array) -> tuple[Array, Array]:
    """Nyström's B with B·Bᵀ <= G, and an estimate of ‖G - B·Bᵀ‖."""
    rank = min(_RANK, len(gram))
    columns = gram[jnp.arange(rank) * len(gram) // rank].T
    basis = matmul(columns, _inverse_root(matmul(columns.T, columns)))
    basis = matmul(basis, _inverse_root(matmul(basis.T, basis)))
    image = matmul(gram, basis)
    factor = matmul(image, _inverse_root(matmul(basis.T, image)))

    def power_step(_: Array, vector: Array) -> Array:
        vector /= norm(vector)
        return matmul(gram, vector) - matmul(factor, matmul(factor.T, vector))

    vector = patternless(len(gram), _FAST)
    return factor, norm(jax.lax.fori_loop(0, _POWER_STEPS, power_step, vector))


def patternless(count: int, dtype: DTypeLike) -> Array:
    """Fixed numbers from -1 to 1 that have no pattern in common with the order of any data."""
    return jnp.cos(jnp.arange(count, dtype=dtype) ** 1.5)


def _woodbury(factor: Array, penalty: Array) -> Array:
    """H with I - H·Hᵀ = (I + B·Bᵀ/penalty)⁻¹."""
    core = matmul(factor.T, factor) + penalty * jnp.eye(factor.shape[1], dtype=factor.dtype)
    return matmul(factor, _inverse_root(core))


def _inverse_root(matrix: Array) -> Array:
    """R with R·Rᵀ = the inverse of a positive semidefinite matrix, shifted beyond its rounding."""
    identity, info = jnp.eye(len(matrix), dtype=matrix.dtype), jnp.finfo(matrix.dtype)
    shift = 4 * info.eps * jnp.trace(matrix) + info.tiny**0.5
    factor = cholesky((matrix + matrix.T) / 2 + shift * identity)
    return jax.scipy.linalg.solve_triangular(factor, identity, lower=True).T
