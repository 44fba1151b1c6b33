"""Newton's method on P(W), or for a non-smooth loss on its augmented Lagrangian

    R(W) + C Σ_i s_i max over a in A of [a·v_i(W) - Ω(a) - ‖a - anchor_i‖²/(2·gain)].

The maximiser is a = prox(anchor + gain·v, gain). Once W nearly minimises this, a becomes the
anchor and the gain grows. That is the proximal point method on the dual, which ends at the
loss's own optimum and not at a smoothed one. A regulariser other than the block norm is smoothed
in the same way, as an `Envelope`.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc import hessians
from jaxmc._numerics.rounding import root
from jaxmc._numerics.serial import when
from jaxmc.hessians._envelope import Envelope, Splitting
from jaxmc.hessians._free import FreeQuadratic
from jaxmc.hessians._preconditioners import mean_moments, uses_moments
from jaxmc.hessians._quadratic import Quadratic
from jaxmc.losses._base import Curvature
from jaxmc.problems import FlatProblem, FreeProblem
from jaxmc.solvers._base import FlatSolver, select

_GAIN_GROWTH = 3.0
# The preconditioner's moments cost more than the rest of a step, and change slowly.
_MOMENTS_LIFE = 3
_MAX_SEARCH_STEPS = 40
_MAX_EXCESS = 1e3

_Model = Quadratic | FreeQuadratic | Envelope


class _State(NamedTuple):
    vector: Array
    dual: Array
    point: Array
    """anchor + gain·v, kept up to date by increments: recomputing it would multiply fresh
    rounding errors by the gain at every step."""
    anchor: Array
    gain: Array
    splitting: Splitting | None
    moments: Array | None = None
    """For the preconditioner."""
    steps: Array | None = None


@dataclasses.dataclass(frozen=True)
class Newton(FlatSolver):
    """Newton's method with a line search; for non-smooth losses, inside an augmented Lagrangian.

    The number of steps depends little on lam or on the scale of the features. The linear systems
    are factorised when they are small, and solved by conjugate gradients otherwise.
    """

    check_every: ClassVar[int] = 1
    default_max_steps: ClassVar[int] = 1000

    def require(self, problem: FlatProblem) -> None:
        super().require(problem)
        if not problem.loss.provides("curvature"):
            raise ValueError(
                f"Newton needs the method curvature, which {type(problem.loss).__name__} lacks: "
                "use the default solver"
            )

    def init(self, problem: FlatProblem, params: Array, dual: Array) -> _State:
        vector = problem.features.lift(params)
        violations = problem.violations(problem.features.scores(vector))
        splitting = (
            None if problem.penalized.block_normed else Splitting.start(problem, vector, dual)
        )
        if problem.loss.smooth:
            state = _State(vector, dual, violations, dual, jnp.ones((), problem.dtype), splitting)
            if hessians.is_factorised(problem) or not uses_moments(problem.penalized):
                return state
            moments = jnp.zeros((problem.features.width,) * 2, problem.dtype)
            return state._replace(moments=moments, steps=jnp.int32(0))
        stiffness = (problem.row_costs * problem.features.norms**2).mean()
        gain = 1 / jnp.maximum(stiffness / 8, 1)
        return _State(vector, dual, dual + gain * violations, dual, gain, splitting)

    def step(self, problem: FlatProblem, state: _State) -> _State:
        loss, costs = problem.row_loss, problem.row_costs

        def respond(point: Array) -> Array:
            return loss.maximizer(point) if loss.smooth else loss.prox(point, state.gain)

        dual = respond(state.point)
        dual_vector = problem.dual_vector(dual)
        quadratic = _model(problem, state, dual_vector)
        gradient = quadratic.gradient - dual_vector
        curvature = loss.curvature(dual, state.point, state.gain)
        if state.steps is not None:
            stale = state.steps % _MOMENTS_LIFE == 0
            moments = when(stale, lambda _: mean_moments(problem, curvature), state.moments)
            state = state._replace(moments=moments, steps=state.steps + 1)
        direction = -_solve(problem, quadratic, state, curvature, gradient)
        change = problem.violation_change(direction)
        norm_rise = quadratic.rise(problem, direction)

        def trial(length: Array) -> tuple[Array, Array]:
            moved = respond(state.point + length * state.gain * change)
            return norm_rise(length) + (costs * ((moved - dual) * change).sum(-1)).sum(), moved

        descent = -problem.features.inner(gradient, direction).sum()
        length, dual = _line_search(trial, descent, dual)
        state = state._replace(
            vector=state.vector + length * direction,
            dual=dual,
            point=state.point + length * state.gain * change,
        )
        return state if loss.smooth and state.splitting is None else _next_round(problem, state)

    def propose(self, problem: FlatProblem, state: _State) -> tuple[Array, Array]:
        split = state.vector
        if state.splitting is not None:
            split = state.splitting.split(problem, split)
        params = problem.features.lower(split)
        if problem.features.implicit and not problem.loss.smooth:
            params = jnp.where(problem.coefficients(state.dual).any(1, keepdims=True), params, 0)
        return params, state.dual


def _model(problem: FlatProblem, state: _State, dual_vector: Array) -> _Model:
    if state.splitting is not None:
        return Envelope(problem, state.splitting, state.vector)
    if isinstance(problem, FreeProblem):
        return FreeQuadratic.at(problem, state.vector, dual_vector)
    return Quadratic.at(problem, state.vector, dual_vector)


def _solve(
    problem: FlatProblem,
    quadratic: _Model,
    state: _State,
    curvature: Curvature,
    gradient: Array,
) -> Array:
    """The Hessian's inverse times the gradient."""
    inner = problem.features.inner
    left = root(inner(quadratic.beta * gradient, gradient).sum())
    done = root(inner(quadratic.gradient, state.vector).sum())
    tol = jnp.clip(root(left / (left + done)), 1e-3, 0.2)
    hessian = hessians.FlatHessian(problem, quadratic, curvature, state.gain, state.moments)
    return hessian.solve(gradient, tol)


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
        # The cap keeps a steep wall, or an overflow, from shrinking the next trial to nothing.
        excess = jnp.fmin(rise / descent - 0.9, _MAX_EXCESS)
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


