"""The duality gap of a flat problem. Each bound includes the rounding of its own computation;
docs/certificates.md has the derivation. Gaps here are in units of P/lam.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import Product, gamma, is_double, row_roundings, underflow
from jaxmc._numerics.serial import when
from jaxmc.losses._base import RowGaps, less_mean
from jaxmc.problems._certificate import Certificate, Imbalance
from jaxmc.problems.flat._penalty_gap import is_real, penalty_gap
from jaxmc.regularizers._block_norm import block_norm

if TYPE_CHECKING:
    from jaxmc.problems.flat._problem import FlatProblem


# A row's term of the gap that is negative by this many allowances is not put down to rounding.
_LEEWAY = 16
_LEAST_MODULUS = 0.01


class LossTerms(NamedTuple):
    """The loss's side of a certificate."""

    dual: Array
    dual_error: Array
    """For each row, a bound on the ℓ1 distance from `dual` to the one that `gap` is about."""
    gap: Array
    allowance: Array
    convex: Array


def certify(problem: FlatProblem, params: Array, dual: Array, paired: bool = False) -> Certificate:
    """`Problem.certify`. A smooth loss uses its own maximiser as the dual. The loss terms of the
    gap are then exactly zero, and what is left is a function of the gradient.

    A `paired` dual is kept while it can be: its gap is several times smaller than the gradient's,
    but has a higher rounding floor.

    A regulariser with a `gauge` may have the dual scaled down, if that gives a smaller gap.
    """
    params = less_mean(params) if problem.loss.centered else params
    if not problem.loss.smooth:
        return _certify(problem, params, dual)
    if paired and is_double(problem.dtype):
        return _certify(problem, params, dual, near_floor=at_maximizer)
    return _certify(problem, params, None)


def amend(
    problem: FlatProblem, full: Certificate, rows: Array, dual: Array, removed: Array
) -> Certificate:
    """From a hinge's certificate at p = 2 with explicit features, one for the problem without the
    row `removed`, at the same parameters and with a new dual on some distinct rows. The other
    rows' terms are unchanged.

    Only the ball of the result is meaningful: its `dual` and `primal_value` are those of `full`.
    """
    part, lone = problem.take(rows), problem.take(removed[None])
    kept = jnp.where((rows == removed)[:, None], full.dual[rows], dual)
    new = _certify(part, full.params, kept)
    old = _certify(part, full.params, full.dual[rows])
    own = _certify(lone, full.params, full.dual[removed][None])
    residual = (full.residual + (new.residual - old.residual)) + (full.params - own.residual)
    error = full.residual_error + new.residual_error + old.residual_error + own.residual_error
    # Each error includes four roundings of its residual, so doubling covers the sum's own.
    return full._replace(
        residual=residual,
        residual_norm=_weighted_norm(*problem.features.bounded_lengths(residual), 1.0),
        residual_error=2 * error,
        loss_gap=full.loss_gap + new.loss_gap,
    )


def amend_support(part: FlatProblem, full: Certificate, dual: Array, removed: Array) -> Certificate:
    """The same for a kernel. `part` has all rows where the parameters or either dual are not zero,
    and `full` has its parameters on those rows. The other rows add at most their old terms."""
    of_part = _certify(part.without(removed), full.params, dual)
    return of_part._replace(loss_gap=of_part.loss_gap + full.loss_gap)


def duality_gap(problem: FlatProblem, params: Array, dual: Array) -> Array:
    """A bound on P(params) - D(dual), for this very dual."""
    feasible = jnp.isfinite(problem.conjugates(dual)).all()
    gap = _certify(problem, params, dual, may_scale=False).gap(problem)
    return jnp.where(feasible & (problem.block_normed | ~jnp.isnan(gap)), gap, jnp.inf)


def bounded_violations(problem: FlatProblem, scores: Product) -> tuple[Array, Array]:
    """The violations, and for each row a bound on their error, with one rounding to spare."""
    error = 2 * scores.error + violation_rounding(problem, scores.size)
    return problem.violations(scores.value), error


