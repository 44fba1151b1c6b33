"""Fast refits for maxent: L-BFGS, preconditioned by the full Hessian less the removed row.

This only proposes iterates. Each gradient comes from their certificate.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import matmul
from jaxmc.hessians import _dense
from jaxmc.loo._ball import Ball, certified_ball, meets_need
from jaxmc.loo._job import Job
from jaxmc.loo._lanes import (
    CHUNK,
    count_lanes,
    count_threads,
    each_lane,
    in_batches,
    in_chunks,
    on_cpu,
)
from jaxmc.loo._stages._newton_screen import Metric, own_curvature
from jaxmc.problems import Certificate, FlatProblem
from jaxmc.solvers._base import select

_MEMORY = 6
# Rows that need more steps than this are better served by Newton's method.
_MAX_STEPS = 100


def refit_rows(job: Job, metric: Metric) -> None:
    """Refits the pending rows."""
    problem, full = job.problem, job.full
    lanes = _count_lanes(problem)
    kernel = functools.partial(
        _refit_chunk, problem, full, metric, job.score_tol, job.max_steps, lanes
    )
    for rows, balls in in_chunks(kernel, job.pending(), max(CHUNK, lanes), count_threads(problem)):
        job.record(rows, balls, refitted=True)


def _count_lanes(problem: FlatProblem) -> int:
    """Lanes share the dispatch of operations and each reading of H⁻¹, but wait for the slowest.
    On a CPU that is a loss once the pass over the rows is most of a step."""
    (width, classes), num_rows = problem.params_shape, problem.num_rows
    if on_cpu(problem) and num_rows * classes >= max(2**13, (width * classes) ** 2 // 32):
        return 1
    return count_lanes(problem, (num_rows + width * classes) * classes)


@functools.partial(jax.jit, static_argnames="lanes")
def _refit_chunk(
    problem: FlatProblem,
    full: Certificate,
    metric: Metric,
    score_tol: Array,
    max_steps: Array,
    lanes: int,
    rows: Array,
    num_real: Array,
) -> Ball:
    def batch(_: None, rows: Array) -> tuple[None, Ball]:
        return None, _refit_lanes(problem, full, metric, rows, score_tol, max_steps)

    return in_batches(batch, None, rows, num_real, lanes)


class _Lane(NamedTuple):
    """One refit. Vectors are laid out as the Hessian is."""

    params: Array
    gradient: Array
    length: Array
    moves: Array
    """(memory, d·c), newest first."""
    changes: Array
    """The changes of the gradient over `moves`."""
    ball: Ball
    done: Array


def _refit_lanes(
    problem: FlatProblem,
    full: Certificate,
    metric: Metric,
    rows: Array,
    score_tol: Array,
    max_steps: Array,
) -> Ball:
    (width, classes), dtype = problem.params_shape, problem.dtype
    part = problem.take(rows)
    own = jnp.moveaxis(_dense.laplacian(own_curvature(problem, full, rows), classes), -1, 0)

    def begin(row: Array, x: Array, alpha: Array, own: Array) -> tuple[_Lane, Array, Array]:
        """The lane, and the factors of Woodbury's H_k⁻¹ = H⁻¹ + columns·core·columnsᵀ."""
        columns = matmul(metric.inverse.reshape(-1, width), x).reshape(-1, classes)
        block = matmul(x, columns.reshape(classes, width, classes))
        core = _geometric_series(matmul(own, block), own)
        unknown = certified_ball(problem, full, row, full)._replace(
            score_error=jnp.array(jnp.inf, dtype), final=jnp.array(False)
        )
        history = jnp.zeros((_MEMORY, width * classes), dtype)
        gradient = (full.residual.T + alpha[:, None] * x).ravel()
        one = jnp.ones((), dtype)
        lane = _Lane(full.params.T.ravel(), gradient, one, history, history, unknown, unknown.final)
        return lane, columns, core

    def step(lane: _Lane, row: Array, columns: Array, core: Array) -> _Lane:
        vector, weights = _peel(lane)
        vector = matmul(vector, metric.inverse) + matmul(
            columns, matmul(core, matmul(vector, columns))
        )
        move = -lane.length * _restore(lane, vector, weights)
        params = lane.params + move
        found = problem.without(row).certify(params.reshape(classes, width).T, full.dual)
        ball = certified_ball(problem, full, row, found)
        met = meets_need(problem, row, ball.scores, ball.score_error, score_tol)

        gradient = found.residual.T.ravel()
        before, after = (lane.gradient * move).sum(), (gradient * move).sum()
        accepted = lane._replace(
            params=params,
            gradient=gradient,
            length=jnp.ones_like(lane.length),
            moves=jnp.concatenate([move[None], lane.moves[:-1]]),
            changes=jnp.concatenate([(gradient - lane.gradient)[None], lane.changes[:-1]]),
        )
        shortened = lane._replace(length=lane.length * jnp.fmax(before / (before - after), 0.1))
        keep = lane.done | ~(met | (ball.score_error < lane.ball.score_error))
        return select(after <= -0.5 * before, accepted, shortened)._replace(
            ball=select(keep, lane.ball, ball), done=lane.done | met | ball.final
        )

    alpha = part.coefficients(full.dual[rows])
    lanes, columns, core = each_lane(begin)(rows, _dense.dense(part).x, alpha, own)
    _, lanes = jax.lax.while_loop(
        lambda state: (state[0] < jnp.minimum(max_steps, _MAX_STEPS)) & ~state[1].done.all(),
        lambda state: (state[0] + 1, each_lane(step)(state[1], rows, columns, core)),
        (0, lanes),
    )
    return lanes.ball


def _geometric_series(ratio: Array, first: Array) -> Array:
    """(I - ratio)⁻¹·first, from 256 terms. `count_threads` says why LAPACK is avoided."""

    def double(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        total, power = state
        return total + matmul(power, total), matmul(power, power)

    return jax.lax.fori_loop(0, 8, double, (first, ratio))[0]


def _inverse_curvatures(lane: _Lane) -> Array:
    products = (lane.moves * lane.changes).sum(1)
    return jnp.where(products > 0, 1 / products, 0)


def _peel(lane: _Lane) -> tuple[Array, Array]:
    """The first of L-BFGS's two loops. optax's version takes no preconditioner."""

    def step(vector: Array, past: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        move, change, inverse = past
        weight = inverse * (move * vector).sum()
        return vector - weight * change, weight

    return jax.lax.scan(step, lane.gradient, (lane.moves, lane.changes, _inverse_curvatures(lane)))


def _restore(lane: _Lane, vector: Array, weights: Array) -> Array:
    """The second loop."""

    def step(vector: Array, past: tuple[Array, ...]) -> tuple[Array, None]:
        move, change, inverse, weight = past
        return vector + (weight - inverse * (change * vector).sum()) * move, None

    past = (lane.moves, lane.changes, _inverse_curvatures(lane), weights)
    return jax.lax.scan(step, vector, past, reverse=True)[0]
