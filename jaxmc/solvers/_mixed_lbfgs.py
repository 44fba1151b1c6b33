"""L-BFGS for maxent on dense rows, with its steps in float32.

A round computes the scores and the gradient once in the problem's precision, and from there only
their changes. So the rounding of float32 is relative to what the round gains, and each round can
gain five digits. Arrays have the classes on their first axis, where few of them waste no vector.
"""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.linalg import cholesky, factor_solve, plus_identity
from jaxmc._numerics.rounding import matmul
from jaxmc._numerics.serial import when
from jaxmc.features._dense import Dense
from jaxmc.hessians._dense import dense
from jaxmc.hessians._lbfgs import Memory
from jaxmc.losses import MaxEnt
from jaxmc.losses._base import is_label
from jaxmc.problems import Certificate, FlatProblem
from jaxmc.problems._certificate import Enclosure
from jaxmc.solvers._base import FlatSolver, Goal

_NARROW = jnp.float32
# On wider rows the preconditioner costs more than the steps.
_MAX_WIDTH, _MAX_WIDTH_PER_CLASS = 2048, 32
# A step holds about ten arrays of the scores' size.
_MAX_SCORES = 2**25
_ROUND_GAIN = 1e-5
# It is slow if this many steps have not cut the squared gradient by this factor.
_WINDOW, _PACE = 50, 4.0
# The preconditioner is rebuilt once this share of the rows' curvature has moved.
_DRIFT = 0.5
# Each class has directions in which its own rows are far stiffer than the mean of all classes.
_STIFFENING = 3.0
_MAX_TRIALS = 30
# The certificate of a free intercept overstates the gradient by about this much.
_FREE_CAUTION = 3.0


class _Preconditioner(NamedTuple):
    """For class j, the inverse of I + S + m_j m_jᵀ. Here m_j is the mean of the rows, weighted by
    their curvature in that class, and S the spread around those means, which all classes share."""

    inverse: Array
    """Of I + S."""
    corrections: Array
    """(c, d): Sherman and Morrison's vector for each class."""
    traces: Array
    """The curvature of each row that it was built for."""

    @classmethod
    def of(cls, x: Array, transpose: Array, curvatures: Array) -> Self:
        totals, traces = curvatures.sum(1, keepdims=True), curvatures.sum(0)
        means = matmul(curvatures, x) * jnp.where(totals > 0, jax.lax.rsqrt(totals), 0)
        # A little of the means stays in, or rounding could make the difference indefinite.
        spread = matmul(transpose * traces, x) - 0.999 * matmul(means.T, means)
        factor = cholesky(plus_identity(_STIFFENING / len(means) * spread))
        inverse = factor_solve(factor, jnp.eye(len(factor), dtype=factor.dtype))
        images = matmul(means, inverse)
        return cls(inverse, images * jax.lax.rsqrt(1 + (images * means).sum(1)[:, None]), traces)

    def __call__(self, vector: Array) -> Array:
        """For a centred vector."""
        # jaxlib 0.10.2 would miscompile this as a sum: see docs/architecture.md.
        along = matmul(vector[:, None], self.corrections[:, :, None])[:, 0]
        return matmul(vector, self.inverse) - _centered(along * self.corrections)


def _centered(vector: Array) -> Array:
    """The solution sums to zero over the classes, so the iterates are kept that way."""
    return vector - vector.mean(0)


class _State(NamedTuple):
    vector: Array
    memory: Memory
    preconditioner: _Preconditioner
    steps: Array
    least: Array
    """The least squared gradient so far."""
    milestone: Array
    """The same at the end of the last window."""
    caution: Array
    """How far the gradient is overstated, since certificates have fallen short of the goal."""


class _Point(NamedTuple):
    """How far the rows have come since the start of the round."""

    logits: Array
    probabilities: Array
    loss: Array


