"""What the two solvers of label sequences share."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.problems import Certificate
from jaxmc.solvers._base import Goal, Solver


class ChainSolver(Solver):
    """A solver whose steps give an estimate of the gap, so that few certificates are needed."""

    estimates: ClassVar[bool] = True

    @abc.abstractmethod
    def estimate(self, problem: Any, state: Any) -> Certificate:
        """A guess at the certificate of the state after a step."""

    def pursue(
        self, problem: Any, state: Any, steps: Array, goal: Goal
    ) -> tuple[Any, Array, Array]:
        def step(carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            state = self.step(problem, carry[0])
            guess = self.estimate(problem, state)
            return state, carry[1] + 1, goal(guess) | ~jnp.isfinite(guess.scaled_gap)

        state, taken, _ = jax.lax.while_loop(
            lambda carry: (carry[1] < steps) & ~carry[2],
            step,
            (state, jnp.int32(0), jnp.array(False)),
        )
        return state, taken, jnp.array(False)
