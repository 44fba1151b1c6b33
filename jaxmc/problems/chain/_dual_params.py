"""V = Σ_i C s_i·(the features of the true labelling, less their mean under the dual)."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import gamma, underflow
from jaxmc.losses._base import is_label
from jaxmc.problems.chain._recursions import Marginals

if TYPE_CHECKING:
    from jaxmc.problems.chain._problem import ChainProblem


def wrong_shares(problem: ChainProblem, nodes: Array) -> Array:
    """σ_t, the probability of a wrong label. It is summed from them, so that it does not cancel."""
    return jnp.where(is_label(problem.token_labels, problem.num_classes), 0, nodes).sum(1)


def coefficients(problem: ChainProblem, nodes: Array) -> Array:
    """The emissions of V are Σ_t x_t ⊗ coefficients_t."""
    at_label = is_label(problem.token_labels, problem.num_classes)
    shares = jnp.where(at_label, wrong_shares(problem, nodes)[:, None], -nodes)
    return problem.token_costs[:, None] * shares


def transitions(problem: ChainProblem, marginals: Marginals) -> Array:
    """The transitions of V."""
    labels, sums = problem.token_labels, -marginals.rivals
    places = jnp.roll(labels, 1), labels, problem.layout.cells % sums.shape[-1]
    sums = sums.at[places].add(problem.token_costs * marginals.strays)
    # In two stages, a term is rounded far fewer times than there are lanes.
    size = _group_size(problem)
    sums = jnp.pad(sums, ((0, 0), (0, 0), (0, size**2 - sums.shape[-1])))
    groups = sums.reshape(*sums.shape[:2], size, size).sum(-1)
    return jax.lax.optimization_barrier(groups).sum(-1)


def _group_size(problem: ChainProblem) -> int:
    return math.isqrt(problem.layout.grid.shape[1] - 1) + 1


def dual_params(problem: ChainProblem, marginals: Marginals) -> Array:
    """V."""
    emissions = problem.features.combine(coefficients(problem, marginals.nodes))
    return jnp.concatenate([emissions, transitions(problem, marginals)])


def bounded_dual_params(
    problem: ChainProblem, marginals: Marginals, roundings: Any, lane_terms: Any
) -> tuple[Array, Array]:
    """V, and a bound on the norm of its error.

    Each token's marginals are within that many `roundings` of a distribution's, and an entry of
    `marginals.rivals` is a sum of at most `lane_terms` terms that are not zero.
    """
    features, dtype, classes = problem.features, problem.dtype, problem.num_classes
    height = len(problem.layout.grid)
    emissions, error = features.bounded_combine(coefficients(problem, marginals.nodes))
    flushed = underflow(4 * classes**2 * height, dtype)
    nodes = gamma(roundings + classes + 4, dtype) * wrong_shares(problem, marginals.nodes)
    sums = classes + lane_terms + height + 2 * _group_size(problem) + 8
    # The edge into a token is computed one step after that token's own marginals.
    edges = gamma(roundings + 2 * classes + sums, dtype) * marginals.strays
    tokens = features.norms * (nodes + flushed) + edges + flushed
    error += 2**0.5 * (problem.token_costs * tokens).sum()
    params = jnp.concatenate([emissions, transitions(problem, marginals)])
    error += 16 * underflow(params.size + len(tokens), dtype) ** 0.5
    return params, (1 + features.norm_error + gamma(len(tokens) + 16, dtype)) * error