class _Anchor(NamedTuple):
    """The rows at the start of the round. Each one's largest logit is 0."""

    logits: Array
    terms: Array
    totals: Array

    def moved(self, logits: Array, labels: Array, costs: Array) -> _Point:
        """The changes that go with one of the logits. Small ones keep their relative precision."""
        top = (self.logits + logits).max(0)
        z = logits - top
        series = z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z / 120))))
        gains = jnp.where(abs(z) < 0.1, self.terms * series, jnp.exp(self.logits + z) - self.terms)
        growth = gains.sum(0) / self.totals
        shift = (gains - self.terms * growth) * (1 / (self.totals * (1 + growth)))
        losses = jnp.log1p(growth) + top - logits[labels, jnp.arange(len(labels))]
        return _Point(logits, shift, (costs * losses).sum())


@dataclasses.dataclass(frozen=True)
class MixedLBFGS(FlatSolver):
    """The first solver of a relay. Whatever float32 cannot hold, it hands over as slow."""

    check_every: ClassVar[int] = 200
    default_max_steps: ClassVar[int] = 2000
    estimates: ClassVar[bool] = True

    @staticmethod
    def suits(problem: FlatProblem) -> bool:
        rows, classes = problem.dual_shape
        plain = type(problem.loss) is MaxEnt and problem.penalized.euclidean
        narrow = problem.features.width <= min(_MAX_WIDTH, _MAX_WIDTH_PER_CLASS * classes, rows)
        held = isinstance(problem.features, Dense) and rows * classes <= _MAX_SCORES
        return plain and narrow and held

    def init(self, problem: FlatProblem, params: Array, dual: Array) -> _State:
        zeros = jnp.zeros(params.T.shape, _NARROW)
        inverse = jnp.zeros((len(params),) * 2, _NARROW)
        unbuilt = _Preconditioner(inverse, zeros, jnp.full(problem.num_rows, -1, _NARROW))
        one = jnp.ones((), problem.dtype)
        far = jnp.inf * one
        return _State(params.T, Memory.empty(zeros), unbuilt, jnp.int32(0), far, far, one)

    def step(self, problem: FlatProblem, state: _State) -> _State:
        return self.pursue(problem, state, jnp.int32(1), lambda _: jnp.array(False))[0]

    def pursue(
        self, problem: FlatProblem, state: _State, steps: Array, goal: Goal
    ) -> tuple[_State, Array, Array]:
        def advance(carry: tuple[_State, Array]) -> tuple[_State, Array]:
            return _round(problem, carry[0], steps, goal)

        ended, slow = when(steps > 0, advance, (state, jnp.array(False)))
        return ended, ended.steps - state.steps, slow

    def propose(self, problem: FlatProblem, state: _State) -> tuple[Array, Array]:
        return state.vector.T, jnp.zeros(problem.dual_shape, problem.dtype)


def _estimate(problem: FlatProblem, params: Array, value: Array, slope: Array) -> Certificate:
    """For a gradient of that length."""
    if not problem.free:
        return Certificate.estimate(problem, params, value, 0 * slope)._replace(residual_norm=slope)
    slope *= _FREE_CAUTION
    estimate = Certificate.estimate(problem, params, value, slope**2 / 2)
    return estimate._replace(enclosure=Enclosure(slope, slope))


