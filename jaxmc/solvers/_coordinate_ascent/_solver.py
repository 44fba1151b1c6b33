"""Block coordinate ascent on the dual, one row at a time, for any features but a kernel's.

Below norm_order 2 it climbs D_β, and updates β between steps as `Alternating` does. For an
entrywise regulariser it reads W from V as it goes, and β is the most slope of that map.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import matmul
from jaxmc._numerics.serial import when
from jaxmc.features._explicit import Explicit, explicit
from jaxmc.losses import MaxEnt, MaxHinge, SumHinge
from jaxmc.problems import Certificate, FlatProblem
from jaxmc.regularizers._block_norm import block_norm
from jaxmc.solvers._alternating import first_beta, loss_gap
from jaxmc.solvers._ascent import own_curvatures
from jaxmc.solvers._base import FlatSolver, Goal, require_penalized
from jaxmc.solvers._coordinate_ascent import _entropy_pass, _hinge_passes
from jaxmc.solvers._coordinate_ascent._hinge_step import Hinges, Setting, to_shifts

# Progress is slow if this many steps do not divide the gap by this much.
_HINGE_PACE = 16, 2.0
_SMOOTH_PACE = 6, 10.0
# A certificate adds a little to the gap that a hinge's step sees.
_MARGIN = 1.01
# The gap that a pass of maxent leaves is about this multiple of those that it meets on its way.
_LAG = 0.3


class _State(NamedTuple):
    arranged: Array
    """V(a), as the features arrange it."""
    shifts: Array
    """a on the rivals. At the label, -Σ a_j for a hinge and 1 - Σ a_j for maxent."""
    beta: Array
    slack: Array
    steps: Array
    caution: Array
    """A factor on estimated gaps, which grows whenever a certificate falls short of one."""
    least: Array
    """The least relative gap so far."""
    milestone: Array
    """The same when the pace was last judged."""


@dataclasses.dataclass(frozen=True)
class CoordinateAscent(FlatSolver):
    """Dual ascent on few rows at a time, in random order, for `MaxHinge`, `SumHinge` and `MaxEnt`.

    For maxent a step is a pass over the rows. For a hinge it scores all rows once, and then passes
    over only the rows and classes that can move. It is serial, so it suits CPUs and no accelerator.
    """

    check_every: ClassVar[int] = 64
    default_max_steps: ClassVar[int] = 10_000
    estimates: ClassVar[bool] = True
    paired: ClassVar[bool] = True

    @staticmethod
    def takes(problem: FlatProblem) -> bool:
        known = type(problem.loss) in (MaxHinge, SumHinge, MaxEnt)
        known &= problem.block_normed or problem.regularizer.entrywise
        return known and isinstance(problem.features, Explicit)

    def require(self, problem: FlatProblem) -> None:
        super().require(problem)
        require_penalized(self, problem)
        if not self.takes(problem):
            raise ValueError(
                "CoordinateAscent needs MaxHinge, SumHinge or MaxEnt, and no kernel, with the "
                "block norm or an entrywise regularizer: use Newton()"
            )
        if not problem.block_normed:
            problem.require_strong_convexity("CoordinateAscent", "use {}, or Newton()")

    def init(self, problem: FlatProblem, params: Array, dual: Array) -> _State:
        one = jnp.ones((), problem.dtype)
        arranged = when(
            dual.any(),
            lambda _: _arrange(problem, problem.dual_vector(dual)),
            _arrange(problem, jnp.zeros(problem.params_shape, problem.dtype)),
        )
        shifts = (_entropy_pass.to_shares if problem.loss.smooth else to_shifts)(problem, dual)
        beta, inf = first_beta(problem, params), one * jnp.inf
        return _State(arranged, shifts, beta, 0 * one, jnp.int32(0), one, inf, inf)

    def step(self, problem: FlatProblem, state: _State) -> _State:
        return self.pursue(problem, state, jnp.int32(1), lambda _: jnp.array(False))[0]

    def pursue(
        self, problem: FlatProblem, state: _State, steps: Array, goal: Goal
    ) -> tuple[_State, Array, Array]:
        window, pace = _SMOOTH_PACE if problem.loss.smooth else _HINGE_PACE
        first, stiffness = state.steps, own_curvatures(problem)
        turn = _entropy_turn if problem.loss.smooth else _hinge_turn

        def step(carry: tuple[_State, Array, Array]) -> tuple[_State, Array, Array]:
            state, relative_gap, met = turn(problem, carry[0], stiffness, goal, first)
            least = jnp.minimum(state.least, relative_gap)
            judged = ~met & (state.steps % window == 1)
            slow = judged & ~(pace * least <= state.milestone)
            milestone = jnp.where(judged, least, state.milestone)
            return state._replace(least=least, milestone=milestone), met, slow

        state, met, slow = jax.lax.while_loop(
            lambda carry: (carry[0].steps - first < steps) & ~carry[1] & ~carry[2],
            step,
            (state, jnp.array(False), jnp.array(False)),
        )
        caution = jnp.where(met, jnp.minimum(4 * state.caution, 1e6), state.caution)
        return state._replace(caution=caution), state.steps - first, slow

    def propose(self, problem: FlatProblem, state: _State) -> tuple[Array, Array]:
        return _params(problem, state), state.shifts


def _arrange(problem: FlatProblem, vector: Array) -> Array:
    return explicit(problem.features).arrange(vector)


def _params(problem: FlatProblem, state: _State) -> Array:
    vector = _arrange(problem, state.arranged)
    regularizer = problem.regularizer
    return regularizer.primal(vector) if regularizer.entrywise else vector * state.beta


def _judge(
    problem: FlatProblem, state: _State, losses: Array, gap: Array, goal: Goal
) -> tuple[Array, Array, Array]:
    """From sums of the rows' terms: the relative gap, whether it meets the goal, and the next β."""
    regularizer, beta, params = problem.regularizer, state.beta, _params(problem, state)
    penalty = regularizer.value(params)
    if not regularizer.entrywise:
        lengths = problem.block_lengths(_arrange(problem, state.arranged))
        penalty, paired = regularizer.value((beta * lengths)[None]), matmul(beta, lengths**2)
        gap += jnp.maximum(penalty + regularizer.conjugate(lengths[None]) - paired, 0)
        beta = block_norm(regularizer).beta(beta * lengths)
    value = problem.lam * (losses + penalty)
    estimate = Certificate.estimate(problem, params, value, state.caution * gap)
    return gap / (losses + penalty), goal(estimate), beta


