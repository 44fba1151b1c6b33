"""The check of a regulariser, on parameters of many sizes and patterns."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.rounding import norm
from jaxmc.checks._trial import Trial, fail, require_whole, run, traced
from jaxmc.regularizers._base import FenchelGap, Regularizer
from jaxmc.regularizers._block_norm import has_beta_form

# Draws: the most, unless they would hold more entries than this, but the least anyway.
_MOST_DRAWS, _ENTRIES, _LEAST_DRAWS = 96, 2**20, 8
_MOST_SHOWN = 64
_POWER_STEPS = 16
# Tiny features need parameters this many times the draws, where R may have flattened out.
_FAR = 1e7


def check_regularizer(
    regularizer: Regularizer, shape: tuple[int, ...], dtype: np.dtype
) -> Array | None:
    """As `run`, for parameters of this shape."""
    require_whole(regularizer, Regularizer)
    for name in ("blockwise", "entrywise"):
        if not isinstance(getattr(regularizer, name), bool):
            raise fail(regularizer, name, "must be True or False")
    return run(_compiled(shape, np.dtype(dtype)), regularizer)


@functools.cache
def _compiled(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    @jax.jit
    def trials(regularizer: Regularizer) -> list[Trial]:
        _require_shapes(regularizer, shape, dtype)
        count = int(np.clip(_ENTRIES // math.prod(shape), _LEAST_DRAWS, _MOST_DRAWS))
        rng = np.random.default_rng(0)
        noise = jnp.asarray(rng.standard_normal((2, *shape)), dtype)
        sizes, steps = (
            np.geomspace(1e-2, 1e2, count),
            rng.permutation(np.geomspace(0.03, 10, count)),
        )

        def of_draw(draw: tuple[Array, Array, Array]) -> list[Trial]:
            index, size, step = draw
            point, other = (size * jnp.roll(each, 7 * index + 1) for each in noise)
            # Every second point has entries of very different sizes.
            point = jnp.where(index % 2, point * (point / size) ** 2, point)
            return _trials(_Draw(regularizer, point, other, step))

        draws = np.arange(count, dtype=np.int32), sizes.astype(dtype), steps.astype(dtype)
        return _constants(regularizer, shape, dtype) + jax.lax.map(of_draw, draws)

    return trials


def _require_shapes(regularizer: Regularizer, shape: tuple[int, ...], dtype: np.dtype) -> None:
    table, one = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct((), dtype)
    for name, like, arguments in (
        ("value", one, (table,)),
        ("conjugate", one, (table,)),
        ("primal", table, (table,)),
        ("prox", table, (table, one)),
        ("gauge", one, (table, one)),
        ("gap_bound", one, (table, table)),
    ):
        if regularizer.provides(name):
            call = functools.partial(jax.eval_shape, getattr(regularizer, name), *arguments)
            traced(regularizer, name, like, call)
    for name in ("modulus", "norm_order"):
        number = traced(regularizer, name, None, functools.partial(getattr, regularizer, name))
        if not isinstance(number, int | float | np.number | Array) or np.ndim(number):
            raise fail(regularizer, name, f"must be a property with one number, not {number!r}")


def _constants(regularizer: Regularizer, shape: tuple[int, ...], dtype: np.dtype) -> list[Trial]:
    modulus, order = jnp.asarray(regularizer.modulus), jnp.asarray(regularizer.norm_order)
    at_zero = regularizer.value(jnp.zeros(shape, dtype))
    # The block norm has a certificate of its own.
    has_gauge = regularizer.provides("gauge") or has_beta_form(regularizer)
    return [
        Trial("modulus", "must not be negative", modulus >= 0, {"modulus": modulus}),
        Trial("norm_order", "must be from 1 to 2", (order >= 1) & (order <= 2), {"p": order}),
        Trial("value", "must be 0 at W = 0", at_zero == 0, {"R(0)": at_zero}),
        Trial(
            "gauge",
            "is missing: with a modulus of 0, a certificate needs it",
            (modulus > 0) | has_gauge,
            {"modulus": modulus},
        ),
    ]


class _Draw(NamedTuple):
    regularizer: Regularizer
    point: Array
    other: Array
    step: Array

    @property
    def tol(self) -> float:
        return 4 * float(jnp.finfo(self.point.dtype).eps) ** 0.5

    def trial(self, method: str, claim: str, holds: Array, **shown: Array) -> Trial:
        inputs = {"point": self.point} if self.point.size <= _MOST_SHOWN else {}
        return Trial(method, claim, holds.all(), inputs | {"step": self.step} | shown)

    def gap(self, params: Array, vector: Array) -> tuple[Array, Array]:
        """R(W) + R*(V) - ⟨W, V⟩, and the tolerance for it."""
        gap = FenchelGap.of(self.regularizer, params, vector)
        size = self.regularizer.value(params) + norm(params) * norm(vector)
        return gap.computed, jnp.nan_to_num(gap.allowance, posinf=0) + self.tol * size

    def squared_norm(self, params: Array) -> Array:
        return self.regularizer.norm(_lengths(params)) ** 2

    def is_near(self, first: Array, second: Array, size: Array | float = 0) -> Array:
        close = abs(first - second) <= self.tol * (abs(second).max() + size)
        return (close | (first == second)).all()


def _lengths(params: Array) -> Array:
    return jnp.sqrt((params * params).sum(0)).reshape(-1)


def _trials(draw: _Draw) -> list[Trial]:
    regularizer, point, other, step = draw
    near, far = jax.vmap(regularizer.prox, (0, None))(jnp.stack([point, other]), step)
    # If the prox is right, this is a subgradient at `near`.
    slope, value = (point - near) / step, regularizer.value(near)
    slope_error = 16 * jnp.finfo(point.dtype).eps * norm(point) / step

    def above_tangent(move: Array) -> tuple[Array, Array]:
        there = regularizer.value(near + move)
        slack = draw.tol * (value + there + abs(slope * move).sum()) + slope_error * norm(move)
        rise = there - value - (slope * move).sum() + slack
        return rise, regularizer.modulus * draw.squared_norm(move) / 2

    moves = jnp.stack([far - near, point - near, near, near * jnp.sign(other)])
    moves = jnp.concatenate([share * moves for share in (1, 0.1, -0.1)])
    rises, promised = jax.lax.map(above_tangent, moves)

    own, tol = draw.gap(near, slope)
    tol += slope_error * norm(near)
    crossed, crossed_tol = draw.gap(far, slope)
    best, flat = regularizer.primal(point), regularizer.modulus == 0
    least, least_tol = draw.gap(best, point)
    least_far = (1 - draw.tol) * regularizer.modulus * draw.squared_norm(_FAR * other) / 2
    flattens = regularizer.value(_FAR * other) < least_far
    return [
        draw.trial("value", "must not be negative or NaN", value >= 0, value=value),
        draw.trial("prox", "must minimise ½‖W - point‖² + step·R(W)", rises >= 0),
        draw.trial(
            "conjugate",
            "must be at least ⟨W, V⟩ - R(W) for every W (Fenchel-Young)",
            (own >= -tol) & (crossed >= -crossed_tol),
            gap=jnp.minimum(own, crossed),
        ),
        draw.trial(
            "conjugate",
            "must equal ⟨W, V⟩ - R(W) at W = prox(point, step) and V = (point - W)/step",
            # Rounding may put V just outside the set where R* is finite.
            (own <= tol) | (flat & (own == jnp.inf)),
            gap=own,
        ),
        draw.trial(
            "primal",
            "must give the W at which R(W) + R*(V) = ⟨W, V⟩, for V = point",
            flat | (abs(least) <= least_tol),
            gap=least,
        ),
        draw.trial(
            "modulus",
            "must be at most the curvature of R, in the norm of norm_order",
            (rises >= promised).all() & ~flattens & (flat | _is_smooth(draw, best)),
        ),
        *_optional_trials(draw, near, far, slope),
    ]


def _is_smooth(draw: _Draw, best: Array) -> Array:
    """Whether `primal` is no steeper than 1/μ along the steepest direction that the power method
    finds. Random directions would miss one flat direction of R among many."""
    regularizer, point = draw.regularizer, draw.point

    def follow(direction: Array, _: None) -> tuple[Array, Array]:
        change = direction * (norm(point) / norm(direction))
        move = regularizer.primal(point + change) - best
        slack = draw.tol * norm(point) * (norm(best) + norm(move))
        holds = regularizer.modulus * draw.squared_norm(move) <= (change * move).sum() + slack
        return jnp.where(move.any(), move, direction), holds

    return jax.lax.scan(follow, draw.other, length=_POWER_STEPS)[1].all()


def _optional_trials(draw: _Draw, near: Array, far: Array, slope: Array) -> list[Trial]:
    regularizer, point, other, step = draw
    trials = []
    if regularizer.provides("gauge"):
        peak = jnp.where(jnp.arange(point.size) == abs(point).argmax(), point.ravel(), 0)
        error = jnp.where(step < 1, 0, norm(point))
        bound = (1 + draw.tol) * regularizer.gauge(point, error)
        ends = [
            point + error * way / norm(way) for way in (point, other, peak.reshape(point.shape))
        ]
        worst = jax.vmap(regularizer.conjugate)(jnp.stack(ends) / bound).max()
        claim = "must give a t such that R*(U/t) = 0 for every U within the error of V = point"
        trials.append(draw.trial("gauge", claim, worst == 0, error=error, t=bound))
        edge = point / bound
        gap, tol = draw.gap(regularizer.prox(edge, jnp.ones_like(step)), edge)
        claim = "must be at least ⟨W, V⟩ - R(W) at V = point/t and W = prox(V, 1) (Fenchel-Young)"
        trials.append(draw.trial("conjugate", claim, ~(gap < -tol), t=bound, gap=gap))
    if regularizer.provides("gap_bound"):
        for params, vector in (far, slope), (near, 0.9 * slope), (near, other):
            (gap, tol), bound = draw.gap(params, vector), regularizer.gap_bound(params, vector)
            claim = "must be at least R(W) + R*(V) - ⟨W, V⟩"
            trials.append(draw.trial("gap_bound", claim, bound >= gap - tol, bound=bound, gap=gap))
    if regularizer.blockwise:
        lengths = _lengths(point)[None]

        def by_lengths() -> Array:
            same = draw.is_near(regularizer.value(lengths), regularizer.value(point))
            conjugates = regularizer.conjugate(lengths), regularizer.conjugate(point)
            return same & draw.is_near(*conjugates, draw.tol * regularizer.value(point))

        holds = traced(regularizer, "blockwise", None, by_lengths)
        claim = "must be False unless R and R* are the same on the (1, c) lengths of the columns"
        trials.append(draw.trial("blockwise", claim, holds))
    if regularizer.entrywise:

        def by_entries() -> Array:
            alone = jax.vmap(regularizer.prox, (0, None))(point.ravel(), step)
            return draw.is_near(alone, near.ravel(), abs(point).max())

        holds = traced(regularizer, "entrywise", None, by_entries)
        claim = "must be False unless prox and primal treat each entry by itself, and all alike"
        trials.append(draw.trial("entrywise", claim, holds))
    return trials