def _next_round(problem: FlatProblem, state: _State) -> _State:
    """Starts the next subproblem, once the error of this one is below the progress that it made."""
    dual_vector = problem.dual_vector(state.dual)
    model = _model(problem, state, dual_vector)
    gradient = model.gradient - dual_vector
    error = problem.features.inner(model.beta * gradient, gradient).sum()
    following, progress = state, jnp.zeros_like(error)
    if not problem.loss.smooth:
        following = _move_anchor(problem, state)
        moves = ((state.dual - state.anchor) ** 2).sum(-1)
        progress += (problem.row_costs * moves).sum() / state.gain
    if state.splitting is not None:
        following = following._replace(splitting=state.splitting.moved(problem, state.vector))
        progress += state.splitting.progress(problem, state.vector)
    return select(error <= progress, following, state)


def _move_anchor(problem: FlatProblem, state: _State) -> _State:
    costs, eps = problem.row_costs, jnp.finfo(problem.dtype).eps
    # The Hessian must stay invertible in this precision.
    curved = problem.row_loss.curvature(state.dual, state.point, state.gain).trace() > 0
    stiffness = jnp.where(curved, costs * problem.features.norms**2, 0).sum()
    limit = jnp.minimum(0.1 / (eps * stiffness), 0.1 / eps**0.5)
    gain = jnp.minimum(_GAIN_GROWTH * state.gain, limit)
    point = state.dual + gain * problem.violations(problem.features.scores(state.vector))
    return state._replace(point=point, anchor=state.dual, gain=gain)
