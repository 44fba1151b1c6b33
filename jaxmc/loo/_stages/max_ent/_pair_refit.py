"""Maxent refits on dense rows with many classes, by way of a model that is cheap to evaluate.

A row's probabilities are tiny for all but a few classes. The model keeps, for each class, the rows
in which that class has most curvature, and counts the others by the moments of all rows. A round
takes some L-BFGS steps on the model, for all lanes in one product. Then one pass over the data
certifies each lane, and corrects the model's gradient for the next round.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import matmul
from jaxmc._numerics.serial import when
from jaxmc.features._dense import Dense
from jaxmc.hessians._lbfgs import Descent
from jaxmc.loo._ball import Ball, guessed_ball
from jaxmc.loo._lanes import count_lanes, count_threads, on_cpu
from jaxmc.loo._questions import Questions
from jaxmc.loo._stages._base import Pass, Run, Stage
from jaxmc.loo._stages.max_ent import _shared
from jaxmc.loo._stages.max_ent._changes import certify_change, scale_of
from jaxmc.loo._stages.max_ent._shared import Shared, last_word, seems_done
from jaxmc.problems import Certificate, FlatProblem
from jaxmc.solvers._base import select

# The model has this many pairs for each row. It pays if that leaves out most classes, and if it
# holds most of the curvature.
_PAIRS_PER_ROW = 8
_LEAST_CLASSES = 32
_LEAST_HELD = 0.8
_MAX_ENTRIES = 2**28
_LANES = 32
_FIRST_STEPS, _LATER_STEPS, _ROUNDS, _MEMORY = 6, 4, 5, 4


class _Model(NamedTuple):
    """Each class lists m rows."""

    rows: Array
    """(c, m)."""
    x: Array
    """(c, m, d)."""
    shares: Array
    costs: Array
    rests: Array
    """(c,): the trace of the curvature of the other rows."""
    moments: Array
    """Of all rows, with a trace of 1."""
    held: Array
    """The listed share of all curvature."""

    def gradient(self, problem: FlatProblem, row: Array, change: Array) -> Array:
        """Of F without the row at W + Δ, less that at W."""
        logits = scale_of(problem).astype(change.dtype) * matmul(self.x, change[..., None])[..., 0]
        rises = self.shares * jnp.expm1(logits)
        growths = jax.ops.segment_sum(rises.ravel(), self.rows.ravel(), problem.num_rows)[self.rows]
        shifts = jnp.where(self.rows == row, 0, (rises - self.shares * growths) / (1 + growths))
        listed = matmul((self.costs * shifts)[:, None], self.x)[:, 0]
        return change + listed + self.rests[:, None] * matmul(change, self.moments)


@jax.jit
def _make_model(problem: FlatProblem, shared: Shared) -> _Model:
    features, precision = shared.origin.data.rows, shared.curvatures.dtype
    assert isinstance(features, Dense)
    traces = shared.curvatures * features.norms**2
    count = min(-(-_PAIRS_PER_ROW * problem.num_rows // problem.num_classes), problem.num_rows)
    sizes, rows = jax.lax.top_k(traces, count)
    return _Model(
        rows=rows,
        x=features.x[rows],
        shares=jnp.take_along_axis(shared.origin.shares, rows, 1).astype(precision),
        costs=problem.row_costs[rows].astype(precision),
        rests=jnp.maximum(traces.sum(1) - sizes.sum(1), 0),
        moments=matmul(features.transpose, features.x) / (features.norms**2).sum(),
        held=sizes.sum() / traces.sum(),
    )


class PairRefit(Stage):
    name = "pair_refit"

    def applies(self, run: Run) -> bool:
        problem = run.problem
        if not (_shared.takes(run) and isinstance(problem.features, Dense)):
            return False
        many = problem.num_classes >= _LEAST_CLASSES and run.ledger.is_open.sum() >= _LANES / 4
        return many and _PAIRS_PER_ROW * problem.features.x.size <= _MAX_ENTRIES

    def passes(self, run: Run) -> Iterator[Pass]:
        problem, shared, options = run.problem, _shared.of(run), run.options
        model = _make_model(problem, shared)
        if not model.held >= _LEAST_HELD:
            return
        entries = 16 * (run.full.params.size + model.rows.size)
        lanes = (
            max(min(_LANES, 2**27 // entries), 1)
            if on_cpu(problem)
            else count_lanes(problem, entries)
        )
        limits = options.score_tol, options.max_steps
        kernel = functools.partial(_refit_chunk, problem, run.full, shared, model, *limits)
        yield Pass(kernel, _shared.by_cost(run), lanes, count_threads(problem))


class _Lane(NamedTuple):
    """`ball` is the certificate with the least hoped error so far, and `change` its Δ."""

    change: Array
    gradient: Array
    """The last that a pass found."""
    ball: Ball
    hoped_error: Array
    done: Array


@jax.jit
def _refit_chunk(
    problem: FlatProblem,
    full: Certificate,
    shared: Shared,
    model: _Model,
    score_tol: Array,
    max_steps: Array,
    chunk: Questions,
    count: Array,
) -> Ball:
    origin, rows = shared.origin, chunk.scored

    def step(row: Array, descent: Descent, offset: Array) -> Descent:
        move = descent.move(shared.precondition)
        return descent.after(move, offset + model.gradient(problem, row, descent.point + move))

    def judge(inputs: tuple[Array, Array, _Lane]) -> _Lane:
        row, change, lane = inputs

        def certify(lane: _Lane) -> _Lane:
            gradient, ball, hoped = certify_change(problem, origin, row, change)
            tried = _Lane(
                change, gradient, ball, hoped, seems_done(problem, row, ball, hoped, score_tol)
            )
            # A round without progress leaves the row to a later stage.
            return select(hoped < lane.hoped_error, tried, lane._replace(done=jnp.array(True)))

        return when(~lane.done, certify, lane)

    def one_round(state: tuple[Array, Descent, Array, _Lane]) -> tuple[Any, ...]:
        rounds, descents, offsets, lanes = state
        steps = jnp.where(rounds == 0, _FIRST_STEPS, _LATER_STEPS)
        descents = jax.lax.fori_loop(
            0, steps, lambda _, descents: jax.vmap(step)(rows, descents, offsets), descents
        )
        lanes = jax.lax.map(judge, (rows, descents.point, lanes))
        offsets += lanes.gradient - descents.gradient
        return rounds + 1, descents._replace(gradient=lanes.gradient), offsets, lanes

    def finish(inputs: tuple[Array, _Lane, Array]) -> Ball:
        row, lane, real = inputs
        near = real & seems_done(problem, row, lane.ball, lane.hoped_error, score_tol)
        closing = functools.partial(last_word, problem, full, origin, row, lane.change)
        return when(near, lambda ball: closing(ball, score_tol), lane.ball)

    firsts = jax.vmap(origin.gradient_without, (None, 0))(problem, rows)
    zeros, unknown = jnp.zeros_like(firsts), guessed_ball(origin.scores[rows])
    descents = jax.vmap(functools.partial(Descent.at, pairs=_MEMORY))(zeros, firsts)
    real = jnp.arange(len(rows)) < count
    lanes = _Lane(zeros, firsts, unknown, unknown.distance_error, ~real)
    lanes = jax.lax.while_loop(
        lambda state: (state[0] < jnp.minimum(max_steps, _ROUNDS)) & ~state[3].done.all(),
        one_round,
        (jnp.int32(0), descents, firsts, lanes),
    )[3]
    return jax.lax.map(finish, (rows, lanes, real))
