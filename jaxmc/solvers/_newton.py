"""Newton's method on P(W), or for a hinge on its augmented Lagrangian

    ½‖W‖² + C Σ_i s_i max over a in A of [a·v_i(W) - ‖a - anchor_i‖²/(2·gain)].

The maximiser is a = prox(anchor + gain·v). Once W nearly minimises this, a becomes the anchor
and the gain grows. That is the proximal point method on the dual, which ends at the hinge's own
optimum and not at a smoothed one.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._rounding import norm
from jaxmc.problem import Problem
from jaxmc.solvers import _hessian
from jaxmc.solvers._base import Solver
from jaxmc.solvers._conjugate_gradients import solve_iteratively

_GAIN_GROWTH = 3.0
# Conjugate gradients beat factorising above these many parameters.
_SMOOTH_DIRECT_SIZE = 128
_HINGE_DIRECT_SIZE = 1280
_MAX_SEARCH_STEPS = 40


class _State(NamedTuple):
    params: Array
    dual: Array
    point: Array
    """anchor + gain·v, kept up to date by increments: recomputing it would multiply fresh
    rounding errors by the gain at every step."""
    anchor: Array
    gain: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Newton(Solver):
    """Newton's method with a line search; for hinges, inside an augmented Lagrangian.

    The number of steps depends little on lam or on the scale of the features. The linear systems
    are factorised when they are small, and solved by conjugate gradients otherwise.
    """

    _check_every: ClassVar[int] = 1
    _default_max_steps: ClassVar[int] = 1000

    def _init(self, problem: Problem, params: Array, dual: Array) -> _State:
        violations = problem._violations(problem.features.scores(params))
        if problem.loss.smooth:
            return _State(params, dual, violations, dual, jnp.ones((), problem.dtype))
        stiffness = (problem._row_costs * problem.features.norms**2).mean()
        gain = 1 / jnp.maximum(stiffness / 8, 1)
        return _State(params, dual, dual + gain * violations, dual, gain)

    def _step(self, problem: Problem, state: _State) -> _State:
        loss, costs = problem.loss, problem._row_costs
        respond = loss.maximizer if loss.smooth else loss._project
        dual = respond(state.point)
        gradient = state.params - problem._dual_params(dual)
        direction = -_solve(problem, state, dual, gradient)
        change = problem._violation_change(direction)

        def trial(length: Array) -> tuple[Array, Array]:
            moved = respond(state.point + length * state.gain * change)
            rise = (
                length * jnp.sum(direction**2) + (costs * ((moved - dual) * change).sum(-1)).sum()
            )
            return rise, moved

        length, dual = _line_search(trial, -jnp.sum(gradient * direction), dual)
        state = state._replace(
            params=state.params + length * direction,
            dual=dual,
            point=state.point + length * state.gain * change,
        )
        return state if loss.smooth else _move_anchor(problem, state)


def _solve(problem: Problem, state: _State, dual: Array, gradient: Array) -> Array:
    """The Hessian's inverse times the gradient."""
    curvature = problem.loss._curvature(dual, state.point)
    largest = _SMOOTH_DIRECT_SIZE if problem.loss.smooth else _HINGE_DIRECT_SIZE
    if _hessian.can_store(problem) and gradient.size <= largest:
        return _hessian.solve_directly(problem, curvature, state.gain, gradient)
    progress = norm(gradient) / (norm(gradient) + norm(state.params))
    tol = jnp.clip(jnp.sqrt(progress), 1e-3, 0.2)
    return solve_iteratively(problem, curvature, state.gain, gradient, tol)


def _line_search(
    trial: Callable[[Array], tuple[Array, Array]], descent: Array, dual: Array
) -> tuple[Array, Array]:
    """A length of at most 1 that nearly minimises a convex function, and the dual there.

    The slope starts at -`descent`, and `trial(length)` gives its rise since then. Slopes keep
    their digits where values have cancelled. The method is regula falsi in its Illinois form.
    """

    class Search(NamedTuple):
        length: Array
        dual: Array
        low: Array
        low_excess: Array
        high: Array
        high_excess: Array
        trials: Array
        done: Array

    def refine(s: Search) -> Search:
        first = s.trials == 0
        between = s.low + (s.high - s.low) * s.low_excess / (s.low_excess - s.high_excess)
        length = jnp.where(first, 1, between)
        rise, dual = trial(length)
        excess = rise / descent - 0.9
        short = excess < 0
        return Search(
            length,
            dual,
            jnp.where(short, length, s.low),
            jnp.where(short, excess, jnp.where(first, s.low_excess, s.low_excess / 2)),
            jnp.where(short, s.high, length),
            jnp.where(short, s.high_excess / 2, excess),
            s.trials + 1,
            (excess <= 0.11) & (first | (excess >= -0.15)),
        )

    zero = jnp.zeros_like(descent)
    start = Search(zero, dual, zero, zero - 0.9, zero + 1, zero + 1, jnp.array(0), descent <= 0)
    end = jax.lax.while_loop(lambda s: ~s.done & (s.trials < _MAX_SEARCH_STEPS), refine, start)
    return end.length, end.dual


def _move_anchor(problem: Problem, state: _State) -> _State:
    """Starts the next subproblem, once the error of this one is below the progress that it made."""
    costs, eps = problem._row_costs, jnp.finfo(problem.dtype).eps
    error = jnp.sum((state.params - problem._dual_params(state.dual)) ** 2)
    progress = (costs * ((state.dual - state.anchor) ** 2).sum(-1)).sum() / state.gain
    # The Hessian must stay invertible in this precision.
    curved = problem.loss._curvature(state.dual, state.point).trace() > 0
    stiffness = jnp.where(curved, costs * problem.features.norms**2, 0).sum()
    limit = jnp.minimum(0.1 / (eps * stiffness), 0.1 / eps**0.5)
    gain = jnp.minimum(_GAIN_GROWTH * state.gain, limit)
    point = state.dual + gain * problem._violations(problem.features.scores(state.params))
    solved = error <= progress
    return state._replace(
        point=jnp.where(solved, point, state.point),
        anchor=jnp.where(solved, state.dual, state.anchor),
        gain=jnp.where(solved, gain, state.gain),
    )
