"""Maxent on dense or sparse rows of any size, with the Hessian's class blocks as a preconditioner.

Removing a row mostly disturbs a few classes, and the rows in which those compete. So the three
stages here cost in turn a few numbers for each row, a small problem on those classes and rows, and
passes over all of the data. Only `_changes` and the ordinary certificate give bounds.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.rounding import is_double, matmul, norm
from jaxmc.features._by_class import ByClass
from jaxmc.features._dense import Dense
from jaxmc.hessians._class_blocks import ClassBlocks
from jaxmc.hessians._lbfgs import Descent
from jaxmc.loo._ball import Ball, guessed_ball
from jaxmc.loo._lanes import CHUNK, count_lanes, count_threads, in_lanes, on_cpu
from jaxmc.loo._questions import Questions
from jaxmc.loo._stages._base import Pass, Run, Stage
from jaxmc.loo._stages.max_ent import _shared
from jaxmc.loo._stages.max_ent._changes import Change, certify_change, scale_of, tilt
from jaxmc.loo._stages.max_ent._shared import Shared, last_word, seems_done
from jaxmc.problems import Certificate, FlatProblem
from jaxmc.solvers._base import select

# With sparse rows, each further class costs more and helps less.
_CLASSES, _SPARSE_CLASSES = 8, 4
_LEAST_ROWS = 1024
_LOCAL_STEPS = 2
_MAX_STEPS = 60
_PAIRS = 6
_LONGEST_REMEMBERED = 2**17
# An estimate is a close call if its lead is below this share of what the removal changed.
_CLOSE = 0.25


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
        return run.options.estimates and _shared.takes(run)

    def passes(self, run: Run) -> Iterator[Pass]:
        balls, pending = (
            jax.device_get(_estimate(run.problem, _shared.of(run))),
            run.ledger.pending(),
        )

        def of_rows(chunk: Questions, _: int) -> Ball:
            return jax.tree.map(lambda field: field[chunk.scored], balls)

        yield Pass(of_rows, pending, len(pending), count_threads(run.problem))


@jax.jit
def _estimate(problem: FlatProblem, shared: Shared) -> Ball:
    origin = shared.origin
    leverages, curvatures = map(origin.data.arranged, (shared.leverages, shared.curvatures))
    alphas = jax.vmap(origin.alpha, (None, 0))(problem, jnp.arange(problem.num_rows))
    remains = _remains(leverages, curvatures, origin.norms[:, None] ** 2)
    return guessed_ball(origin.scores - jnp.nan_to_num(leverages / remains) * alphas)


def _remains(leverages: Array, curvatures: Array, squares: Array) -> Array:
    """The share of a block's curvature along a row that stays without it: at least that of I."""
    return jnp.maximum(1 - leverages * curvatures, leverages / squares)


