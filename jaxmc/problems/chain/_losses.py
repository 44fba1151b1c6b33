"""The loss of each sequence, and the rounding error of the recursions that give it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import Product, gamma, underflow
from jaxmc.losses import MaxEnt, MaxHinge
from jaxmc.losses._base import is_label
from jaxmc.problems.chain._layout import Layout
from jaxmc.problems.chain._recursions import Messages, Potentials, forward, violations

if TYPE_CHECKING:
    from jaxmc.problems.chain._problem import ChainProblem


def augment(
    scores: Array, transitions: Array, labels: Array, scale: Any, margin: Any
) -> Potentials:
    """`scale` times the scores, with a margin added at every wrong label: one, or each token's."""
    margin = jnp.asarray(margin, scores.dtype)[..., None]
    margins = jnp.where(is_label(labels, len(transitions)), 0, margin)
    return Potentials(scale * (scores + margins), scale * transitions)


def potential_error(
    layout: Layout, scores: Product, transitions: Array, scale: Any, margin: Any
) -> Array:
    """D_i: the recursions are exact for some potentials under which no labelling of sequence i is
    further than this from its exact potential."""
    dtype = transitions.dtype
    size = abs(scores.value).max(1) + abs(margin) + abs(transitions).max()
    error = scale * (scores.error + underflow(8, dtype))
    error += gamma(40, dtype) * (scale * size + len(transitions))
    return (1 + gamma(layout.padded_length + 8, dtype)) * layout.total(error)


def scaled_losses(
    layout: Layout, messages: Messages, edges: Array, labels: Array, soft: bool
) -> Array:
    """`scale` times each sequence's loss, as a sum of non-negative terms."""
    loss = MaxEnt() if soft else MaxHinge()
    return layout.total(loss.value(violations(layout, messages, edges, labels)))


class Losses(NamedTuple):
    """Each sequence's loss, with what it was computed from."""

    values: Array
    error: Array
    potential_error: Array
    potentials: Potentials
    messages: Messages


def bounded_losses(problem: ChainProblem, scores: Product, transitions: Array) -> Losses:
    """The losses under these scores of the tokens."""
    layout, labels, soft = problem.layout, problem.token_labels, problem.loss.smooth
    scale, margin = problem.scale_and_margin
    potentials = augment(scores.value, transitions, labels, scale, margin)
    messages = forward(layout, potentials, soft)
    values = scaled_losses(layout, messages, potentials.edges, labels, soft) / scale
    shift = potential_error(layout, scores, transitions, scale, margin)
    error = 2 * shift / scale + gamma(layout.padded_length + 16, problem.dtype) * values
    return Losses(values, error, shift, potentials, messages)
