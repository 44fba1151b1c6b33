"""Solving the dual on a working set of rows at a time."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc.problems import FlatProblem
from jaxmc.solvers._alternating import first_beta, next_beta
from jaxmc.solvers._ascent import own_curvatures
from jaxmc.solvers._base import DualSolver
from jaxmc.solvers._decomposition import _splitting

_SHARE = 0.4
_LEAST_ROWS = 1024
_MOST_ROWS = 4096


class _State(NamedTuple):
    dual: Array
    beta: Array
    multipliers: Array
    """NaN outside the last working set."""


@dataclasses.dataclass(frozen=True)
class Decomposition(DualSolver):
    """Each step nearly solves the dual of the rows that promise most, on their own Gram matrix.

    It suits kernel problems whose support vectors are a minority. β is updated as in `Alternating`.
    """

    check_every: ClassVar[int] = 1
    default_max_steps: ClassVar[int] = 1000

    def require(self, problem: FlatProblem) -> None:
        super().require(problem)
        if not problem.block_normed:
            raise ValueError(
                f"Decomposition needs the block norm, not {type(problem.regularizer).__name__}: "
                "use the default solver"
            )
        if problem.features.joint:
            raise ValueError(
                "Decomposition needs class blocks, which candidate lists lack: use Newton() or "
                "CoordinateAscent()"
            )

    def init(self, problem: FlatProblem, params: Array, dual: Array) -> _State:
        return _State(dual, first_beta(problem, params), jnp.full_like(dual, jnp.nan))

    def step(self, problem: FlatProblem, state: _State) -> _State:
        # The last certificate had this product too, but nothing of it comes back to a solver.
        vector = problem.dual_vector(state.dual)
        beta = next_beta(problem, state.beta, vector, state.dual)
        scores = problem.features.scores(vector) * beta
        rows = _working_set(problem, state.dual, scores)
        dual, multipliers = _splitting.improve(
            problem.take(rows), state.dual[rows], scores[rows], beta, state.multipliers[rows]
        )
        unknown = jnp.full_like(state.dual, jnp.nan)
        return _State(state.dual.at[rows].set(dual), beta, unknown.at[rows].set(multipliers))

    def propose(self, problem: FlatProblem, state: _State) -> tuple[Array, Array]:
        return problem.features.combine(problem.coefficients(state.dual)) * state.beta, state.dual


def _working_set(problem: FlatProblem, dual: Array, scores: Array) -> Array:
    """The rows where a step on that row alone gains most, and then those nearest to gaining."""
    num_rows = problem.num_rows
    size = min(max(int(_SHARE * num_rows), _LEAST_ROWS), _MOST_ROWS)
    if num_rows <= size:
        return jnp.arange(num_rows)
    own, violations = own_curvatures(problem), problem.violations(scores)
    moves = problem.row_loss.prox(dual + violations / own[:, None], 1 / own) - dual
    gains = problem.row_costs * own * (moves**2).sum(1)
    # At the start all gains are equal, and the first rows might all be of one class.
    gains *= 2 + _splitting.patternless(num_rows, problem.dtype) / 100
    distances = jnp.where(problem.row_costs > 0, abs(violations).min(1), jnp.inf)
    return jnp.sort(jnp.argsort(jnp.where(gains > 0, -gains, distances))[:size])