def _hinge_turn(
    problem: FlatProblem, state: _State, stiffness: Array, goal: Goal, first: Array
) -> tuple[_State, Array, Array]:
    violations = problem.violations(problem.features.scores(_params(problem, state)))
    losses = (problem.row_costs * problem.loss.value(violations)).sum()
    gap = loss_gap(problem, problem.on_rivals(state.shifts), violations)
    relative_gap, met, beta = _judge(problem, state, losses, _MARGIN * gap, goal)
    # After a certificate that fell short, the same iterate would fall short again.
    met &= (state.steps > first) | (state.caution == 1)

    def ascend(state: _State) -> _State:
        setting = Setting(problem, problem.row_costs, stiffness, beta, state.steps)
        hinges = Hinges(state.arranged, state.shifts, state.slack)
        hinges = _hinge_passes.ascend(setting, hinges, violations)
        return state._replace(**hinges._asdict(), beta=beta, steps=state.steps + 1)

    return when(~met, ascend, state), relative_gap, met


def _entropy_turn(
    problem: FlatProblem, state: _State, stiffness: Array, goal: Goal, first: Array
) -> tuple[_State, Array, Array]:
    entropies = _entropy_pass.one_pass(
        problem, stiffness, state.beta, state.steps, state.arranged, state.shifts
    )
    state = state._replace(
        arranged=entropies.arranged, shifts=entropies.shares, steps=state.steps + 1
    )
    relative_gap, met, beta = _judge(problem, state, entropies.losses, _LAG * entropies.gaps, goal)
    return state._replace(beta=jnp.where(met, state.beta, beta)), relative_gap, met
