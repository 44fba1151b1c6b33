"""Forward-backward and Viterbi in the logarithmic domain, where no scale overflows.

docs/chains.md bounds their rounding, operation by operation. Arrays of messages are on the grid.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.indices import same_index
from jaxmc.losses._base import is_label
from jaxmc.problems.chain._layout import Layout


class Potentials(NamedTuple):
    """A labelling z has the potential Σ_t nodes[t, z_t] + Σ_t edges[z_(t-1), z_t]."""

    nodes: Array
    edges: Array


class Messages(NamedTuple):
    """For each token and label, the maximum or soft maximum over the labellings that end there."""

    values: Array
    """Less the largest of the token's."""
    arrivals: Array
    """Before the token's own potential is added."""


class Marginals(NamedTuple):
    """A distribution over the labellings of each sequence, as far as V and its error need it."""

    nodes: Array
    """(N, c): the probability of each label."""
    strays: Array
    """(N,): the probability that the edge into a token is not the true one."""
    rivals: Array
    """(c, c, lanes): the weighted sum of the probabilities of those edges, in each lane."""


def split(params: Any) -> tuple[Any, Any]:
    """The (d, c) emissions, and the (c, c) transitions from a row's label to a column's."""
    return params[: -params.shape[1]], params[-params.shape[1] :]


def forward(layout: Layout, potentials: Potentials, soft: bool) -> Messages:
    """The sum-product recursion if `soft`, and otherwise the max-sum one."""

    # Differentiation would otherwise keep c² numbers for each token.
    @jax.checkpoint
    def step(before: Array, cell: tuple[Array, Array]) -> tuple[Array, Messages]:
        nodes, first = cell
        joint = before[:, None] + potentials.edges[:, :, None]
        arrivals = jax.lax.stop_gradient(joint.max(0))
        if soft:
            arrivals += jnp.log(jnp.exp(joint - arrivals).sum(0))
        arrivals = jnp.where(first, 0, arrivals)
        values = arrivals + nodes
        values -= jax.lax.stop_gradient(values.max(0))
        return values, Messages(values, arrivals)

    nodes = layout.to_grid(potentials.nodes)
    cells = nodes, layout.to_grid(layout.first, True)
    return jax.lax.scan(step, jnp.zeros_like(nodes[0]), cells)[1]


def backtrack(layout: Layout, messages: Messages, edges: Array) -> Array:
    """Each token's label in the best labelling, from max-sum messages."""

    def step(following: Array, cell: tuple[Array, Array]) -> tuple[Array, Array]:
        values, last = cell
        values += jnp.where(last, 0, edges[:, following])
        # Two plain reductions are much faster than argmax.
        order = jnp.arange(len(edges), dtype=jnp.int32)[:, None]
        labels = jnp.where(values == values.max(0), order, len(edges) - 1).min(0)
        return labels, labels

    cells = messages.values, layout.to_grid(layout.last, True)
    start = jnp.zeros(layout.grid.shape[1], jnp.int32)
    return layout.from_grid(jax.lax.scan(step, start, cells, reverse=True)[1])


def viterbi(layout: Layout, potentials: Potentials) -> Array:
    """Each token's label in the best labelling."""
    potentials = jax.lax.stop_gradient(potentials)
    return backtrack(layout, forward(layout, potentials, False), potentials.edges)


def backward(
    layout: Layout, messages: Messages, edges: Array, labels: Array, weights: Array
) -> Marginals:
    """The marginals, from sum-product messages, for true labels and weights of the tokens."""
    order = jnp.arange(len(edges))[:, None]

    def step(
        carry: tuple[Array, Array], cell: tuple[Array, ...]
    ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        (following, rivals), (values, last, label, next_label, weight) = carry, cell
        # A last token is followed by label 0, over an edge without a potential.
        joint = values[:, None] + jnp.where(last, 0, edges[:, :, None])
        following = jnp.where(last, order == 0, following)
        # These numbers define the distribution, so every use must see the same ones.
        terms = jax.lax.optimization_barrier(jnp.exp(joint - joint.max(0)))
        pairs = terms * (following / terms.sum(0))
        nodes = pairs.sum(1)
        true = same_index(label, order)[:, None] & same_index(next_label, order)
        pairs = jnp.where(last | true, 0, pairs)
        # Two sums of c terms have a smaller error bound than one of c².
        strays = jax.lax.optimization_barrier(pairs.sum(0)).sum(0)
        return (nodes, rivals + weight * pairs), (nodes, strays)

    columns = map(layout.to_grid, (labels, jnp.roll(labels, -1), weights))
    cells = messages.values, layout.to_grid(layout.last, True), *columns
    blank = jnp.zeros_like(messages.values[0])
    start = blank, jnp.zeros((len(edges), *blank.shape), blank.dtype)
    (_, rivals), (nodes, strays) = jax.lax.scan(step, start, cells, reverse=True)
    return Marginals(layout.from_grid(nodes), jnp.roll(layout.from_grid(strays), 1), rivals)


def violations(layout: Layout, messages: Messages, edges: Array, labels: Array) -> Array:
    """(N, c): the lead over `labels` of leaving them for the last time at this token and label,
    against all labellings that join them there; -inf at the label itself.

    A sequence's loss is the sum over its tokens of the ordinary loss of these.
    """
    onward = jnp.where(layout.last[:, None], 0, edges.T[jnp.roll(labels, -1)])
    values = layout.from_grid(messages.values) + onward
    values -= jnp.take_along_axis(values, labels[:, None], 1)
    return jnp.where(is_label(labels, len(edges)), -jnp.inf, values)


def terms_along(layout: Layout, potentials: Potentials, labels: Array) -> Array:
    """Each token's part of the potential of a labelling."""
    edges = jnp.where(layout.first, 0, potentials.edges[jnp.roll(labels, 1), labels])
    return jnp.take_along_axis(potentials.nodes, labels[:, None], 1)[:, 0] + edges
