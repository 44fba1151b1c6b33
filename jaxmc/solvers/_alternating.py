"""The alternation of Lei et al. (2015): climb D_β, update β from W = βV, and repeat.

Another regulariser has no β. It gains (ρ/2)‖W - center‖², and the centre moves to W instead: the
proximal point method.
"""

import dataclasses
import functools
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc.losses._base import pairing
from jaxmc.problems import FlatProblem
from jaxmc.regularizers._block_norm import block_norm
from jaxmc.solvers import _ascent
from jaxmc.solvers._ascent import Response
from jaxmc.solvers._base import DualSolver

# A warm start gives each block at least this share of the longest, so that it can grow back.
_LEAST_SHARE = 1e-3
# ρ, for rows of length 1.
_DAMPING = 1.0


class _State(NamedTuple):
    ascent: _ascent.Ascent
    held: Array
    """What is fixed between two checks: β, or the centre."""


@dataclasses.dataclass(frozen=True)
class Alternating(DualSolver):
    """Alternates a β-weighted solve, by accelerated ascent, with the closed-form update of β.

    It stops on the complete gap, and takes any regulariser. At norm_order 2 it is `DualAscent`.
    """

    check_every: ClassVar[int] = 20
    default_max_steps: ClassVar[int] = 100_000

    def init(self, problem: FlatProblem, params: Array, dual: Array) -> _State:
        first = (
            first_beta(problem, params) if problem.block_normed else problem.features.lift(params)
        )
        return _State(_ascent.begin(problem, dual), first)

    def step(self, problem: FlatProblem, state: _State) -> _State:
        return state._replace(ascent=_ascent.step(problem, state.ascent, _response(problem, state)))

    def advance(self, problem: FlatProblem, state: _State, steps: Array) -> _State:
        if problem.block_normed:
            held = next_beta(problem, state.held, state.ascent.vector, state.ascent.dual)
        else:
            held = _next_center(problem, state)
        return super().advance(problem, state._replace(held=held), steps)

    def propose(self, problem: FlatProblem, state: _State) -> tuple[Array, Array]:
        vector = _response(problem, state).primal(state.ascent.vector)
        return problem.features.lower(vector), state.ascent.dual


def _response(problem: FlatProblem, state: _State) -> Response:
    if problem.euclidean:
        return Response.exact(problem)
    if problem.block_normed:
        return Response(lambda vector: vector * state.held, state.held.max(), 1)
    damping = _damping(problem)
    prox = functools.partial(problem.regularizer.prox, step=1 / damping)
    return Response(
        lambda v: problem.mapped(prox, state.held + v / damping), 1e-3 / damping, damping
    )


def _damping(problem: FlatProblem) -> Array:
    """ρ."""
    size = problem.features.norms.mean()
    return jnp.where(size > 0, _DAMPING * size, 1)


def _next_center(problem: FlatProblem, state: _State) -> Array:
    """W, once the gap with the present centre is below the progress that was made with it."""
    vector = _response(problem, state).primal(state.ascent.vector)
    violations, move = problem.violations(problem.features.scores(vector)), vector - state.held
    progress = _damping(problem) * problem.features.inner(move, move).sum()
    return jnp.where(
        loss_gap(problem, state.ascent.dual, violations) <= progress, vector, state.held
    )


def first_beta(problem: FlatProblem, params: Array) -> Array:
    """The β to start from; uniform at W = 0. For an entrywise R, the most slope of `primal`."""
    if problem.regularizer.entrywise:
        return jnp.ones(problem.num_blocks, problem.dtype) / problem.regularizer.modulus
    lengths = problem.block_lengths(problem.features.lift(params))
    return block_norm(problem.regularizer).beta(jnp.maximum(lengths, _LEAST_SHARE * lengths.max()))


def loss_gap(problem: FlatProblem, dual: Array, violations: Array) -> Array:
    """The losses' part of the gap, without any allowance for rounding."""
    loss = problem.row_loss
    gaps = loss.value(violations) - pairing(dual, violations) + loss.potential(dual)
    return (problem.row_costs * gaps).sum()


def next_beta(problem: FlatProblem, beta: Array, vector: Array, dual: Array) -> Array:
    """The β of W = βV(a), once the weighted solve's gap is below what this β costs."""
    if problem.euclidean:
        return beta
    regularizer = block_norm(problem.regularizer)
    violations = problem.violations(problem.features.scores(vector) * beta)
    lengths = problem.block_lengths(vector)
    imbalance = regularizer.conjugate(lengths[None]) - (beta * lengths**2).sum() / 2
    solved = loss_gap(problem, dual, violations) <= imbalance
    return jnp.where(solved, regularizer.beta(beta * lengths), beta)
