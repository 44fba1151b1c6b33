"""Second-order screening for maxent: one Newton step, certified with no pass over the data.

H is the Hessian of P/lam at the full solution, and H_k the same without row k. Since the loss's
third derivative is bounded by its second, the error of the Newton step towards W^k is bounded by
quantities of H alone. docs/certificates.md has the proof, in the letters used here.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.linalg import cholesky, factor_solve, geometric_series
from jaxmc._numerics.rounding import gamma, is_double, matmul, norm
from jaxmc.features._dense import Dense, triangle_index
from jaxmc.hessians import _dense
from jaxmc.hessians._dense import dense
from jaxmc.loo._ball import Ball, ball_around
from jaxmc.loo._lanes import count_threads, on_cpu
from jaxmc.loo._questions import Questions
from jaxmc.loo._stages._base import Pass, Run, Stage
from jaxmc.loo._stages.max_ent._changes import scale_of
from jaxmc.losses import MaxEnt
from jaxmc.problems import Certificate, FlatProblem
from jaxmc.problems.flat._certificate import bounded_violations


class Metric(NamedTuple):
    """What all rows share."""

    inverse: Array
    """H⁻¹."""
    pair_blocks: Array
    """(pairs, d, d): H⁻¹ seen from the score difference of each pair of classes."""
    reach: Array
    """m_i: no score difference of row i moves by more than m_i·‖ΔW‖_H."""
    weighted: Array
    """The data's part of H, with row i weighted by m_i."""
    error: Array
    """ϑ, which bounds the rounding errors of H, of its inverse and of products with them."""


class NewtonSteps(NamedTuple):
    """One Newton step Δ towards each W^k. A row with reach m has each of its score differences
    under W^k within m·stretch·radius of that under W + Δ, in exact arithmetic."""

    steps: Array
    """(rows, d, c)."""
    radius: Array
    """A bound on ‖W^k - W - Δ‖_k, so on the Euclidean norm too. Infinite where the proof fails."""
    stretch: Array
    """s: ‖·‖_H ≤ s·‖·‖_k. It is 1 where the proof fails."""


