"""Block-coordinate pairwise Frank-Wolfe on the max hinge's dual.

A round lists the edges of each sequence's most violated labelling beside those that have mass.
Then `_pairwise` passes over the listed edges alone.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics import serial
from jaxmc._numerics.serial import get, loop, put, when
from jaxmc.problems import Certificate, ChainProblem
from jaxmc.problems.chain import _flows
from jaxmc.problems.chain._dual_params import dual_params
from jaxmc.problems.chain._flows import Flows
from jaxmc.problems.chain._objectives import most_violated
from jaxmc.solvers._base import Goal
from jaxmc.solvers._chain import _pairwise
from jaxmc.solvers._chain._damping import Damping
from jaxmc.solvers._chain._solver import ChainSolver


class _State(NamedTuple):
    params: Array
    vector: Array
    """V."""
    flows: Flows
    counts: Array
    """The slots of each token that may be in use."""
    path: Array
    value: Array
    gap: Array
    rounds: Array
    damping: Damping


@dataclasses.dataclass(frozen=True)
class FrankWolfe(ChainSolver):
    """A step is one round, with one Viterbi pass."""

    check_every: ClassVar[int] = 50
    default_max_steps: ClassVar[int] = 20_000

    def init(self, problem: ChainProblem, params: Array, dual: Array) -> _State:
        labels, zero = problem.token_labels, jnp.zeros((), problem.dtype)
        flows, counts = Flows.of(dual), jnp.full_like(labels, dual.shape[1])
        damping = Damping.initial(problem, _flows.expected_costs(problem, flows))
        return _State(params, params, flows, counts, labels, zero, zero, jnp.int32(0), damping)

    def pursue(
        self, problem: ChainProblem, state: _State, steps: Array, goal: Goal
    ) -> tuple[_State, Array, Array]:
        # V is summed afresh, since its updates drift by their rounding.
        vector = dual_params(problem, _flows.marginals(problem, state.flows))
        return super().pursue(problem, state._replace(vector=vector), steps, goal)

    def advance(self, problem: ChainProblem, state: _State, steps: Array) -> _State:
        return self.pursue(problem, state, steps, lambda _: jnp.array(False))[0]

    def step(self, problem: ChainProblem, state: _State) -> _State:
        edges = _flows.sources_along(problem, state.path), state.path
        blank = jax.tree.map(jnp.zeros_like, (state.flows, state.counts))
        flows, counts = _relist((state.flows, state.counts, *edges), blank)
        factor, costs = state.damping.factor, problem.token_costs
        start = state.params + (state.vector - state.params) / factor
        params, masses = _pairwise.ascend(
            problem, costs / factor, start, flows, counts, state.rounds
        )
        vector, flows = state.vector + factor * (params - start), flows._replace(masses=masses)

        path, losses = most_violated(problem, params)
        value = problem.objective(losses, (params**2).sum() / 2)
        shares, rounds = _flows.expected_costs(problem, flows), state.rounds + 1
        gap = jnp.maximum(value / problem.lam - (costs * shares).sum() + (vector**2).sum() / 2, 0)
        norm_gap = ((params - vector) ** 2).sum() / 2
        damping = state.damping.updated(problem, shares, gap, norm_gap, rounds)
        return _State(params, vector, flows, counts, path, value, gap, rounds, damping)

    def estimate(self, problem: Any, state: _State) -> Certificate:
        return Certificate.estimate(problem, state.params, state.value, state.gap)

    def propose(self, problem: ChainProblem, state: _State) -> tuple[Array, Array]:
        return state.params, state.flows.as_dual()


@serial.kernel
def _relist(
    inputs: tuple[Flows, Array, Array, Array], blank: tuple[Flows, Array]
) -> tuple[Flows, Array]:
    """Keeps each token's edges that have mass, and adds a given one if there is room."""
    old, old_counts, sources, targets = inputs

    def visit(token: Array, lists: tuple[Flows, Array]) -> tuple[Flows, Array]:
        def append(edge: Flows, wanted: Array, filled: tuple[Flows, Array]) -> tuple[Flows, Array]:
            def write(flows: Flows) -> Flows:
                return jax.tree.map(lambda a, b: put(a, b, token, filled[1]), flows, edge)

            return when(wanted, write, filled[0]), filled[1] + wanted

        def keep(slot: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
            edge = jax.tree.map(lambda field: get(field, token, slot), old)
            same = (edge.sources == new.sources) & (edge.targets == new.targets)
            return append(edge, edge.masses > 0, carry[0]), carry[1] | (same & (edge.masses > 0))

        new = Flows(get(sources, token), get(targets, token), jnp.zeros((), old.masses.dtype))
        start = (lists[0], jnp.int32(0)), jnp.array(False)
        filled, listed = loop(0, get(old_counts, token), keep, start)
        flows, count = append(new, ~listed & (filled[1] < old.masses.shape[1]), filled)
        return flows, put(lists[1], count, token)

    return loop(0, len(sources), visit, blank)