def violation_rounding(problem: FlatProblem, size: Array) -> Array:
    """For each row, the error of the roundings in violations, from scores of at most `size`."""
    loss, classes = problem.loss, problem.num_classes
    if problem.cost is None:
        margins = abs(loss.required_margin(jnp.ones((), problem.dtype), classes)).max()
    else:
        each = jnp.broadcast_to(loss.required_margin(problem.cost, classes), problem.cost.shape)
        margins = problem.on_rivals(abs(each)).max(-1)
    extra = loss.input_roundings(classes)
    constants = margins + (extra > 0)
    return gamma(3 + extra, problem.dtype) * (2 * size + constants)


def _certify(
    problem: FlatProblem,
    params: Array,
    dual: Array | None,
    near_floor: Callable[[FlatProblem, Array, Array], LossTerms] | None = None,
    may_scale: bool = True,
) -> Certificate:
    scores = problem.features.bounded_scores(params)
    violations, error = bounded_violations(problem, scores)
    if dual is None:
        terms = at_maximizer(problem, violations, error)
        if not (problem.block_normed or is_double(problem.dtype)) and problem.loss.has_dual:
            # Without a modulus the maximiser's own error counts in full, and not by its square.
            flat = jnp.asarray(problem.regularizer.modulus < _LEAST_MODULUS)
            terms = when(flat, lambda t: at_dual(problem, violations, error, t.dual), terms)
    else:
        terms = at_dual(problem, violations, error, dual)
    if near_floor is not None:
        near = terms.gap <= 1000 * terms.allowance
        terms = when(near, lambda _: near_floor(problem, violations, error), terms)
    for passed in problem.passed, problem.regularizer_passed:
        if passed is not None:
            terms = terms._replace(convex=terms.convex & passed)
    losses = problem.row_loss.value(violations)
    if problem.block_normed:
        return _by_residual(problem, params, scores, terms, losses)

    highest = problem.row_loss.value(violations + 2 * error[:, None])
    roundings = problem.num_rows + 3 * row_roundings(problem.num_classes)
    total = (1 + gamma(roundings, problem.dtype)) * (problem.row_costs * highest).sum()
    total += underflow(problem.num_rows, problem.dtype)
    vector, vector_error = bounded_dual_params(problem, terms)
    side = penalty_gap(problem, params, scores, vector, vector_error, terms.gap, total, may_scale)
    zero = jnp.zeros((), problem.dtype)
    return Certificate(
        params=params,
        dual=side.scale * terms.dual,
        primal_value=problem.objective(losses, side.value),
        residual=jnp.zeros_like(params),
        residual_norm=zero,
        residual_error=zero,
        loss_gap=side.loss_gap,
        imbalance=Imbalance(side.gap, zero + problem.regularizer.modulus),
        allowance=terms.allowance + side.allowance,
        convex=terms.convex & side.convex,
    )


def _by_residual(
    problem: FlatProblem, params: Array, scores: Product, terms: LossTerms, losses: Array
) -> Certificate:
    """For a block norm, whose part of the gap has a form that does not cancel with a kernel too."""
    features, regularizer, dtype = problem.features, block_norm(problem.regularizer), problem.dtype
    lengths, length_errors = features.bounded_lengths(params, scores)
    beta = regularizer.beta(lengths)

    dual_params, dual_error = bounded_dual_params(problem, terms)
    residual = params / beta - dual_params
    # This covers the division, the subtraction, and that of `Certificate.center`.
    sizes = features.magnitude(params / jnp.sqrt(beta)) + features.magnitude(dual_params)
    widen = 1 + gamma(problem.num_rows + params.size, dtype)
    residual_error = widen * (dual_error + gamma(4, dtype) * sizes)
    residual_lengths = features.rough_lengths(residual, residual_error / 8)

    convex = terms.convex & is_real(lengths, length_errors) & is_real(*residual_lengths)
    imbalance, allowance = None, terms.allowance
    if not problem.euclidean:
        dual_lengths = features.bounded_lengths(dual_params)
        gap, noise = _imbalance(problem, beta, lengths + length_errors, *dual_lengths, dual_error)
        imbalance, allowance = Imbalance(gap, jnp.asarray(regularizer.modulus)), allowance + noise
        convex &= is_real(*dual_lengths)
    return Certificate(
        params=params,
        dual=terms.dual,
        primal_value=problem.objective(losses, regularizer.value(lengths[None])),
        residual=residual,
        residual_norm=_weighted_norm(*residual_lengths, beta),
        residual_error=residual_error,
        loss_gap=terms.gap,
        imbalance=imbalance,
        allowance=allowance,
        convex=convex,
    )


