"""Dual ascent on a few rows at a time, so that a step reads only their rows of a Gram matrix."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.problem import Problem
from jaxmc.solvers import _ascent
from jaxmc.solvers._alternating import first_beta, next_beta
from jaxmc.solvers._base import DualSolver

_ROWS = 256
_INNER_STEPS = 30


class _State(NamedTuple):
    vector: Array
    dual: Array
    beta: Array
    smoothness: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Decomposition(DualSolver):
    """Each step climbs the dual of the rows that promise most. It suits large kernel problems
    whose solution has few support vectors. β is updated as in `Alternating`."""

    _check_every: ClassVar[int] = 16
    _default_max_steps: ClassVar[int] = 20_000

    def _init(self, problem: Problem, params: Array, dual: Array) -> _State:
        smoothness = jnp.asarray(min(_ROWS, problem.num_rows), problem.dtype)
        return _State(problem._dual_vector(dual), dual, first_beta(problem, params), smoothness)

    def _step(self, problem: Problem, state: _State) -> _State:
        beta = next_beta(problem, state.beta, state.vector, state.dual)
        scores = problem.features.scores(state.vector) * beta
        rows = _most_promising(problem, state.dual, scores)
        part, before = problem._take(rows), state.dual[rows]
        start = _ascent.begin(part, before, state.smoothness)
        offset = scores[rows] - part.features.scores(start.vector) * beta
        end = jax.lax.fori_loop(
            0, _INNER_STEPS, lambda _, ascent: _ascent.step(part, ascent, beta, offset), start
        )
        change = problem.features.adjoint(part._coefficients(end.dual - before), rows)
        return _State(
            state.vector + change, state.dual.at[rows].set(end.dual), beta, end.smoothness
        )

    def _propose(self, problem: Problem, state: _State) -> tuple[Array, Array]:
        # Unlike the sum of all changes, this is exactly zero off the support vectors.
        params = problem.features.combine(problem._coefficients(state.dual))
        return params * state.beta, state.dual


def _most_promising(problem: Problem, dual: Array, scores: Array) -> Array:
    """The rows where a step on that row alone would gain most."""
    own = _ascent.own_curvatures(problem)
    point = dual + problem._violations(scores) / own[:, None]
    gains = problem._row_costs * own * ((problem._row_loss.prox(point, 1 / own) - dual) ** 2).sum(1)
    # Only float32 has a fast selection on CPUs.
    shares = (gains / jnp.where(gains.any(), gains.max(), 1)).astype(jnp.float32)
    return jax.lax.top_k(shares, min(_ROWS, problem.num_rows))[1]
