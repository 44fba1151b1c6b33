"""Projected ascent on the complete dual D(a): Lei et al. (2015), Problem 11."""

import dataclasses
from typing import ClassVar

from jax import Array

from jaxmc.problems import FlatProblem
from jaxmc.solvers import _ascent
from jaxmc.solvers._ascent import Ascent, Response
from jaxmc.solvers._base import DualSolver


@dataclasses.dataclass(frozen=True)
class DualAscent(DualSolver):
    """Accelerated projected ascent on the dual. A step is two matrix products and a prox."""

    check_every: ClassVar[int] = 20
    default_max_steps: ClassVar[int] = 100_000

    def require(self, problem: FlatProblem) -> None:
        super().require(problem)
        advice = "here the complete dual is not smooth, so use Newton() or Alternating()"
        problem.require_strong_convexity("DualAscent", advice)

    def init(self, problem: FlatProblem, params: Array, dual: Array) -> Ascent:
        return _ascent.begin(problem, dual)

    def step(self, problem: FlatProblem, state: Ascent) -> Ascent:
        return _ascent.step(problem, state, Response.exact(problem))

    def propose(self, problem: FlatProblem, state: Ascent) -> tuple[Array, Array]:
        return problem.features.lower(Response.exact(problem).primal(state.vector)), state.dual
