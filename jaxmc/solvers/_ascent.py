"""One step of accelerated proximal ascent, with a step size per row, backtracking and restarts.

It climbs the complete dual D, or one with a simpler R, such as the partial dual D_β.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxmc.problems import FlatProblem
from jaxmc.solvers._base import select


class Ascent(NamedTuple):
    """A dual with its V(a), and the same for the extrapolated point that the next step leaves."""

    vector: Array
    dual: Array
    ahead_vector: Array
    ahead_dual: Array
    momentum: Array
    smoothness: Array
    """The curvature of the objective, as a multiple of each row's own."""


def begin(problem: FlatProblem, dual: Array) -> Ascent:
    """At rest at this dual."""
    one, vector = jnp.ones((), problem.dtype), problem.dual_vector(dual)
    return Ascent(vector, dual, vector, dual, one, one * problem.num_rows)


def own_curvatures(problem: FlatProblem) -> Array:
    """C·s_i·K_ii. Rows without features or weight get a little, so that their steps are finite."""
    own = problem.row_costs * problem.features.norms**2
    return jnp.maximum(own, jnp.where(own.any(), 1e-6 * own.mean(), 1e-6))


class Response(NamedTuple):
    """How W follows V, for R itself or for what stands in for it."""

    primal: Callable[[Array], Array]
    least_slope: Array | float
    """Steps are no longer than this slope allows."""
    modulus: Array | float
    """One over the greatest slope."""

    @classmethod
    def exact(cls, problem: FlatProblem) -> Self:
        regularizer = problem.regularizer
        return cls(functools.partial(problem.mapped, regularizer.primal), 1, regularizer.modulus)


def step(problem: FlatProblem, state: Ascent, response: Response) -> Ascent:
    """A step on the dual that has this response."""
    features, costs, own = problem.features, problem.row_costs, own_curvatures(problem)
    size = 1 / (state.smoothness * own)
    ahead = response.primal(state.ahead_vector)
    slope = problem.violations(features.scores(ahead))
    dual = problem.row_loss.prox(state.ahead_dual + size[:, None] * slope, size)
    vector = problem.dual_vector(dual)

    def inner(a: Array, b: Array) -> Array:
        return (costs / size * (a * b).sum(-1)).sum()

    move = dual - state.ahead_dual
    bend = features.inner(response.primal(vector) - ahead, vector - state.ahead_vector)
    # The slack keeps rounding in V(a) from passing for curvature once the moves are tiny.
    slack = (16 * jnp.finfo(problem.dtype).eps) ** 2 * (costs * own * dual.sum(-1) ** 2).sum()
    too_long = bend.sum() > inner(move, move) + slack
    previous = jnp.where(inner(move, dual - state.dual) < 0, 1, state.momentum)
    momentum = (1 + jnp.sqrt(1 + 4 * previous**2)) / 2
    push = (previous - 1) / momentum
    accepted = Ascent(
        vector,
        dual,
        vector + push * (vector - state.vector),
        dual + push * (dual - state.dual),
        momentum,
        jnp.maximum(0.95 * state.smoothness, response.least_slope),
    )
    # No step is too long at this bound on the curvature.
    limit = (1 + features.joint) * problem.num_rows * problem.num_classes / response.modulus
    rejected = state._replace(smoothness=2 * state.smoothness)
    return select(too_long & (state.smoothness < limit), rejected, accepted)
