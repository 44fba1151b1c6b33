"""What a solver offers, and what solving returns."""

import abc
import dataclasses
import enum
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.problems.flat._certificate import Certificate
from jaxmc.problems.flat._problem import Problem

Goal = Callable[[Certificate], Array]


class Status(enum.IntEnum):
    """Why a solver stopped. The gap is true in every case, and infinite in the last."""

    CONVERGED = 0
    STEP_CAP = 1
    ROUNDING_FLOOR = 2
    NON_FINITE = 3
    NOT_CONVEX = 4

    @property
    def advice(self) -> str:
        """What to do about it."""
        return (
            "The tolerance was met.",
            "Raise max_steps, scale the features, or use the default solver.",
            "This precision cannot prove more: loosen the tolerance, or use float64.",
            "A value overflowed: lower the learning rate, or scale the features.",
            "Nothing is proved: a Composite must be convex, and a kernel positive semidefinite.",
        )[self]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution:
    """The best iterate of a solver, with dual_value <= min P <= primal_value."""

    params: Array
    """(d, c), with scores `x @ params`; for a kernel, (n, c), with scores `K @ params`; for
    candidate lists, (d,); for label sequences, (d + c, c): emissions, then transitions."""
    dual: Array
    """(n, c): the feasible dual a, zero at the label and independent of the weights' scale.
    docs/chains.md has its form for label sequences."""
    primal_value: Array
    dual_value: Array
    gap: Array
    """A bound on P(params) - min P that allows for rounding."""
    steps: Array
    status: Array
    """A `Status`, as an integer."""

    @property
    def converged(self) -> Array:
        """Whether the tolerance was met."""
        return self.status == int(Status.CONVERGED)


class Solver(abc.ABC):
    """An update rule. It only proposes iterates: one shared loop certifies them and stops."""

    check_every: ClassVar[int]
    default_max_steps: ClassVar[int]
    estimates: ClassVar[bool] = False
    """Whether its steps cost so much less than a certificate that it guesses when one is due."""

    def require(self, problem: Any) -> None:
        """Refuses a problem that this solver cannot take, before any tracing."""
        del problem

    @abc.abstractmethod
    def init(self, problem: Any, params: Array, dual: Array) -> Any:
        """The state, any pytree, at these parameters and this feasible dual."""

    @abc.abstractmethod
    def step(self, problem: Any, state: Any) -> Any:
        """The state after one update."""

    @abc.abstractmethod
    def propose(self, problem: Any, state: Any) -> tuple[Array, Array]:
        """The parameters and the dual to certify."""

    def advance(self, problem: Any, state: Any, steps: Array) -> Any:
        """The state for the next check, `steps` updates later."""
        return jax.lax.fori_loop(0, steps, lambda _, state: self.step(problem, state), state)

    def pursue(
        self, problem: Any, state: Any, steps: Array, goal: Goal
    ) -> tuple[Any, Array, Array]:
        """`_advance`, which may stop early if the goal seems met. It returns the steps taken too,
        and whether another method would be faster from here."""
        del goal
        return self.advance(problem, state, steps), steps, jnp.array(False)


class DualSolver(Solver):
    """A solver that needs the loss's conjugate."""

    def require(self, problem: Problem) -> None:
        if not problem.loss.has_dual:
            raise ValueError(
                f"{type(self).__name__} needs a dual, which Composite lacks: use Newton() or "
                "Primal(optimizer)"
            )


def select(condition: Array, chosen: Any, other: Any) -> Any:
    """`jnp.where` on two pytrees, for one condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)
