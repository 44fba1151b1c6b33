"""Proposals for maxent refits: steps with the full Hessian less the removed row, in float32.

All lanes share each matrix product, and the rows run along the last axis. Nothing here is a bound.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.linalg import geometric_series
from jaxmc._numerics.rounding import matmul
from jaxmc.hessians._dense import dense
from jaxmc.losses import MaxEnt
from jaxmc.losses._base import is_label
from jaxmc.problems import Certificate, FlatProblem

_MAX_STEPS = 8


def chord_steps(
    problem: FlatProblem,
    full: Certificate,
    inverse: Array,
    rows: Array,
    own: Array,
    score_tol: Array,
    max_steps: Array,
) -> Array:
    """(lanes, c, d), in float32: the move from the full solution towards the one without each row.

    `inverse` is H⁻¹, and `own` has each row's (c, c) term of H.
    """
    assert isinstance(problem.loss, MaxEnt)
    (width, classes), lanes, features = problem.params_shape, len(rows), dense(problem)
    at_label = is_label(problem.labels, classes)
    start = jnp.where(at_label, abs(1 - full.dual.sum(1, keepdims=True)), full.dual).T
    alpha = problem.take(rows).coefficients(full.dual[rows])
    first = full.residual.T + alpha[:, :, None] * features.x[rows][:, None]
    costs = jax.vmap(lambda row: problem.without(row).row_costs)(rows)
    given = features.x, features.transpose, start, first, costs, inverse, own, problem.loss.scale
    x, transpose, start, first, costs, inverse, own, scale = (
        jnp.asarray(array, jnp.float32) for array in given
    )

    # Woodbury's H_k⁻¹ = H⁻¹ + columnsᵀ·core·columns.
    columns = matmul(x[rows], inverse.reshape(classes, width, -1)).swapaxes(0, 1)
    block = matmul(columns.reshape(lanes, -1, width), x[rows][:, :, None])
    core = geometric_series(matmul(own, block.reshape(own.shape)), own, 8)

    def solve(gradients: Array) -> Array:
        flat = gradients.reshape(lanes, -1)
        amounts = matmul(core, matmul(columns, flat[:, :, None]))
        correction = matmul(amounts.swapaxes(1, 2), columns)[:, 0]
        return (matmul(flat, inverse) + correction).reshape(gradients.shape)

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        moves, sizes, count = state
        changes = matmul(scale * moves.reshape(-1, width), transpose).reshape(lanes, classes, -1)
        terms = start * jnp.exp(changes)
        totals = sum((terms[:, j] for j in range(1, classes)), terms[:, 0])
        shifts = terms * (costs / totals)[:, None] - start * costs[:, None]
        pulls = matmul(shifts.reshape(lanes * classes, -1), x).reshape(moves.shape)
        gradients = first + moves + pulls
        new_sizes = jnp.sqrt((gradients**2).sum((1, 2)))
        # A lane that does not contract stays, for L-BFGS to take over.
        moves -= jnp.where((new_sizes < sizes)[:, None, None], solve(gradients), 0)
        return moves, jnp.where(new_sizes < sizes, new_sizes, 0), count + 1

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        # The ball's radius is half the gradient, and a step leaves about a fifth of that.
        far = (state[1] * problem.reach[rows] > 10 * score_tol).any()
        return far & (state[2] < jnp.minimum(max_steps, _MAX_STEPS))

    state = -solve(first), jnp.full(lanes, jnp.inf, jnp.float32), jnp.int32(1)
    moves = jax.lax.while_loop(unfinished, step, state)[0]
    return jnp.where(jnp.isfinite(moves), moves, 0)