def _round(problem: FlatProblem, state: _State, steps: Array, goal: Goal) -> tuple[_State, Array]:
    """Steps until the goal seems met or the gradient needs computing afresh, and whether the
    progress is slow."""
    assert isinstance(problem.loss, MaxEnt)
    features, costs = dense(problem), problem.row_costs
    scale, last = jnp.asarray(problem.loss.scale, problem.dtype), state.steps + steps
    x, transpose = features.x.astype(_NARROW), features.transpose.astype(_NARROW)
    narrow_costs, narrow_scale = costs.astype(_NARROW), scale.astype(_NARROW)

    def penalized(vector: Array) -> Array:
        return vector.at[:, -1].set(0) if problem.free else vector

    state = state._replace(vector=_centered(state.vector))
    at_label = is_label(problem.labels, problem.num_classes)
    logits = scale * jnp.where(at_label, 0, problem.violations(features.scores(state.vector.T)))
    top = logits.max(1, keepdims=True)
    terms = jnp.exp(logits - top)
    totals = terms.sum(1, keepdims=True)
    gradient = (
        penalized(state.vector) + features.adjoint(costs[:, None] * (terms / totals - at_label)).T
    )
    first_loss = (costs * (jnp.log(totals) + top)[:, 0]).sum()
    anchor = _Anchor(*(a.astype(_NARROW) for a in ((logits - top).T, terms.T, totals[:, 0])))
    spent = _ROUND_GAIN**2 * (gradient**2).sum()

    def value(vector: Array, point: _Point) -> Array:
        return (penalized(vector) ** 2).sum() / 2 + (first_loss + point.loss) / scale

    def refreshed(old: _Preconditioner, point: _Point) -> _Preconditioner:
        probabilities = anchor.terms * (1 / anchor.totals) + point.probabilities
        curvatures = narrow_scale * narrow_costs * abs(probabilities * (1 - probabilities))
        traces = curvatures.sum(0)
        stale = abs(traces - old.traces).sum() > _DRIFT * jnp.minimum(traces, old.traces).sum()
        return jax.lax.cond(
            stale, lambda: _Preconditioner.of(x, transpose, curvatures), lambda: old
        )

    def step(carry: tuple) -> tuple:
        state, point, gradient, *_ = carry
        preconditioner = refreshed(state.preconditioner, point)
        direction = -state.memory.solve(gradient.astype(_NARROW), preconditioner)
        change, descent = matmul(direction, transpose), -(gradient * direction).sum()
        highest = (1 + _ROUND_GAIN) * value(state.vector, point)

        def trial(search: tuple) -> tuple:
            _, length, _, count = search
            logits = point.logits + length * narrow_scale * change
            moved = anchor.moved(logits, problem.labels, narrow_costs)
            slopes = ((moved.probabilities - point.probabilities) * change).sum(0)
            rise = (
                length * (penalized(direction) ** 2).sum() + (narrow_costs * slopes).sum()
            ) / descent
            lower = value(state.vector + length * direction, moved) <= highest
            accepted = (rise <= 1) | ((rise <= 1.7) & lower)
            shorter = length * jnp.clip(jnp.nan_to_num(1 / rise), 0.1, 0.5).astype(_NARROW)
            return moved, jnp.where(accepted, length, shorter), accepted, count + 1

        moved, length, accepted, _ = jax.lax.while_loop(
            lambda search: ~search[2] & (search[3] < _MAX_TRIALS),
            trial,
            (point, jnp.ones((), _NARROW), jnp.array(False), 0),
        )
        move, shift = length * direction, narrow_costs * (moved.probabilities - point.probabilities)
        turn = penalized(move) + matmul(shift, x)
        gradient = _centered(gradient) + turn
        square = (gradient**2).sum()
        sound = accepted & (descent > 0) & jnp.isfinite(square)
        vector = jnp.where(sound, state.vector + move, state.vector)

        objective = problem.lam * value(vector, moved)
        met = goal(_estimate(problem, vector.T, objective, state.caution * jnp.sqrt(square)))
        least, judged = jnp.minimum(state.least, square), state.steps % _WINDOW == 0
        slow = ~sound | (judged & ~met & (_PACE * least > state.milestone))
        state = _State(
            vector,
            state.memory.record(move, turn, sound),
            preconditioner,
            state.steps + 1,
            least,
            jnp.where(judged, least, state.milestone),
            jnp.where(met, jnp.minimum(2 * state.caution, 1e3), state.caution),
        )
        return state, moved, gradient, met | (square <= spent), slow

    zeros = jnp.zeros_like(anchor.logits)
    point = _Point(zeros, zeros, jnp.zeros((), _NARROW))
    state, *_, slow = jax.lax.while_loop(
        lambda carry: (carry[0].steps < last) & ~carry[3] & ~carry[4],
        step,
        (state, point, gradient, jnp.array(False), jnp.array(False)),
    )
    return state, slow
