"""The part G = R(W) + R*(V) - ⟨W, V⟩ of the gap, from the methods of any `Regularizer`.

docs/certificates.md derives it, under "Other regularisers".
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import Product, gamma, norm, underflow
from jaxmc._part import is_own
from jaxmc.regularizers import Regularizer
from jaxmc.regularizers._base import FenchelGap

if TYPE_CHECKING:
    from jaxmc.problems.flat._problem import FlatProblem

# A gap that is off by this many allowances is not put down to rounding.
_LEEWAY = 16


class PenaltyGap(NamedTuple):
    """What is proved about the dual θ·a."""

    scale: Array
    """θ."""
    loss_gap: Array
    gap: Array
    allowance: Array
    value: Array
    """R(W)."""
    convex: Array


class _Pair(NamedTuple):
    """W and V as the regulariser takes them. With a kernel, upper bounds on their lengths."""

    params: Array
    vector: Array
    skew: Array | float
    """A bound on how far their inner product exceeds ⟨W, V⟩."""
    skew_allowance: Array | float


def penalty_gap(
    problem: FlatProblem,
    params: Array,
    scores: Product,
    vector: Array,
    error: Array,
    loss_gap: Array,
    losses: Array,
    may_scale: bool,
) -> PenaltyGap:
    """For the parameters `vector` of V(a), which is off by `error`. `loss_gap` bounds E, and
    `losses` the sum of the losses in P/lam."""
    regularizer, dtype = problem.regularizer, problem.dtype
    pair, seen, convex = _Pair(params, vector, 0.0, 0.0), params, jnp.array(True)
    if problem.features.implicit:
        pair, seen, convex = _by_lengths(problem, params, scores, vector)
    widen, modulus = 1 + gamma(16, dtype), jnp.asarray(regularizer.modulus, dtype)
    # The regulariser's methods may be exact at a V that is a few roundings away.
    error += gamma(16, dtype) * norm(pair.vector)
    convex &= (modulus >= 0) | jnp.isnan(modulus)
    convex &= ~_refuted(regularizer, pair, modulus, error)

    def smooth(gap: Array) -> Array:
        """A smooth function that is never negative has a small slope where it is small."""
        bound = widen * (jnp.sqrt(gap) + error / jnp.sqrt(2 * modulus)) ** 2
        return jnp.where(modulus == 0, jnp.inf, bound)

    gap, allowance = map(smooth, _bound(regularizer, pair, 1.0))
    value, one = regularizer.value(seen), jnp.ones((), dtype)
    if not regularizer.provides("gauge"):
        return PenaltyGap(one, loss_gap, gap, allowance, value, convex)

    def fitting(error: Array) -> Array:
        return 1 / jnp.maximum(widen * regularizer.gauge(pair.vector, error), 1)

    # The margin lets `duality_gap` prove the scaled dual feasible again.
    scale = fitting(3 * error) if may_scale else one
    if not is_own(regularizer):
        # A set on which R* is 0 that is too large need not show at W, which may be 0.
        scaled = scale * pair.vector
        convex &= ~_undercuts(regularizer, regularizer.prox(scaled, one), scaled, error)
    drift = (1 + gamma(params.size, dtype)) * error * norm(pair.params)
    flat_gap, flat_allowance = (
        widen * (g + scale * drift) for g in _bound(regularizer, pair, scale)
    )
    flat_loss_gap = widen * (scale * loss_gap + (1 - scale) * losses)
    flat_allowance += (fitting(0 * error) - scale) * (losses + value) if may_scale else 0
    better = (flat_loss_gap + flat_gap < loss_gap + gap) & (scale <= fitting(error))
    return PenaltyGap(
        scale=jnp.where(better, scale, 1),
        loss_gap=jnp.where(better, flat_loss_gap, loss_gap),
        gap=jnp.where(better, flat_gap, gap),
        allowance=jnp.fmin(allowance, flat_allowance),
        value=value,
        convex=convex,
    )


def _bound(regularizer: Regularizer, pair: _Pair, scale: Array | float) -> tuple[Array, Array]:
    """G at θ·V, and its part that allows for rounding."""
    vector, skew = scale * pair.vector, scale * pair.skew
    if regularizer.provides("gap_bound"):
        gap = regularizer.gap_bound(pair.params, vector)
        return gap + skew, jnp.zeros_like(gap) + pair.skew_allowance
    computed, allowance = FenchelGap.of(regularizer, pair.params, vector)
    return jnp.maximum(computed, 0) + allowance + skew, allowance + pair.skew_allowance


def _refuted(regularizer: Regularizer, pair: _Pair, modulus: Array, error: Array) -> Array:
    """Whether the methods contradict each other here: Fenchel and Young's inequality must hold
    at W, and at the primal map of V, where a conjugate that is too small is sure to show."""
    best = regularizer.primal(pair.vector)
    refuted = _undercuts(regularizer, pair.params, pair.vector, error)
    refuted |= (modulus > 0) & _undercuts(regularizer, best, pair.vector, error)
    if regularizer.provides("gap_bound"):
        own = FenchelGap.of(regularizer, pair.params, pair.vector)
        bound = regularizer.gap_bound(pair.params, pair.vector)
        refuted |= bound < own.computed - _leeway(own, pair.params, error) - error * norm(best)
    return refuted


def _undercuts(regularizer: Regularizer, params: Array, vector: Array, error: Array) -> Array:
    """Whether R(W) + R*(V) is clearly below ⟨W, V⟩."""
    gap = FenchelGap.of(regularizer, params, vector)
    return gap.computed < -_leeway(gap, params, error)


def _leeway(gap: FenchelGap, params: Array, error: Array) -> Array:
    return _LEEWAY * gap.allowance + error * norm(params) + underflow(1, params.dtype) ** 0.5


def _by_lengths(
    problem: FlatProblem, params: Array, scores: Product, vector: Array
) -> tuple[_Pair, Array, Array]:
    """The pair of a kernel, the lengths of W, and whether no squared length was negative."""
    features, dtype = problem.features, problem.dtype
    lengths, errors = features.bounded_lengths(params, scores)
    dual_lengths, dual_errors = features.bounded_lengths(vector)
    high, dual_high = (lengths + errors)[None], (dual_lengths + dual_errors)[None]
    products, aligned = vector * scores.value, (high * dual_high).sum()
    slack = gamma(problem.num_rows + problem.num_classes + 8, dtype)
    rounding = (1 + slack) * (abs(vector) * scores.error[:, None]).sum(0).sum()
    rounding += slack * (abs(products).sum(0).sum() + aligned) + underflow(4 * params.size, dtype)
    skew = jnp.maximum(aligned - products.sum(0).sum(), 0) + rounding
    allowance = 2 * rounding + aligned - (lengths * dual_lengths).sum()
    real = is_real(lengths, errors) & is_real(dual_lengths, dual_errors)
    return _Pair(high, dual_high, skew, allowance), lengths[None], real


def is_real(lengths: Array, errors: Array) -> Array:
    """Whether no squared length was clearly negative."""
    return ~(jnp.isfinite(lengths) & jnp.isnan(errors)).any()
