"""Maxent on dense or sparse rows of any size, with the Hessian's class blocks as a preconditioner.

Removing a row mostly disturbs a few classes, and the rows in which those compete. So the three
stages here cost in turn a few numbers for each row, a small problem on those classes and rows, and
passes over all of the data. Only `_changes` and the ordinary certificate give bounds.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxmc._numerics.rounding import is_double, matmul
from jaxmc._numerics.serial import when
from jaxmc.features import _by_class
from jaxmc.features._by_class import Rows
from jaxmc.features._dense import Dense
from jaxmc.hessians import _dense
from jaxmc.hessians._class_blocks import ClassBlocks
from jaxmc.hessians._lbfgs import Descent
from jaxmc.loo._ball import Ball, certified_ball, guessed_ball, meets_need
from jaxmc.loo._lanes import CHUNK, count_lanes, count_threads, in_lanes, on_cpu
from jaxmc.loo._questions import Questions
from jaxmc.loo._stages._base import Pass, Run, Stage
from jaxmc.loo._stages.max_ent._changes import Change, Origin, certify_change, scale_of, tilt
from jaxmc.losses import MaxEnt
from jaxmc.problems import Certificate, FlatProblem
from jaxmc.solvers._base import select

_CLASSES = 8
_LEAST_ROWS = 1024
_LOCAL_STEPS = 2
_MAX_STEPS = 60
# Below this tolerance on scores, float32 products would stall short of it.
_LEAST_SINGLE_TOL = 5e-4
# An estimate is a close call if its lead is below this share of what the removal changed.
_CLOSE = 0.25


class _Shared(NamedTuple):
    origin: Origin
    blocks: ClassBlocks
    curvatures: Array
    """(c, n): τ·w_i·p_ij(1 - p_ij)."""
    neighbours: Array
    """(c, c): the share of each class's probability that it holds beside each other."""


@functools.partial(jax.jit, static_argnums=2)
def _set_up(problem: FlatProblem, full: Certificate, precision: DTypeLike) -> _Shared:
    origin = Origin.of(problem, full, precision)
    weighted = problem.row_costs * origin.shares
    curvatures = (scale_of(problem) * weighted * (1 - origin.shares)).astype(precision)
    together = matmul(weighted.astype(precision), origin.shares.T.astype(precision))
    neighbours = together / (together.sum(1, keepdims=True) + jnp.finfo(precision).tiny)
    return _Shared(origin, ClassBlocks.of(origin.rows, curvatures), curvatures, neighbours)


def _in_single(problem: FlatProblem, full: Certificate) -> _Shared:
    return _set_up(problem, full, np.float32)


def _in_own_precision(problem: FlatProblem, full: Certificate) -> _Shared:
    return _set_up(problem, full, problem.dtype)


def _shared(run: Run) -> _Shared:
    tight = run.options.score_tol < _LEAST_SINGLE_TOL
    return run.shared(_in_own_precision if tight else _in_single)


def _takes(run: Run) -> bool:
    """A Hessian that can be stored gives better steps, and needs fewer passes."""
    problem = run.problem
    return (
        run.is_plain(MaxEnt)
        and isinstance(problem.features, Rows)
        and not _dense.can_store(problem)
    )