class LocalScreen(Stage):
    """Solves for a few classes on a few rows, and certifies that with their scores alone."""

    name = "local_screen"
    refits = False
    guesses = True

    def applies(self, run: Run) -> bool:
        """Its balls are too wide for most scores, and for predictions in float32."""
        proves = np.isinf(run.options.score_tol) and is_double(run.problem.dtype)
        return (proves or run.options.estimates) and _shared.takes(run)

    def passes(self, run: Run) -> Iterator[Pass]:
        problem, pending, shared = run.problem, run.ledger.pending(), _shared.of(run)
        if run.options.estimates:
            rows, estimates = run.questions.scored[pending], run.ledger.estimates(pending)
            changes = np.ptp(estimates - np.asarray(shared.origin.scores)[rows], axis=1)
            if problem.mask is not None:
                estimates = np.where(np.asarray(problem.mask)[rows], estimates, -np.inf)
            pending = pending[np.diff(np.sort(estimates)[:, -2:])[:, 0] < _CLOSE * changes]
        lanes = _count_lanes(
            problem,
            _CLASSES * (4 * problem.num_rows + shared.blocks.inverses.size // problem.num_classes),
            1,
        )
        kernel = functools.partial(_screen_chunk, problem, shared, lanes)
        yield Pass(kernel, pending, max(CHUNK, lanes), count_threads(problem))


@functools.partial(jax.jit, static_argnums=2)
def _screen_chunk(
    problem: FlatProblem, shared: Shared, lanes: int, chunk: Questions, count: Array
) -> Ball:
    def lane(row: Array) -> Ball:
        return _solve_locally(problem, shared, row)[1].ball

    return in_lanes(lane, (chunk.scored,), count, lanes)


def _without_row(
    data: ByClass, blocks: ClassBlocks, x: Array, curvatures: Array
) -> tuple[Callable[[Array], Array], Array]:
    """The blocks' inverse less one row's term, by Sherman and Morrison; and each B_j⁻¹x."""
    copies = data.each_entry(x) * data.each_class(jnp.ones_like(curvatures))
    images = blocks.solve(data, copies)
    remains = _remains(data.over_entries(images, x), curvatures, matmul(x, x))
    gains = jnp.nan_to_num(curvatures / remains)

    def solve(vectors: Array) -> Array:
        extra = data.each_class(gains * data.inner(images, vectors))
        return blocks.solve(data, vectors) + extra * images

    return solve, images


def _solve_locally(problem: FlatProblem, shared: Shared, row: Array) -> tuple[Array, Change]:
    """The change of all parameters, and its certificate."""
    origin, num_rows, precision = shared.origin, problem.num_rows, shared.curvatures.dtype
    data, alpha = origin.data, origin.alpha(problem, row).astype(precision)
    pull = abs(alpha) + matmul(abs(alpha), shared.neighbours)
    wanted = _CLASSES if isinstance(data.rows, Dense) else _SPARSE_CLASSES
    classes = jax.lax.top_k(pull, min(wanted, problem.num_classes))[1]
    some, x = data.classes(classes), data.row(row)
    curvatures, blocks = shared.curvatures[some], shared.blocks.take(data, classes)
    precondition, images = _without_row(data, blocks, x, curvatures[data.entries(row)])

    # The rows that the first class's step moves, weighted by their curvature along all steps.
    moved = data.scores(images[data.classes(slice(1))]).ravel() ** 2
    stakes = data.over_classes(curvatures, alpha[classes] ** 2) * (moved + moved.mean())
    count = min(_CLASSES * num_rows // problem.num_classes, num_rows // 8)
    count = min(max(count, _LEAST_ROWS), num_rows)
    rows = jax.lax.top_k(jnp.nan_to_num(stakes).at[row].set(jnp.inf), count)[1]
    part = data.of_rows(rows)
    shares = data.arranged(origin.by_row[rows[:, None], classes]).astype(precision)
    costs = data.each_entry(problem.without(row).row_costs[rows].astype(precision))
    scale = scale_of(problem).astype(precision)
    first = origin.gradient[some] + data.each_class(alpha[classes]) * data.each_entry(x)

    def step(_: Array, descent: Descent) -> Descent:
        move = descent.move(precondition)
        change = descent.point + move
        shifts = tilt(data, shares, scale * part.scores(change, gathered=True))[0]
        return descent.after(move, first + change + part.combine(costs * shifts))

    start = Descent.at(jnp.zeros_like(first), first, _count_pairs(first, _LOCAL_STEPS))
    descent = jax.lax.fori_loop(0, _LOCAL_STEPS, step, start)
    change = descent.point + descent.move(precondition)
    whole = jnp.zeros_like(origin.gradient).at[some].set(change)
    return whole, certify_change(problem, origin, row, change, classes, rows)


def _count_pairs(vector: Array, wanted: int) -> int:
    """A memory of long vectors costs more than the passes that it saves."""
    return wanted if vector.size <= _LONGEST_REMEMBERED else 0


class BlockRefit(Stage):
    """L-BFGS from the local solution. Each gradient comes from a certificate of the change."""

    name = "block_refit"

    def applies(self, run: Run) -> bool:
        return _shared.takes(run)

    def passes(self, run: Run) -> Iterator[Pass]:
        problem, options, pending = run.problem, run.options, _shared.by_cost(run)
        lanes = _count_lanes(problem, run.full.dual.size + 4 * run.full.params.size, 4)
        limits = options.score_tol, options.max_steps
        kernel = functools.partial(_refit_chunk, problem, run.full, _shared.of(run), lanes, *limits)
        yield Pass(kernel, pending, max(CHUNK // 4, lanes), count_threads(problem))


class _Lane(NamedTuple):
    """`ball` is the certificate with the least hoped error so far."""

    descent: Descent
    ball: Ball
    hoped_error: Array
    steps: Array


@functools.partial(jax.jit, static_argnums=3)
def _refit_chunk(
    problem: FlatProblem,
    full: Certificate,
    shared: Shared,
    lanes: int,
    score_tol: Array,
    max_steps: Array,
    chunk: Questions,
    count: Array,
) -> Ball:
    origin = shared.origin

    def refit(row: Array) -> Ball:
        def unfinished(lane: _Lane) -> Array:
            ended = seems_done(problem, row, lane.ball, lane.hoped_error, score_tol)
            return ~ended & (lane.steps < jnp.minimum(max_steps, _MAX_STEPS))

        def step(lane: _Lane) -> _Lane:
            move = lane.descent.move(shared.precondition)
            gradient, ball, hoped = certify_change(problem, origin, row, lane.descent.point + move)
            fresh = (lane.steps == 0) & helped & jnp.isfinite(hoped)
            ball, hoped = select(hoped < lane.hoped_error, (ball, hoped), lane[1:3])
            return _Lane(lane.descent.after(move, gradient, fresh), ball, hoped, lane.steps + 1)

        change, (gradient, ball, hoped_error) = _solve_locally(problem, shared, row)
        # At a large C the local steps can overshoot, and then the full solution is nearer.
        first = origin.gradient_without(problem, row)
        helped = hoped_error < norm(first) * problem.reach[row] / 2
        change, gradient = jnp.where(helped, change, 0), jnp.where(helped, gradient, first)
        descent = Descent.at(change, gradient, _count_pairs(change, _PAIRS))
        start = _Lane(descent, ball, hoped_error, jnp.int32(0))
        lane = jax.lax.while_loop(unfinished, step, start)
        return last_word(problem, full, origin, row, lane.descent.point, lane.ball, score_tol)

    return in_lanes(refit, (chunk.scored,), count, lanes)
