"""The maximum-entropy objective and its gradient, as fast as a solver needs them.

Forward-backward on rescaled probabilities is a matrix product for each step, where the logarithmic
recursions take c² exponentials for each token. Nothing here is trusted by a certificate.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.rounding import matmul
from jaxmc._numerics.serial import when
from jaxmc.problems.chain import _dual_params
from jaxmc.problems.chain._losses import augment, scaled_losses
from jaxmc.problems.chain._problem import ChainProblem
from jaxmc.problems.chain._recursions import Potentials, backward, forward, split, terms_along


class Evaluation(NamedTuple):
    """P/lam at some parameters."""

    value: Array
    noise: Array
    """About the rounding error of `value`."""
    gradient: Array
    label_curvature: Array
    """(c,): the second derivative along a feature that is 1 everywhere, roughly."""
    edge_curvature: Array
    """(c, c): the same for each transition."""


class _Sums(NamedTuple):
    loss: Array
    nodes: Array
    transitions: Array


def evaluate(problem: ChainProblem, params: Array, resolution: Array) -> Evaluation:
    """The evaluation, with an error in the gradient that is small beside `resolution`."""
    layout, labels, costs = problem.layout, problem.token_labels, problem.token_costs
    (emissions, transitions), (scale, margin) = split(params), problem.scale_and_margin
    potentials = augment(problem.features.scores(emissions), transitions, labels, scale, margin)
    edge_costs = jnp.where(layout.first, 0, costs)
    counts = jnp.zeros_like(transitions).at[jnp.roll(labels, 1), labels].add(edge_costs)

    def carefully(_: _Sums) -> _Sums:
        messages = forward(layout, potentials, True)
        losses = scaled_losses(layout, messages, potentials.edges, labels, True)
        marginals = backward(layout, messages, potentials.edges, labels, costs)
        vector = _dual_params.transitions(problem, marginals)
        return _Sums((problem.row_costs * losses).sum(), marginals.nodes, vector)

    info = jnp.finfo(problem.dtype)
    # Rescaled probabilities underflow if the transitions are far apart. And their gradient is a
    # difference of counts, which cancels if the labels are fitted almost surely.
    unsafe = jnp.ptp(potentials.edges) > -np.log(float(info.tiny)) / 3
    unsafe |= 8 * info.eps * jnp.linalg.norm(counts) > resolution
    sums = when(unsafe, carefully, _rescaled(problem, potentials, counts))

    vector = problem.features.combine(_dual_params.coefficients(problem, sums.nodes))
    value = sums.loss / scale + (params**2).sum() / 2
    size = matmul(costs, abs(terms_along(layout, potentials, labels)) + 1) / scale
    variances = jnp.maximum(matmul(costs, sums.nodes * (1 - sums.nodes)), 0)
    # An edge is taken to be as uncertain as the labels at its ends are on average.
    doubt = jnp.nan_to_num(variances / matmul(costs, sums.nodes))
    edges = jnp.maximum(counts - sums.transitions, 0) * (
        doubt + doubt[:, None] - doubt * doubt[:, None]
    )
    return Evaluation(
        value=value,
        noise=4 * info.eps * (value + size),
        gradient=params - jnp.concatenate([vector, sums.transitions]),
        label_curvature=scale * variances,
        edge_curvature=scale * edges,
    )


def _rescaled(problem: ChainProblem, potentials: Potentials, counts: Array) -> _Sums:
    layout, costs = problem.layout, problem.token_costs
    top, shift = potentials.nodes.max(1), potentials.edges.max()
    kernel = jnp.exp(potentials.edges - shift)

    # Matrix products want the labels last, unlike `Layout.to_grid`.
    def on_grid(values: Array) -> Array:
        return jnp.take(values, layout.grid, axis=0, mode="clip")

    def ahead(before: Array, cell: tuple[Array, Array]) -> tuple[Array, tuple[Array, ...]]:
        factor, first = cell
        values = factor * jnp.where(first, 1, matmul(before, kernel))
        total = values.sum(1, keepdims=True)
        values *= 1 / total
        return values, (values, total)

    def back(carry: tuple[Array, Array], cell: tuple[Array, ...]) -> tuple[Any, Array]:
        (ratios, pairs), (factor, values, total, last, cost) = carry, cell
        onward = jnp.where(last, 1, matmul(ratios, kernel.T))
        pairs += matmul(jnp.where(last, 0, cost * values).T, ratios)
        return (onward * factor * (1 / total), pairs), values * onward

    factors = on_grid(jnp.exp(potentials.nodes - top[:, None]))
    first, last = (layout.to_grid(ends, True)[..., None] for ends in (layout.first, layout.last))
    ones = jnp.ones_like(factors[0])
    values, totals = jax.lax.scan(ahead, ones, (factors, first))[1]
    cells = factors, values, totals, last, layout.to_grid(costs)[..., None]
    start = ones, jnp.zeros_like(kernel)
    (_, pairs), nodes = jax.lax.scan(back, start, cells, reverse=True)

    terms = jnp.log(totals.ravel()[layout.cells]) + top + jnp.where(layout.first, 0, shift)
    terms -= terms_along(layout, potentials, problem.token_labels)
    nodes = nodes.reshape(-1, len(kernel))[layout.cells]
    return _Sums(matmul(costs, terms), nodes, counts - kernel * pairs)
