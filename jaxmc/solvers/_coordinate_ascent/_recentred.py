"""Coordinate ascent for an entrywise regulariser with little or no modulus.

R gains (ρ/2)‖W - center‖², and the centre moves to W after each step. That is the proximal point
method, with its subproblems barely solved. It need not converge, so it only starts a `Relay`.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc.features._explicit import explicit
from jaxmc.problems import FlatProblem
from jaxmc.regularizers import Regularizer
from jaxmc.solvers._base import FlatSolver, Goal
from jaxmc.solvers._coordinate_ascent._solver import CoordinateAscent

# ρ, for rows of length 1.
_DAMPING = 0.06
# Progress is slow if the steps between two checks do not shorten the centre's move by this much.
_PACE = 1.1


@dataclasses.dataclass(frozen=True)
class _Damped(Regularizer):
    """R + (ρ/2)‖W‖². The centre's term is linear, so it joins V."""

    base: Regularizer
    damping: Array

    entrywise: ClassVar[bool] = True

    @property
    def modulus(self) -> Array:
        return self.base.modulus + self.damping

    def value(self, params: Array) -> Array:
        return self.base.value(params) + self.damping * (params**2).sum() / 2

    def conjugate(self, vector: Array) -> Array:
        return (self.primal(vector) * vector).sum() - self.value(self.primal(vector))

    def primal(self, vector: Array) -> Array:
        return self.base.prox(vector * (1 / self.damping), 1 / self.damping)

    def prox(self, point: Array, step: ArrayLike) -> Array:
        share = 1 / (1 + step * self.damping)
        return self.base.prox(share * point, share * step)


class _State(NamedTuple):
    ascent: Any
    center: Array
    move: Array


@dataclasses.dataclass(frozen=True)
class Recentred(FlatSolver):
    check_every: ClassVar[int] = 32

    def init(self, problem: FlatProblem, params: Array, dual: Array) -> _State:
        ascent = CoordinateAscent().init(_damped(problem), params, dual)
        unknown = jnp.array(jnp.inf, problem.dtype)
        state = _recentred(problem, _State(ascent, jnp.zeros_like(params), unknown), params)
        return state._replace(move=unknown)

    def step(self, problem: FlatProblem, state: _State) -> _State:
        damped = _damped(problem)
        ascent = CoordinateAscent().step(damped, state.ascent)
        params = CoordinateAscent().propose(damped, ascent)[0]
        return _recentred(problem, state._replace(ascent=ascent), params)

    def pursue(
        self, problem: FlatProblem, state: _State, steps: Array, goal: Goal
    ) -> tuple[_State, Array, Array]:
        later = self.advance(problem, state, steps)
        return later, steps, (steps > 0) & ~(_PACE * later.move < state.move)

    def propose(self, problem: FlatProblem, state: _State) -> tuple[Array, Array]:
        return state.center, state.ascent.shifts


def _damping(problem: FlatProblem) -> Array:
    size = problem.features.norms.mean()
    return jnp.where(size > 0, _DAMPING * size, 1)


def _damped(problem: FlatProblem) -> FlatProblem:
    return problem.but(regularizer=_Damped(problem.regularizer, _damping(problem)))


def _recentred(problem: FlatProblem, state: _State, center: Array) -> _State:
    move = center - state.center
    arranged = state.ascent.arranged + _damping(problem) * explicit(problem.features).arrange(move)
    return _State(state.ascent._replace(arranged=arranged), center, jnp.linalg.norm(move))
