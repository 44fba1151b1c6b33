"""Fast refits for maxent: L-BFGS, preconditioned by the full Hessian less the removed row.

This only proposes iterates. Each gradient comes from their certificate, so where a certificate is
much dearer than a float32 pass, chord steps are tried first.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.linalg import geometric_series
from jaxmc._numerics.rounding import matmul
from jaxmc.hessians import _dense
from jaxmc.hessians._lbfgs import Descent
from jaxmc.loo._ball import Ball, certified_ball, meets_need
from jaxmc.loo._lanes import (
    CHUNK,
    count_lanes,
    count_threads,
    each_lane,
    in_batches,
    in_lanes,
    on_cpu,
)
from jaxmc.loo._questions import Questions
from jaxmc.loo._stages._base import Pass, Run, Stage
from jaxmc.loo._stages.max_ent._changes import Origin, certify_change
from jaxmc.loo._stages.max_ent._chords import chord_steps
from jaxmc.loo._stages.max_ent._newton_screen import Metric, make_metric, own_curvature
from jaxmc.losses import MaxEnt
from jaxmc.problems import Certificate, FlatProblem
from jaxmc.solvers._base import select

_MEMORY = 6
# Rows that need more steps than this are better served by Newton's method.
_MAX_STEPS = 100
# The sizes of n·c at which chord steps pay: they are worth compiling, and lanes stay in the cache.
_CHORD_SCORES = range(2**13, 2**16)
_CHORD_LANES = 16
_LEAST_CHORD_TOL = 1e-3


class QuasiNewton(Stage):
    name = "quasi_newton"

    def applies(self, run: Run) -> bool:
        return run.is_plain(MaxEnt) and _dense.can_store(run.problem)

    def passes(self, run: Run) -> Iterator[Pass]:
        problem, lanes, (_, score_tol, max_steps, *_) = (
            run.problem,
            _count_lanes(run.problem),
            run.options,
        )
        shared = problem, run.full, run.shared(make_metric), score_tol, max_steps
        loose = _LEAST_CHORD_TOL <= score_tol < np.inf
        if loose and run.full.dual.size in _CHORD_SCORES and on_cpu(problem):
            kernel = functools.partial(_chord_chunk, *shared, run.shared(_origin))
            yield Pass(kernel, run.ledger.pending(), CHUNK, count_threads(problem))
        kernel = functools.partial(_refit_chunk, *shared, lanes)
        yield Pass(kernel, run.ledger.pending(), max(CHUNK, lanes), count_threads(problem))


def _count_lanes(problem: FlatProblem) -> int:
    """Lanes share the dispatch of operations and each reading of H⁻¹, but wait for the slowest.
    On a CPU that is a loss once the pass over the rows is most of a step."""
    (width, classes), num_rows = problem.params_shape, problem.num_rows
    if on_cpu(problem) and num_rows * classes >= max(2**13, (width * classes) ** 2 // 32):
        return 1
    return count_lanes(problem, (num_rows + width * classes) * classes)


@jax.jit
def _origin(problem: FlatProblem, full: Certificate) -> Origin:
    return Origin.of(problem, full, jnp.float32)


@jax.jit
def _chord_chunk(
    problem: FlatProblem,
    full: Certificate,
    metric: Metric,
    score_tol: Array,
    max_steps: Array,
    origin: Origin,
    chunk: Questions,
    num_real: Array,
) -> Ball:
    """One certificate for each row, at the end of some cheap steps."""

    def propose(_: None, rows: Array) -> tuple[None, Array]:
        own = _dense.laplacian(own_curvature(problem, full, rows), problem.num_classes)
        own = jnp.moveaxis(own, -1, 0)
        return None, chord_steps(problem, full, metric.inverse, rows, own, score_tol, max_steps)

    def certify(row: Array, move: Array) -> Ball:
        return certify_change(problem, origin, row, move).ball

    moves = in_batches(propose, None, chunk.scored, num_real, _CHORD_LANES)
    return in_lanes(certify, (chunk.scored, moves), num_real, 1)


@functools.partial(jax.jit, static_argnames="lanes")
def _refit_chunk(
    problem: FlatProblem,
    full: Certificate,
    metric: Metric,
    score_tol: Array,
    max_steps: Array,
    lanes: int,
    chunk: Questions,
    num_real: Array,
) -> Ball:
    def batch(_: None, rows: Array) -> tuple[None, Ball]:
        return None, _refit_lanes(problem, full, metric, rows, score_tol, max_steps)

    return in_batches(batch, None, chunk.scored, num_real, lanes)


class _Lane(NamedTuple):
    """One refit. Vectors are laid out as the Hessian is."""

    descent: Descent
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
        core = geometric_series(matmul(own, block), own, 8)
        unknown = certified_ball(problem, full, row, full)
        reading = unknown.reading._replace(score_error=jnp.array(jnp.inf, dtype))
        unknown = unknown._replace(reading=reading, final=jnp.array(False))
        gradient = (full.residual.T + alpha[:, None] * x).ravel()
        lane = _Lane(Descent.at(full.params.T.ravel(), gradient, _MEMORY), unknown, unknown.final)
        return lane, columns, core

    def step(lane: _Lane, row: Array, columns: Array, core: Array) -> _Lane:
        def precondition(vector: Array) -> Array:
            correction = matmul(columns, matmul(core, matmul(vector, columns)))
            return matmul(vector, metric.inverse) + correction

        move = lane.descent.move(precondition)
        params = lane.descent.point + move
        certificate = problem.without(row).certify(params.reshape(classes, width).T, full.dual)
        ball = certified_ball(problem, full, row, certificate)
        met = meets_need(problem, row, ball.reading, score_tol)

        keep = lane.done | ~(met | (ball.reading.score_error < lane.ball.reading.score_error))
        descent = lane.descent.after(move, certificate.residual.T.ravel())
        return _Lane(descent, select(keep, lane.ball, ball), lane.done | met | ball.final)

    alpha = part.coefficients(full.dual[rows])
    lanes, columns, core = each_lane(begin)(rows, _dense.dense(part).x, alpha, own)
    _, lanes = jax.lax.while_loop(
        lambda state: (state[0] < jnp.minimum(max_steps, _MAX_STEPS)) & ~state[1].done.all(),
        lambda state: (state[0] + 1, each_lane(step)(state[1], rows, columns, core)),
        (0, lanes),
    )
    return lanes.ball
