"""The duality gap of label sequences, rounding included. docs/chains.md has the proof.

Gaps here are in units of P/lam. The ball around the exact solution is that of `Certificate`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import Product, gamma, norm, sum_products, underflow
from jaxmc.problems._certificate import Certificate
from jaxmc.problems.chain import _flows
from jaxmc.problems.chain._dual_params import bounded_dual_params, wrong_shares
from jaxmc.problems.chain._losses import Losses, augment, bounded_losses
from jaxmc.problems.chain._recursions import Marginals, backward, forward, split

if TYPE_CHECKING:
    from jaxmc.problems.chain._problem import ChainProblem


class Findings(NamedTuple):
    """A certificate, and what leave-one-out and the bounds need beside it."""

    certificate: Certificate
    value_error: Array
    """A bound on the error of its `primal_value`."""
    removed: Array
    """For each sequence, a bound on the norm of its term of V."""


class _DualSide(NamedTuple):
    dual: Array
    marginals: Marginals
    roundings: Any
    lane_terms: Any
    gap: Array
    """A bound on E."""
    allowance: Array
    rival_share: Any
    """For each sequence, a bound on the probability of all labellings but the true one."""


def examine(problem: ChainProblem, params: Array, dual: Array) -> Findings:
    """The certificate of any parameters and any dual, and more of what it finds."""
    dtype, layout = problem.dtype, problem.layout
    emissions, transitions = split(params)
    scores = problem.features.bounded_scores(emissions)
    losses = bounded_losses(problem, scores, transitions)
    if problem.loss.smooth:
        side = _at_gibbs(problem, params, losses)
    else:
        side = _at_flows(problem, scores, transitions, dual)

    vector, error = bounded_dual_params(problem, side.marginals, side.roundings, side.lane_terms)
    residual, widen = params - vector, 1 + gamma(params.size + 8, dtype)
    value = problem.objective(losses.values, (params**2).sum() / 2)
    certificate = Certificate(
        params=params,
        dual=side.dual,
        primal_value=value,
        residual=residual,
        residual_norm=widen * norm(residual),
        # This covers the subtraction, and that of `Certificate.center`.
        residual_error=widen * (error + gamma(4, dtype) * (norm(params) + norm(vector))),
        loss_gap=(1 + gamma(layout.num_tokens + side.dual.shape[1] + 16, dtype)) * side.gap,
        imbalance=None,
        allowance=side.allowance,
        convex=jnp.array(True),
    )
    rounding = gamma(problem.num_rows + params.size + 8, dtype)
    value_error = (1 + rounding) * (problem.objective(losses.error, 0) + rounding * value)
    by_token = layout.total(
        _most_wrong(problem, side.marginals, side.roundings) * problem.token_reach
    )
    removed = problem.row_costs * jnp.minimum(by_token, side.rival_share * problem.reach)
    return Findings(certificate, value_error, problem.widen(removed))


def _most_wrong(problem: ChainProblem, marginals: Marginals, roundings: Any) -> Array:
    """A bound on each token's probability of a wrong label."""
    classes, dtype = problem.num_classes, problem.dtype
    flushed = underflow(4 * classes**2 * len(problem.layout.grid), dtype)
    shares = wrong_shares(problem, marginals.nodes) + flushed
    return (1 + gamma(roundings + classes + 4, dtype)) * shares


def _at_gibbs(problem: ChainProblem, params: Array, losses: Losses) -> _DualSide:
    """The dual is the Markov chain that the backward pass computes. Rounding only tilts it, so its
    divergence from the exact maximiser is of second order."""
    layout, (scale, _) = problem.layout, problem.scale_and_margin
    marginals = backward(
        layout,
        losses.messages,
        losses.potentials.edges,
        problem.token_labels,
        problem.token_costs,
    )
    roundings = jnp.maximum(layout.remaining, 1).astype(problem.dtype) * (
        2 * problem.num_classes + 4
    )
    tilt = losses.potential_error
    share = problem.widen(layout.total(_most_wrong(problem, marginals, roundings)))
    divergence = tilt**2 * jnp.minimum(0.5, 2 * jnp.exp(2 * tilt) * share)
    gap = (problem.row_costs * (divergence + underflow(1, problem.dtype))).sum() / scale
    # A traced scale was never validated.
    gap = jnp.where(scale > 0, gap, jnp.nan)
    rival_share = -jnp.expm1(-scale * (losses.values + losses.error) - 2 * tilt)
    return _DualSide(params, marginals, roundings, len(layout.grid), gap, gap, rival_share)


def _at_flows(problem: ChainProblem, scores: Product, transitions: Array, dual: Array) -> _DualSide:
    """A labelling falls short of the best by the sum of its edges' slacks in the max-sum recursion,
    so E is a sum of non-negative terms."""
    layout, dtype, costs = problem.layout, problem.dtype, problem.token_costs
    dual = _flows.repair(problem, dual)[0]
    flows = _flows.Flows.of(dual)
    marginals = _flows.marginals(problem, flows)

    size = abs(scores.value).max(1) + 2 * scores.error + 1
    size = jnp.maximum(size, jnp.where(layout.first, 0, jnp.roll(size, 1)))
    error = 2 * scores.error + gamma(20, dtype) * (size + abs(transitions).max())
    # Raising each wrong label by its error makes every computed violation an upper bound.
    raised = augment(scores.value, transitions, problem.token_labels, 1.0, 1 + error)
    values, arrivals = map(layout.from_grid, forward(layout, raised, False))
    joint = jnp.take_along_axis(jnp.roll(values, 1, 0), flows.sources, 1)
    joint += transitions[flows.sources, flows.targets]
    slacks = jnp.take_along_axis(arrivals, flows.targets, 1) - joint
    gaps = jnp.where(layout.first, 0, sum_products(flows.masses, slacks))
    ending = sum_products(marginals.nodes, values.max(1, keepdims=True) - values)
    gaps += jnp.where(layout.last, ending, 0) + underflow(2 * dual.shape[1], dtype)

    shares = wrong_shares(problem, marginals.nodes)
    allowance = 2 * (costs * shares * error).sum()
    gap = (costs * gaps).sum() + allowance
    lane_terms = layout.to_grid((flows.masses > 0).sum(1)).sum(0).max().astype(dtype)
    return _DualSide(dual, marginals, 0, lane_terms, gap, allowance, 1.0)
