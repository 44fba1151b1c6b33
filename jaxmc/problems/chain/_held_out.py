"""From a ball of parameters to what it proves about one sequence."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array

from jaxmc.problems._base import Reading
from jaxmc.problems.chain._losses import augment, bounded_losses, potential_error
from jaxmc.problems.chain._recursions import (
    Messages,
    Potentials,
    backtrack,
    forward,
    split,
    violations,
)

if TYPE_CHECKING:
    from jaxmc.problems.chain._problem import ChainProblem


def read(problem: ChainProblem, row: Array, params: Array, radius: Array) -> Reading:
    """What holds for all parameters within `radius` of these."""
    one, (emissions, transitions) = problem.sequence(row), split(params)
    layout, scores = one.layout, one.features.bounded_scores(emissions)

    def leads(messages: Messages, labels: Array) -> Array:
        """Each token's largest violation. If all are negative, the largest is minus the lead of
        `labels` over the next best labelling."""
        largest = violations(layout, messages, transitions, labels).max(1)
        return jnp.where(layout.real, largest, -jnp.inf)

    def rounding(margin: Array | float) -> Array:
        return 2 * potential_error(layout, scores, transitions, 1.0, margin)[0]

    messages = forward(layout, Potentials(scores.value, transitions), False)
    prediction = backtrack(layout, messages, transitions)
    truth = leads(messages, one.token_labels)
    margin = -jnp.where(truth.max() > 0, jnp.maximum(truth, 0).sum(), truth.max())
    moved = one.widen(radius * one.reach[0])
    score_error = moved + rounding(0.0)

    # A rival that differs in a few tokens can gain only what those tokens reach.
    bonus = one.widen(radius * one.token_reach)
    favoured = forward(layout, augment(scores.value, transitions, prediction, 1.0, bonus), False)
    certified = leads(favoured, prediction).max() < -rounding(bonus)
    certified |= leads(messages, prediction).max() < -score_error
    losses = bounded_losses(one, scores, transitions)
    details = {
        "transitions": transitions,
        "margin": margin,
        "loss": losses.values[0],
        "loss_error": one.widen(moved + losses.error[0]),
        "prediction": layout.padded(prediction, -1)[0],
        "certified": certified,
    }
    # The margin is a sum over the tokens.
    score_error += one.widen(abs(margin)) - abs(margin)
    return Reading(layout.padded(scores.value)[0], score_error, details)