def _count_lanes(problem: FlatProblem, entries: int, on_a_cpu: int) -> int:
    """Sparse lanes would only take turns on a CPU. Dense ones share each reading of the rows."""
    if not on_cpu(problem):
        return count_lanes(problem, entries)
    fitting = max(min(2**24 // entries, on_a_cpu), 1) if isinstance(problem.features, Dense) else 1
    return 1 << fitting.bit_length() - 1


class BlockEstimate(Stage):
    """One Newton step with the blocks alone."""

    name = "block_estimate"
    refits = False
    guesses = True

    def applies(self, run: Run) -> bool:
        return run.options.estimates and _takes(run)

    def passes(self, run: Run) -> Iterator[Pass]:
        balls, pending = jax.device_get(_estimate(run.problem, _shared(run))), run.ledger.pending()

        def of_rows(chunk: Questions, _: int) -> Ball:
            return jax.tree.map(lambda field: field[chunk.scored], balls)

        yield Pass(of_rows, pending, len(pending), count_threads(run.problem))


@jax.jit
def _estimate(problem: FlatProblem, shared: _Shared) -> Ball:
    origin, leverages = shared.origin, shared.blocks.leverages
    alphas = jax.vmap(origin.alpha, (None, 0))(problem, jnp.arange(problem.num_rows))
    # The row's own curvature leaves with it. Without any, the leverage would be ‖x‖².
    remains = jnp.maximum(1 - leverages * shared.curvatures, leverages / origin.norms**2)
    return guessed_ball(origin.scores - jnp.nan_to_num(leverages / remains).T * alphas)


class LocalScreen(Stage):
    """Solves for a few classes on a few rows, and certifies that with their scores alone."""

    name = "local_screen"
    refits = False
    guesses = True

    def applies(self, run: Run) -> bool:
        """Its balls are too wide for most scores, and for predictions in float32."""
        proves = np.isinf(run.options.score_tol) and is_double(run.problem.dtype)
        return (proves or run.options.estimates) and _takes(run)

    def passes(self, run: Run) -> Iterator[Pass]:
        problem, pending, shared = run.problem, run.ledger.pending(), _shared(run)
        if run.options.estimates:
            rows, estimates = run.questions.scored[pending], run.ledger.estimates(pending)
            changes = np.ptp(estimates - np.asarray(shared.origin.scores)[rows], axis=1)
            if problem.mask is not None:
                estimates = np.where(np.asarray(problem.mask)[rows], estimates, -np.inf)
            pending = pending[np.diff(np.sort(estimates)[:, -2:])[:, 0] < _CLOSE * changes]
        lanes = _count_lanes(
            problem,
            _CLASSES * (4 * problem.num_rows + math.prod(shared.blocks.inverses.shape[1:])),
            1,
        )
        kernel = functools.partial(_screen_chunk, problem, shared, lanes)
        yield Pass(kernel, pending, max(CHUNK, lanes), count_threads(problem))


@functools.partial(jax.jit, static_argnums=2)
def _screen_chunk(
    problem: FlatProblem, shared: _Shared, lanes: int, chunk: Questions, count: Array
) -> Ball:
    def lane(row: Array) -> Ball:
        return _solve_locally(problem, shared, row)[1].ball

    return in_lanes(lane, (chunk.scored,), count, lanes)


def _without_row(
    blocks: ClassBlocks, x: Array, curvatures: Array
) -> tuple[Callable[[Array], Array], Array]:
    """The blocks' inverse less one row's term, by Sherman and Morrison; and each B_j⁻¹x."""
    images = blocks.solve(jnp.broadcast_to(x, (len(curvatures), len(x))))
    leverages = (images * x).sum(1)
    remains = jnp.maximum(1 - curvatures * leverages, leverages / (x * x).sum())
    gains = jnp.nan_to_num(curvatures / remains)[:, None]

    def solve(vectors: Array) -> Array:
        return blocks.solve(vectors) + gains * images * (images * vectors).sum(1, keepdims=True)

    return solve, images


def _solve_locally(problem: FlatProblem, shared: _Shared, row: Array) -> tuple[Array, Change]:
    """The (c, d) change of the parameters, and its certificate."""
    origin, num_rows, precision = shared.origin, problem.num_rows, shared.curvatures.dtype
    alpha, x = origin.alpha(problem, row).astype(precision), _by_class.row_vector(origin.rows, row)
    pull = abs(alpha) + matmul(abs(alpha), shared.neighbours)
    classes = jax.lax.top_k(pull, min(_CLASSES, problem.num_classes))[1]
    curvatures = shared.curvatures[classes]
    precondition, images = _without_row(shared.blocks.take(classes), x, curvatures[:, row])

    # The rows that the first class's step moves, weighted by their curvature along all steps.
    moved = _by_class.scores(origin.rows, images[:1])[0] ** 2
    stakes = jnp.nan_to_num(matmul(alpha[classes] ** 2, curvatures) * (moved + moved.mean()))
    count = np.clip(_CLASSES * num_rows // problem.num_classes, 0, num_rows // 8)
    rows = jax.lax.top_k(stakes.at[row].set(jnp.inf), min(max(int(count), _LEAST_ROWS), num_rows))[
        1
    ]
    part, shares = origin.rows.take(rows), origin.shares[classes][:, rows].astype(precision)
    costs = problem.without(row).row_costs[rows].astype(precision)
    scale = scale_of(problem).astype(precision)
    first = origin.gradient[classes] + alpha[classes, None] * x

    def step(_: Array, descent: Descent) -> Descent:
        move = descent.move(precondition)
        change = descent.point + move
        shifts = tilt(shares, scale * _by_class.scores_of_taken(part, change))[0]
        return descent.after(move, first + change + _by_class.combine(part, costs * shifts))

    start = Descent.at(jnp.zeros_like(first), first, _LOCAL_STEPS)
    descent = jax.lax.fori_loop(0, _LOCAL_STEPS, step, start)
    change = descent.point + descent.move(precondition)
    whole = jnp.zeros_like(origin.gradient).at[classes].set(change)
    return whole, certify_change(problem, origin, row, change, classes, rows)


class BlockRefit(Stage):
    """L-BFGS from the local solution. Each gradient comes from a certificate of the change."""

    name = "block_refit"

    def applies(self, run: Run) -> bool:
        return _takes(run)

    def passes(self, run: Run) -> Iterator[Pass]:
        problem, options, pending = run.problem, run.options, run.ledger.pending()
        lanes = _count_lanes(problem, run.full.dual.size + 4 * run.full.params.size, 4)
        if not run.ledger.hurried:
            pending = pending[np.argsort(run.ledger.cost(pending), kind="stable")]
        limits = options.score_tol, options.max_steps
        kernel = functools.partial(_refit_chunk, problem, run.full, _shared(run), lanes, *limits)
        yield Pass(kernel, pending, max(CHUNK // 4, lanes), count_threads(problem))


class _Lane(NamedTuple):
    descent: Descent
    change: Array
    """The Δ that has the least hoped error, and `ball` its certificate."""
    ball: Ball
    hoped_error: Array
    steps: Array


@functools.partial(jax.jit, static_argnums=3)
def _refit_chunk(
    problem: FlatProblem,
    full: Certificate,
    shared: _Shared,
    lanes: int,
    score_tol: Array,
    max_steps: Array,
    chunk: Questions,
    count: Array,
) -> Ball:
    origin = shared.origin
    pairs = 6 if origin.gradient.size < 2**18 else 2

    def refit(row: Array) -> Ball:
        x = _by_class.row_vector(origin.rows, row)
        solve = _without_row(shared.blocks, x, shared.curvatures[:, row])[0]

        def precondition(vectors: Array) -> Array:
            # Along the mean over the classes the Hessian is the identity.
            solved = solve(vectors - vectors.mean(0))
            return solved + (vectors - solved).mean(0)

        def unfinished(lane: _Lane) -> Array:
            # With room to spare, rounding is all that keeps the ball from meeting the need.
            hoped = lane.ball.reading._replace(score_error=1.5 * lane.hoped_error)
            met = meets_need(problem, row, lane.ball.reading, score_tol)
            met |= meets_need(problem, row, hoped, score_tol)
            return ~met & (lane.steps < jnp.minimum(max_steps, _MAX_STEPS))

        def step(lane: _Lane) -> _Lane:
            move = lane.descent.move(precondition)
            change = lane.descent.point + move
            gradient, ball, hoped_error = certify_change(problem, origin, row, change)
            # The local gradient left rows out, so it makes no pair with this one.
            fresh = Descent.at(change, gradient, pairs)
            restarts = (lane.steps == 0) & helped & jnp.isfinite(hoped_error)
            descent = select(restarts, fresh, lane.descent.after(move, gradient))
            tried = _Lane(descent, change, ball, hoped_error, lane.steps + 1)
            better = hoped_error < lane.hoped_error
            return select(better, tried, lane._replace(descent=descent, steps=tried.steps))

        def certify(ball: Ball) -> Ball:
            certificate = problem.without(row).certify(full.params + lane.change.T, full.dual)
            exact = certified_ball(problem, full, row, certificate)
            return select(exact.reading.score_error < ball.reading.score_error, exact, ball)

        change, (gradient, ball, hoped_error) = _solve_locally(problem, shared, row)
        # At a large C the local steps can overshoot, and then the full solution is nearer.
        first = origin.gradient + origin.alpha(problem, row).astype(x.dtype)[:, None] * x
        helped = (gradient**2).sum() < (first**2).sum()
        point = select(helped, (change, gradient), (jnp.zeros_like(first), first))
        start = _Lane(
            Descent.at(point[0], point[1], pairs), change, ball, hoped_error, jnp.int32(0)
        )
        lane = jax.lax.while_loop(unfinished, step, start)
        return when(~meets_need(problem, row, lane.ball.reading, score_tol), certify, lane.ball)

    return in_lanes(refit, (chunk.scored,), count, lanes)
