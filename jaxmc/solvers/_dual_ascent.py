"""Accelerated proximal ascent on D(a), with a step size per row, backtracking and restarts."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.problem import Problem
from jaxmc.solvers._base import Solver, select


class AscentState(NamedTuple):
    """A dual with its V(a), and the same for the extrapolated point that the next step leaves."""

    params: Array
    dual: Array
    ahead_params: Array
    ahead_dual: Array
    momentum: Array
    smoothness: Array
    """The curvature of D, as a multiple of each row's own."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class DualAscent(Solver):
    """Accelerated projected ascent on the dual. A step is two matrix products and a prox."""

    _check_every: ClassVar[int] = 20
    _default_max_steps: ClassVar[int] = 100_000

    def _init(self, problem: Problem, params: Array, dual: Array) -> AscentState:
        one = jnp.ones((), problem.dtype)
        # The first step has no momentum, so it ignores `params`, which may well beat V(a).
        ahead = problem._dual_params(dual)
        return AscentState(params, dual, ahead, dual, one, one * problem.num_rows)

    def _step(self, problem: Problem, state: AscentState) -> AscentState:
        costs = problem._row_costs
        own = costs * problem.features.norms**2
        # Rows without features or weight have no curvature, and take long but finite steps.
        floor = jnp.where(own.any(), 1e-6 * own.mean(), 1e-6)
        step = 1 / (state.smoothness * jnp.maximum(own, floor))
        slope = problem._violations(problem.features.scores(state.ahead_params))
        dual = problem.loss.prox(state.ahead_dual + step[:, None] * slope, step)
        params = problem._dual_params(dual)

        def inner(a: Array, b: Array) -> Array:
            return (costs / step * (a * b).sum(-1)).sum()

        move = dual - state.ahead_dual
        # The slack keeps rounding in V(a) from passing for curvature once the moves are tiny.
        slack = (16 * jnp.finfo(problem.dtype).eps) ** 2 * (costs * own * dual.sum(-1) ** 2).sum()
        too_long = jnp.sum((params - state.ahead_params) ** 2) > inner(move, move) + slack
        previous = jnp.where(inner(move, dual - state.dual) < 0, 1, state.momentum)
        momentum = (1 + jnp.sqrt(1 + 4 * previous**2)) / 2
        push = (previous - 1) / momentum
        accepted = AscentState(
            params,
            dual,
            params + push * (params - state.params),
            dual + push * (dual - state.dual),
            momentum,
            jnp.maximum(0.95 * state.smoothness, 1),
        )
        # No step is too long at n·c, which bounds the curvature.
        limit = problem.num_rows * problem.num_classes
        rejected = state._replace(smoothness=2 * state.smoothness)
        return select(too_long & (state.smoothness < limit), rejected, accepted)
