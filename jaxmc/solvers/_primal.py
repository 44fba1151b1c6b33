"""Any optax optimiser on P(W), with a dual carried along to certify it."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxmc._dispatch import generic
from jaxmc.problems._objectives import primal_objective
from jaxmc.problems.flat._problem import Problem
from jaxmc.solvers._alternating import Alternating
from jaxmc.solvers._base import Solver, select


@generic
def companion(problem: Problem) -> Solver:
    """The dual solver that runs beside the optimiser."""
    del problem
    return Alternating()


class _State(NamedTuple):
    params: Array
    """The iterate with the least objective so far. Subgradient steps do not always descend."""
    value: Array
    iterate: Array
    optimizer_state: Any
    companion: Any
    """The state of the dual solver."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Primal(Solver):
    """Full-batch steps of an optax optimiser, such as `optax.lbfgs()` or `optax.adam(1e-2)`.

    A hinge's subgradient is useless as a dual, so there dual ascent runs beside the optimiser,
    to bound its distance from the optimum. Reuse one `Primal` object to reuse its compilation.
    """

    optimizer: optax.GradientTransformation

    check_every: ClassVar[int] = 10
    default_max_steps: ClassVar[int] = 10_000

    def require(self, problem: object) -> None:
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise ValueError(
                "Primal needs an optax optimiser such as optax.adam(1e-2), "
                f"but got {self.optimizer!r}"
            )

    def init(self, problem: Problem, params: Array, dual: Array) -> _State:
        return _State(
            params=params,
            value=primal_objective(problem, params),
            iterate=params,
            optimizer_state=jax.tree.map(jnp.asarray, self.optimizer.init(params)),
            companion=companion(problem).init(problem, params, dual),
        )

    def step(self, problem: Problem, state: _State) -> _State:
        objective = functools.partial(primal_objective, problem)
        value, grad = jax.value_and_grad(objective)(state.iterate)
        updates, optimizer_state = optax.with_extra_args_support(self.optimizer).update(
            grad, state.optimizer_state, state.iterate, value=value, grad=grad, value_fn=objective
        )
        return state._replace(
            iterate=optax.apply_updates(state.iterate, updates),
            optimizer_state=optax.tree.cast_like(optimizer_state, state.optimizer_state),
        )

    def advance(self, problem: Problem, state: _State, steps: Array) -> _State:
        state = super().advance(problem, state, steps)
        if problem.loss.smooth:
            return state._replace(params=state.iterate)
        value = primal_objective(problem, state.iterate)
        # A non-finite iterate is passed on, so that the loop reports it.
        worse = jnp.isfinite(value) & (value > state.value)
        params, value = select(worse, (state.params, state.value), (state.iterate, value))
        beside = companion(problem).advance(problem, state.companion, steps)
        return state._replace(params=params, value=value, companion=beside)

    def propose(self, problem: Problem, state: _State) -> tuple[Array, Array]:
        return state.params, companion(problem).propose(problem, state.companion)[1]
