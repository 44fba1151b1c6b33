"""What maxent's stages share where the Hessian is too large to store."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxmc._numerics.rounding import matmul
from jaxmc._numerics.serial import when
from jaxmc.features._by_class import Rows
from jaxmc.hessians import _dense
from jaxmc.hessians._class_blocks import ClassBlocks
from jaxmc.loo._ball import Ball, certified_ball, meets_need
from jaxmc.loo._stages._base import Run
from jaxmc.loo._stages.max_ent._changes import Origin, scale_of
from jaxmc.losses import MaxEnt
from jaxmc.problems import Certificate, FlatProblem
from jaxmc.solvers._base import select

# Below this tolerance on scores, float32 products would stall short of it.
_LEAST_SINGLE_TOL = 5e-4


class Shared(NamedTuple):
    origin: Origin
    blocks: ClassBlocks
    curvatures: Array
    """τ·w_i·p_ij(1 - p_ij)."""
    leverages: Array
    neighbours: Array
    """(c, c): the share of each class's probability that it holds beside each other."""

    def precondition(self, vectors: Array) -> Array:
        """By the blocks, except along the mean over the classes, where the Hessian is I."""
        data, classes = self.origin.data, len(self.neighbours)
        mean = data.each_entry(data.over_classes(vectors)) / classes
        solved = self.blocks.solve(data, vectors - mean)
        return solved + mean - data.each_entry(data.over_classes(solved)) / classes


@functools.partial(jax.jit, static_argnums=2)
def _set_up(problem: FlatProblem, full: Certificate, precision: DTypeLike) -> Shared:
    origin = Origin.of(problem, full, precision)
    data, shares = origin.data, origin.by_row
    weighted = problem.row_costs[:, None] * shares
    curvatures = data.arranged(scale_of(problem) * weighted * (1 - shares)).astype(precision)
    blocks, leverages = ClassBlocks.of(data, curvatures)
    weighted = jax.lax.optimization_barrier(weighted.T.astype(precision))
    together = matmul(weighted, shares.astype(precision))
    neighbours = together / (together.sum(1, keepdims=True) + jnp.finfo(precision).tiny)
    return Shared(origin, blocks, curvatures, leverages, neighbours)


def _in_single(problem: FlatProblem, full: Certificate) -> Shared:
    return _set_up(problem, full, np.float32)


def _in_own_precision(problem: FlatProblem, full: Certificate) -> Shared:
    return _set_up(problem, full, problem.dtype)


def of(run: Run) -> Shared:
    tight = run.options.score_tol < _LEAST_SINGLE_TOL
    return run.shared(_in_own_precision if tight else _in_single)


def takes(run: Run) -> bool:
    """A Hessian that can be stored gives better steps, and needs fewer passes."""
    problem = run.problem
    return (
        run.is_plain(MaxEnt)
        and isinstance(problem.features, Rows)
        and not _dense.can_store(problem)
    )


def by_cost(run: Run) -> np.ndarray:
    """The open questions, so that neighbours need about as many steps."""
    pending = run.ledger.pending()
    if run.ledger.hurried or np.isfinite(run.options.score_tol):
        return pending
    return pending[np.argsort(run.ledger.cost(pending), kind="stable")]


def seems_done(
    problem: FlatProblem, row: Array, ball: Ball, hoped_error: Array, score_tol: Array
) -> Array:
    """Whether the ball meets the need, or would with room to spare but for its rounding."""
    least = jnp.minimum(ball.reading.score_error, 1.5 * hoped_error)
    return meets_need(problem, row, ball.reading._replace(score_error=least), score_tol)


def last_word(
    problem: FlatProblem,
    full: Certificate,
    origin: Origin,
    row: Array,
    change: Array,
    ball: Ball,
    score_tol: Array,
) -> Ball:
    """The ball, or if it falls short the ordinary certificate's, which has less rounding."""

    def certify(ball: Ball) -> Ball:
        params = full.params + origin.data.arranged(change)
        exact = certified_ball(problem, full, row, problem.without(row).certify(params, full.dual))
        return select(ball.reading.score_error <= exact.reading.score_error, ball, exact)

    return when(~meets_need(problem, row, ball.reading, score_tol), certify, ball)
