"""Maxent's certificate for W + Δ without one row, from the changes since the full solution W.

The products act on Δ and on changes of the probabilities, so their rounding shrinks with those, and
float32 can do them. Δ may be confined to a few classes, and the dual's change to a few rows.
docs/certificates.md has the proof, in the letters used here. Classes are on the first axis.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxmc._numerics.rounding import gamma, norm, underflow
from jaxmc.features import _by_class
from jaxmc.features._by_class import Rows
from jaxmc.loo._ball import Ball
from jaxmc.losses._base import is_label
from jaxmc.problems import Certificate, FlatProblem, Reading
from jaxmc.problems.flat._certificate import bounded_violations

# Beyond this change of a logit, a probability that underflowed could matter.
_MAX_TILT = 30.0


class Origin(NamedTuple):
    """The full solution, as every change needs it. `rows` and `gradient` are in the products'
    precision, and the rest in the problem's."""

    rows: Rows
    gradient: Array
    """g, of F at W."""
    gradient_error: Array
    distance: Array
    """A bound on that of W from the exact solution."""
    scores: Array
    """(n, c)."""
    score_error: Array
    """For each row, of any difference."""
    shares: Array
    """(c, n): the probabilities p."""
    share_error: Array
    """ε: a bound on their relative error, and on that of a sum over the classes."""
    norms: Array
    """Bounds on ‖x_i‖, raised by the floor that covers underflow."""
    doubts: Array
    """(c,): Σ_i w_i‖x_i‖²·|p_ij - [j = y_i]|."""

    @classmethod
    def of(cls, problem: FlatProblem, full: Certificate, precision: DTypeLike) -> Self:
        assert isinstance(problem.features, Rows)
        # The full solution may have been certified by a dual of its own.
        exact = problem.certify(full.params, full.dual)
        scores = problem.features.bounded_scores(full.params)
        violations, error = bounded_violations(problem, scores)
        labels, scale = is_label(problem.labels, problem.num_classes), scale_of(problem)
        logits = jnp.where(labels, 0, violations)
        terms = jnp.exp(scale * (logits - logits.max(1, keepdims=True)))
        shares = terms / terms.sum(1, keepdims=True)
        share_error = jnp.expm1(6 * scale * error.max())
        share_error += (1 + share_error) * gamma(3 * problem.num_classes + 48, problem.dtype)
        norms = problem.widen(problem.features.norms) + _floor(precision)
        doubts = abs(shares - labels) + share_error
        return cls(
            rows=_by_class.rounded(problem.features, precision),
            gradient=exact.residual.T.astype(precision),
            gradient_error=exact.residual_error + gamma(6, precision) * exact.residual_norm,
            distance=full.params_radius(),
            scores=scores.value,
            score_error=2 * scores.error + gamma(8, problem.dtype) * scores.size,
            shares=shares.T,
            share_error=jnp.where(exact.convex, share_error, jnp.inf),
            norms=norms,
            doubts=(doubts.T * (problem.row_costs * norms**2)).sum(1),
        )

    def alpha(self, problem: FlatProblem, row: Array) -> Array:
        """The (c,) coefficients of the row that leaves."""
        label = is_label(problem.labels[row], problem.num_classes)
        return problem.row_costs[row] * (label - self.shares[:, row])


class Change(NamedTuple):
    """What one pass finds."""

    gradient: Array
    """(c, d): W + Δ - V, which is the gradient if every row's dual has changed."""
    ball: Ball
    hoped_error: Array
    """The ball's `score_error` without any allowance for rounding."""


def scale_of(problem: Any) -> Array:
    """τ."""
    return jnp.asarray(problem.loss.scale)


def _floor(precision: DTypeLike) -> float:
    """Added to the norms of both factors, it makes a product's bound cover underflow."""
    return (underflow(16, precision) / float(jnp.finfo(precision).eps)) ** 0.5


def tilt(shares: Array, logits: Array) -> tuple[Array, Array]:
    """The changes of some classes' probabilities when their logits rise by that much, and Z."""
    raised = shares * jnp.exp(logits)
    totals = 1 + (raised - shares).sum(0)
    return raised * (1 / totals) - shares, totals


