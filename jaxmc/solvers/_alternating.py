"""The alternation of Lei et al. (2015): climb D_β, update β from W = βV, and repeat."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc.losses._base import pairing
from jaxmc.problems import FlatProblem
from jaxmc.solvers import _ascent
from jaxmc.solvers._base import DualSolver

# A warm start gives each block at least this share of the longest, so that it can grow back.
_LEAST_SHARE = 1e-3


class _State(NamedTuple):
    ascent: _ascent.Ascent
    beta: Array


@dataclasses.dataclass(frozen=True)
class Alternating(DualSolver):
    """Alternates a β-weighted solve, by accelerated ascent, with the closed-form update of β.

    It stops on the complete gap, and takes any norm_order. At 2 it is `DualAscent`.
    """

    check_every: ClassVar[int] = 20
    default_max_steps: ClassVar[int] = 100_000

    def init(self, problem: FlatProblem, params: Array, dual: Array) -> _State:
        return _State(_ascent.begin(problem, dual), first_beta(problem, params))

    def step(self, problem: FlatProblem, state: _State) -> _State:
        return state._replace(ascent=_ascent.step(problem, state.ascent, state.beta))

    def advance(self, problem: FlatProblem, state: _State, steps: Array) -> _State:
        beta = next_beta(problem, state.beta, state.ascent.vector, state.ascent.dual)
        return super().advance(problem, state._replace(beta=beta), steps)

    def propose(self, problem: FlatProblem, state: _State) -> tuple[Array, Array]:
        return problem.features.lower(state.ascent.vector) * state.beta, state.ascent.dual


def first_beta(problem: FlatProblem, params: Array) -> Array:
    """The β to start from; uniform at W = 0."""
    if problem.euclidean:
        return jnp.ones(problem.num_blocks, problem.dtype)
    lengths = problem.block_lengths(problem.features.lift(params))
    return problem.regularizer.beta(jnp.maximum(lengths, _LEAST_SHARE * lengths.max()))


def loss_gap(problem: FlatProblem, dual: Array, violations: Array) -> Array:
    """The losses' part of the gap, without any allowance for rounding."""
    loss = problem.row_loss
    gaps = loss.value(violations) - pairing(dual, violations) + loss.potential(dual)
    return (problem.row_costs * gaps).sum()


def next_beta(problem: FlatProblem, beta: Array, vector: Array, dual: Array) -> Array:
    """The β of W = βV(a), once the weighted solve's gap is below what this β costs."""
    if problem.euclidean:
        return beta
    regularizer = problem.regularizer
    violations = problem.violations(problem.features.scores(vector) * beta)
    lengths = problem.block_lengths(vector)
    imbalance = regularizer.conjugate(lengths**2) - (beta * lengths**2).sum() / 2
    solved = loss_gap(problem, dual, violations) <= imbalance
    return jnp.where(solved, regularizer.beta(beta * lengths), beta)