def by_chunks(function: Callable[[Array], Array], num_rows: int, size: int) -> Array:
    """`function(arange(num_rows))`, which gives a number for each row, `size` rows at a time."""
    chunks = jnp.minimum(jnp.arange(-(-num_rows // size) * size), num_rows - 1).reshape(-1, size)
    return jax.lax.map(function, chunks).ravel()[:num_rows]


@jax.jit
def make_metric(problem: FlatProblem, full: Certificate) -> Metric:
    """Inverts the Hessian, and measures every row in its metric."""
    (width, classes), num_rows, dtype = problem.params_shape, problem.num_rows, problem.dtype
    costs, squares = problem.row_costs, problem.features.norms**2
    violations, violation_error = bounded_violations(
        problem, problem.features.bounded_scores(full.params)
    )
    curvature = problem.loss.curvature(full.dual, violations, 1.0)
    identity = jnp.eye(width * classes, dtype=dtype)
    hessian = identity + _dense.data_hessian(problem, curvature, costs)
    inverse = factor_solve(cholesky(hessian), identity)

    dual_error = problem.loss.maximizer_error(violations, full.dual, violation_error)
    row_error = 16 * dual_error * scale_of(problem)
    row_error += gamma(num_rows + 4 * classes + 32, dtype) * curvature.trace()
    error = norm(matmul(hessian, inverse) - identity) + 2 * (costs * squares * row_error).sum()
    error += gamma(2 * (width * classes + width**2) + 32, dtype) * norm(hessian) * norm(inverse)

    first, second = np.triu_indices(classes, 1)
    blocks = inverse.reshape(classes, width, classes, width).swapaxes(1, 2)
    pair_blocks = blocks[first, first] + blocks[second, second]
    pair_blocks -= blocks[first, second] + blocks[second, first]

    reach = _reach(problem, dense(problem), pair_blocks, error)
    weighted = _dense.data_hessian(problem, curvature, costs * reach)
    return Metric(inverse, pair_blocks, reach, weighted, error)


def reach_of(problem: FlatProblem, metric: Metric, features: Dense) -> Array:
    """m for any rows: none of a row's score differences moves by more than m·‖ΔW‖_H."""
    return _reach(problem, features, metric.pair_blocks, metric.error)


def _reach(problem: FlatProblem, features: Dense, pair_blocks: Array, error: Array) -> Array:
    def largest(rows: Array) -> Array:
        return features.take(rows).quadratic_forms(pair_blocks).max(0)

    squares = by_chunks(largest, len(features.norms), _dense.chunk_rows(problem))
    return jnp.sqrt(squares + 4 * error * features.norms**2)


def own_curvature(problem: FlatProblem, full: Certificate, rows: Array) -> Array:
    """(pairs, rows): the edges of each row's own term C s_k S_k of the Hessian."""
    part = problem.take(rows)
    violations = part.violations(part.features.scores(full.params))
    curvature = problem.loss.curvature(full.dual[rows], violations, 1.0)
    return _dense.edge_weights(part, curvature) * problem.row_costs[rows]


def _each_times(matrices: Array, vectors: Array) -> Array:
    return (matrices * vectors[:, None]).sum(-1)


class NewtonScreen(Stage):
    name = "newton_screen"
    refits = False
    guesses = True

    def applies(self, run: Run) -> bool:
        """In float32 the proof's allowance for rounding is too large, so it only estimates."""
        useful = is_double(run.problem.dtype) or run.options.estimates
        return useful and run.is_plain(MaxEnt) and _dense.can_store(run.problem)

    def passes(self, run: Run) -> Iterator[Pass]:
        problem, metric = run.problem, run.shared(make_metric)

        def kernel(chunk: Questions, _: int) -> Ball:
            return _screen_chunk(problem, run.full, metric, chunk.scored, run.options.estimates)

        size = _dense.chunk_rows(problem) * (1 if on_cpu(problem) else 8)
        yield Pass(kernel, run.ledger.pending(), size, count_threads(problem))


@functools.partial(jax.jit, static_argnames="estimates")
def _screen_chunk(
    problem: FlatProblem, full: Certificate, metric: Metric, rows: Array, estimates: bool = False
) -> Ball:
    """The ball around each row's Newton step."""

    def ball(row: Array, step: Array, radius: Array, stretch: Array) -> Ball:
        center = full.params + step
        # The centre's own rounding is bounded in the Euclidean norm only.
        rounding = gamma(1, problem.dtype) * norm(center)
        radius += rounding
        moved = radius * metric.reach[row] * stretch + rounding * problem.reach[row]
        return ball_around(problem, full, center, radius, problem.read(row, center, radius, moved))

    return jax.vmap(ball)(rows, *newton_steps(problem, full, metric, rows, estimates))


def newton_steps(
    problem: FlatProblem, full: Certificate, metric: Metric, rows: Array, estimates: bool = False
) -> NewtonSteps:
    """The steps that remove each of `rows`. `estimates` keeps them good where nothing is proved."""
    classes, theta = problem.num_classes, metric.error
    part = problem.take(rows)
    edges = own_curvature(problem, full, rows)
    resistances = dense(part).quadratic_forms(metric.pair_blocks)
    leverage = (edges * (resistances + 4 * theta * part.features.norms**2)).sum(0) + theta
    own = jnp.moveaxis(_dense.laplacian(edges, classes), -1, 0)
    # On vectors that sum to zero, row k's block of H⁻¹ acts as minus half of the resistances.
    identity = jnp.eye(classes, dtype=problem.dtype)
    block = -0.5 * resistances.T[:, triangle_index(classes, 1)] * (1 - identity)
    alpha = part.coefficients(full.dual[rows])
    # Woodbury's identity, by a series that converges fast wherever the proof has a chance. What
    # is left of it shows in `mismatch` below.
    if estimates:
        # Elsewhere it takes about 1/(1 - leverage) terms.
        pull = geometric_series(matmul(own, block), alpha[:, :, None], 12)[:, :, 0]
    else:
        pull = jax.lax.fori_loop(
            0, 8, lambda _, pull: alpha + _each_times(own, _each_times(block, pull)), alpha
        )
    pushes = (pull[:, :, None] * dense(part).x[:, None]).reshape(len(rows), -1)
    steps = -matmul(pushes, metric.inverse.T)
    weighted_squares = (matmul(steps, metric.weighted) * steps).sum(1)

    def bound(
        row: Array,
        step: Array,
        weighted_square: Array,
        leverage: Array,
        own: Array,
        alpha: Array,
        pull: Array,
    ) -> NewtonSteps:
        tau, m = scale_of(problem), metric.reach.max()
        length, step = norm(step), step.reshape(classes, -1).T
        moved = matmul(dense(problem).x[row], step)
        mismatch = norm(alpha - pull - matmul(own, moved)) + theta * (norm(alpha) + norm(pull))
        slop = full.residual_norm + full.residual_error + 2 * theta * length
        slop += problem.features.norms[row] * mismatch

        stretch = 1 / jnp.sqrt(1 - leverage)
        nu = jnp.sqrt(jnp.maximum(2 * slop * length - (alpha * moved).sum(), 0)) + slop
        kappa = tau * m * stretch * nu
        size = jnp.sqrt(jnp.maximum(weighted_square, 0) + 2 * theta * m * length**2)
        error = nu * kappa / (2 * (1 - kappa))
        # Any bound on the step's error gives another, from the remainder of Taylor's formula.
        for _ in range(3):
            growth = jnp.minimum(1 / (1 - kappa), jnp.exp(tau * m * stretch * (nu + error)))
            square = (size + jnp.sqrt(m) * (error + slop)) ** 2
            error = jnp.minimum(error, (1 / 3 + growth / 6) * tau * stretch * square)
        valid = (theta < 0.01) & (leverage < 0.99) & (kappa < 0.99) & is_double(problem.dtype)
        radius = jnp.where(valid, 1.001 * (error + slop), jnp.inf)
        return NewtonSteps(step, radius, jnp.where(valid, stretch, 1))

    return jax.vmap(bound)(rows, steps, weighted_squares, leverage, own, alpha, pull)
