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
from jax.typing import DTypeLike

from jaxmc._numerics.rounding import is_double, matmul, norm
from jaxmc._numerics.serial import when
from jaxmc.features._by_class import ByClass, Rows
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
_PAIRS = 6
_LONGEST_REMEMBERED = 2**17
# Below this tolerance on scores, float32 products would stall short of it.
_LEAST_SINGLE_TOL = 5e-4
# An estimate is a close call if its lead is below this share of what the removal changed.
_CLOSE = 0.25


class _Shared(NamedTuple):
    origin: Origin
    blocks: ClassBlocks
    curvatures: Array
    """τ·w_i·p_ij(1 - p_ij)."""
    leverages: Array
    neighbours: Array
    """(c, c): the share of each class's probability that it holds beside each other."""


@functools.partial(jax.jit, static_argnums=2)
def _set_up(problem: FlatProblem, full: Certificate, precision: DTypeLike) -> _Shared:
    origin = Origin.of(problem, full, precision)
    data, shares = origin.data, origin.by_row
    weighted = problem.row_costs[:, None] * shares
    curvatures = data.arranged(scale_of(problem) * weighted * (1 - shares)).astype(precision)
    blocks, leverages = ClassBlocks.of(data, curvatures)
    weighted = jax.lax.optimization_barrier(weighted.T.astype(precision))
    together = matmul(weighted, shares.astype(precision))
    neighbours = together / (together.sum(1, keepdims=True) + jnp.finfo(precision).tiny)
    return _Shared(origin, blocks, curvatures, leverages, neighbours)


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
            _CLASSES * (4 * problem.num_rows + shared.blocks.inverses.size // problem.num_classes),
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


def _solve_locally(problem: FlatProblem, shared: _Shared, row: Array) -> tuple[Array, Change]:
    """The change of all parameters, and its certificate."""
    origin, num_rows, precision = shared.origin, problem.num_rows, shared.curvatures.dtype
    data, alpha = origin.data, origin.alpha(problem, row).astype(precision)
    pull = abs(alpha) + matmul(abs(alpha), shared.neighbours)
    classes = jax.lax.top_k(pull, min(_CLASSES, problem.num_classes))[1]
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
    """`ball` is the certificate with the least hoped error so far."""

    descent: Descent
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
    origin, data = shared.origin, shared.origin.data

    def refit(row: Array) -> Ball:
        def precondition(vectors: Array) -> Array:
            # Along the mean over the classes the Hessian is the identity.
            mean = data.each_entry(data.over_classes(vectors)) / problem.num_classes
            solved = shared.blocks.solve(data, vectors - mean)
            return solved + mean - data.each_entry(data.over_classes(solved)) / problem.num_classes

        def unfinished(lane: _Lane) -> Array:
            # With room to spare, rounding is all that keeps the ball from meeting the need.
            hoped = lane.ball.reading._replace(score_error=1.5 * lane.hoped_error)
            met = meets_need(problem, row, lane.ball.reading, score_tol)
            met |= meets_need(problem, row, hoped, score_tol)
            return ~met & (lane.steps < jnp.minimum(max_steps, _MAX_STEPS))

        def step(lane: _Lane) -> _Lane:
            move = lane.descent.move(precondition)
            gradient, ball, hoped = certify_change(problem, origin, row, lane.descent.point + move)
            fresh = (lane.steps == 0) & helped & jnp.isfinite(hoped)
            ball, hoped = select(hoped < lane.hoped_error, (ball, hoped), lane[1:3])
            return _Lane(lane.descent.after(move, gradient, fresh), ball, hoped, lane.steps + 1)

        def certify(ball: Ball) -> Ball:
            params = full.params + data.arranged(lane.descent.point)
            exact = certified_ball(
                problem, full, row, problem.without(row).certify(params, full.dual)
            )
            return select(exact.reading.score_error < ball.reading.score_error, exact, ball)

        change, (gradient, ball, hoped_error) = _solve_locally(problem, shared, row)
        # At a large C the local steps can overshoot, and then the full solution is nearer.
        alpha, x = origin.alpha(problem, row).astype(change.dtype), data.row(row)
        helped = hoped_error < norm(alpha) * norm(x) * problem.reach[row] / 2
        first = origin.gradient + data.each_class(alpha) * data.each_entry(x)
        change, gradient = jnp.where(helped, change, 0), jnp.where(helped, gradient, first)
        descent = Descent.at(change, gradient, _count_pairs(change, _PAIRS))
        start = _Lane(descent, ball, hoped_error, jnp.int32(0))
        lane = jax.lax.while_loop(unfinished, step, start)
        return when(~meets_need(problem, row, lane.ball.reading, score_tol), certify, lane.ball)

    return in_lanes(refit, (chunk.scored,), count, lanes)