def certify_change(
    problem: FlatProblem,
    origin: Origin,
    row: Array,
    change: Array,
    classes: Array | None = None,
    rows: Array | None = None,
) -> Change:
    """For a (classes, d) Δ in the products' precision, with a new dual on `rows`. Give both sets,
    each without repeats, or neither for all."""
    dtype, precision, scale = problem.dtype, change.dtype, scale_of(problem)
    costs, norms, floor = problem.without(row).row_costs, origin.norms, _floor(precision)
    some: Any = slice(None) if classes is None else classes
    shares = origin.shares[some]
    logits = scale * _by_class.scores(origin.rows, change).astype(dtype)
    shifts, totals = tilt(shares, logits)
    flows = abs(shifts) * (costs * norms)

    # ε_1 bounds the ℓ1 error of any row's shifts.
    shift_error = 4 * origin.share_error * (1 + 1 / totals.min())
    unsure = shift_error * (costs * norms).sum()
    sound = (totals.min() > 0) & (shift_error < 1e-3) & (abs(logits).max() <= _MAX_TILT)

    # The logit of class j in row i is off by at most slips_j·‖x_i‖.
    unit = gamma(origin.rows.entries().max() + 4, precision).astype(dtype)
    lengths = norm(change.astype(dtype), 1) + floor
    slips = scale * unit * lengths
    doubts = origin.doubts[some] + norms.max() * (flows.sum(1) + unsure)
    allowance = jnp.exp(2 * slips.max() * norms.max()) * (slips**2 * doubts).sum()

    part, coefficients, kept = origin.rows, costs * shifts, jnp.zeros((), dtype)
    if rows is not None:
        stays = jnp.ones(problem.num_rows, dtype).at[rows].set(0)
        divergences = jnp.log(totals) - (shares * logits).sum(0)
        kept = (stays * costs * jnp.maximum(divergences, 0)).sum()
        allowance += (
            20 * shift_error * costs.sum() + (slips * ((stays * flows).sum(1) + unsure)).sum()
        )
        others = origin.shares[:, rows] * (1 / totals[rows] - 1)
        part, coefficients = part.take(rows), costs[rows] * others.at[some].set(shifts[:, rows])
        flows = abs(coefficients) * norms[rows]

    alpha, x = origin.alpha(problem, row), _by_class.row_vector(origin.rows, row)
    gradient = _by_class.combine(part, coefficients.astype(precision))
    gradient = (
        (gradient + alpha.astype(precision)[:, None] * x + origin.gradient).at[some].add(change)
    )
    move = (-0.5 * gradient).at[some].add(change)
    size, distance = norm(gradient.astype(dtype)), norm(move.astype(dtype))

    flushed = floor * norms.sum() * gradient.shape[1] ** 0.5
    error = gamma(coefficients.shape[1] + 8, precision) * norm(flows.sum(1) + flushed) + unsure
    error += gamma(8, precision) * (norms[row] * (norm(alpha) + floor) + norm(lengths))
    error += 2 * origin.share_error * problem.row_costs[row] * norms[row] + origin.gradient_error
    error += 8 * underflow(gradient.size, precision) ** 0.5
    radius = jnp.sqrt((kept + allowance) / scale + (size + error) ** 2 / 4) + error / 2
    radius += gamma(2, precision) * distance
    widen = 1 + gamma(problem.num_rows + gradient.size + 64, dtype)
    radius = jnp.where(sound, widen * radius, jnp.inf)

    moved = _by_class.scores(origin.rows.take(row[None]), move)[:, 0].astype(dtype)
    rounding = 4 * unit * norms[row] * (distance + floor) + origin.score_error[row]
    score_error = problem.widen(radius * problem.reach[row] + rounding)
    ball = Ball(
        Reading(origin.scores[row] + moved, score_error, {}),
        distance,
        problem.widen(radius + origin.distance + (widen - 1) * distance),
        jnp.array(False),
    )
    return Change(gradient, ball, jnp.sqrt(kept / scale + size**2 / 4) * problem.reach[row])