def at_maximizer(problem: FlatProblem, violations: Array, error: Array) -> LossTerms:
    loss, zero = problem.row_loss, jnp.zeros((), problem.dtype)
    dual = loss.maximizer(violations)
    if not loss.provides("maximizer_error"):
        return at_dual(problem, violations, error, dual)
    convex = (loss.looks_convex(violations, dual) | (problem.weights == 0)).all()
    return LossTerms(dual, loss.maximizer_error(violations, dual, error), zero, zero, convex)


def at_dual(problem: FlatProblem, violations: Array, error: Array, dual: Array) -> LossTerms:
    costs, dual = problem.row_costs, problem.feasible(dual)
    rows = RowGaps.of(problem.row_loss, violations, error, dual)
    gaps = jnp.maximum(rows.computed, 0) + rows.allowance
    return LossTerms(
        dual,
        dual_error=rows.dual_error,
        gap=(1 + gamma(problem.num_rows + 16, problem.dtype)) * (costs * gaps).sum(),
        allowance=(costs * (rows.allowance + error * dual.any(-1))).sum(),
        convex=~(rows.refuted(_LEEWAY) & (costs > 0)).any(),
    )


def bounded_dual_params(problem: FlatProblem, terms: LossTerms) -> tuple[Array, Array]:
    """The parameters of V(a), and a bound on the Euclidean norm of their error."""
    features, dtype = problem.features, problem.dtype
    params, error = features.bounded_combine(problem.coefficients(terms.dual))
    rounding = gamma(problem.num_classes + 4, dtype) * abs(terms.dual).sum(-1)
    rows = features.norms * terms.dual_error + features.extents * rounding
    error += 2**0.5 * (problem.row_costs * rows).sum()
    error += 16 * underflow(params.size + problem.num_rows, dtype) ** 0.5
    return params, (1 + features.norm_error + gamma(problem.num_rows + 8, dtype)) * error


def _weighted_norm(lengths: Array, errors: Array, beta: Array | float) -> Array:
    """A bound on √(Σβ_j·length_j²)."""
    squares = (beta * (lengths + errors) ** 2).sum() + underflow(2 * len(lengths), lengths.dtype)
    return (1 + gamma(len(lengths) + 8, lengths.dtype)) * jnp.sqrt(squares)


def _imbalance(
    problem: FlatProblem,
    beta: Array,
    lengths: Array,
    dual_lengths: Array,
    errors: Array,
    error: Array,
) -> tuple[Array, Array]:
    """`Imbalance.gap` and its part that allows for rounding. `lengths` bounds those of W; those
    of V are off by `errors` each, and by a vector of norm `error`."""
    regularizer = problem.regularizer
    slack = gamma(row_roundings(problem.num_classes), problem.dtype)
    conjugate = regularizer.conjugate(dual_lengths[None])
    shift = _weighted_norm(errors, jnp.zeros_like(errors), 1.0) + error

    def bound(excess: Array) -> Array:
        excess += 6 * slack * conjugate + underflow(4 * problem.num_classes, problem.dtype)
        # A smooth function that is never negative has a small slope where it is small.
        smooth = (jnp.sqrt(excess) + shift / jnp.sqrt(2 * regularizer.modulus)) ** 2
        plain = excess + 2 * jnp.sqrt(2 * conjugate) * shift + shift**2 / 2
        return (1 + slack) * (jnp.minimum(smooth, plain) + slack * (lengths**2 / beta).sum())

    excess = jnp.maximum(conjugate - (beta * dual_lengths**2).sum() / 2, 0)
    return bound(excess), bound(0 * excess)
