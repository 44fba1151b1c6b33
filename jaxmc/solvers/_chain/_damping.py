"""How strongly Frank-Wolfe's rounds are held to the last parameters.

A dual step is as short as C is large, so the passes that carry a probability to its bound grow with
C. A round therefore minimises P/lam + (factor - 1)·‖W - last W‖²/2, whose steps are `factor` times
as long. That is the proximal point method, with the same solution and the same feasible duals.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxmc.problems import ChainProblem
from jaxmc.solvers._base import select

_FIRST_PULL = 3.0
_WINDOW = 50


class Damping(NamedTuple):
    """Inexact rounds can oscillate, and a large factor is slow where the regulariser decides. So
    the factor falls towards 1, where every round raises the dual, whenever progress stalls."""

    factor: Array
    pull: Array
    """How far a token's own dual may move its scores on average."""
    least_gap: Array
    """In this window of rounds."""
    previous_gap: Array

    @classmethod
    def initial(cls, problem: ChainProblem, shares: Array) -> Self:
        """For these probabilities of wrong labels."""
        pull, infinity = (jnp.asarray(value, problem.dtype) for value in (_FIRST_PULL, jnp.inf))
        return cls(jnp.maximum(_mean_pull(problem, shares) / pull, 1), pull, infinity, infinity)

    def updated(
        self, problem: ChainProblem, shares: Array, gap: Array, norm_gap: Array, rounds: Array
    ) -> Self:
        """After that many rounds. `norm_gap` is the part ½‖W - V‖² of the gap."""
        least, due = jnp.minimum(self.least_gap, gap), rounds % _WINDOW == 0
        lagging = (2 * least > self.previous_gap) & (2 * norm_gap > gap)
        stalled = due & (self.factor > 1) & (lagging | (least > self.previous_gap))
        pull = jnp.where(stalled, 2 * self.pull, self.pull)
        factor = jnp.clip(_mean_pull(problem, shares) / pull, 1, 2 * self.factor)
        gaps = select(due, (jnp.full_like(gap, jnp.inf), least), (least, self.previous_gap))
        return type(self)(factor, pull, *gaps)


def _mean_pull(problem: ChainProblem, shares: Array) -> Array:
    pulls = problem.token_costs * shares * (problem.features.norms**2 + 1)
    return pulls.sum() / jnp.maximum((pulls > 0).sum(), 1).astype(problem.dtype)
