"""The ℓq norm of the hinges, which lies between their sum and their maximum."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc import _inputs
from jaxmc._numerics.rounding import lp_norm, power
from jaxmc._part import Part
from jaxmc.losses._base import Curvature
from jaxmc.losses._hinge import Homogeneous
from jaxmc.losses._roots import find_root, last_step


@dataclasses.dataclass(frozen=True)
class LqHinge(Homogeneous):
    """‖v₊‖_q for q = `order` > 1: Zhang (2004), section 2. A = {a >= 0, ‖a‖_{q*} <= 1}; Ω = 0."""

    order: ArrayLike = 2.0

    name: ClassVar[str] = "lq_hinge"

    def _orders(self, like: Array) -> tuple[Array, Array]:
        """q and q*. A traced order was never validated, so a bad one becomes NaN."""
        order = jnp.asarray(self.order, like.dtype)
        order = jnp.where(order > 1, order, jnp.nan)
        return order, order / (order - 1)

    def value(self, violations: Array) -> Array:
        """‖v₊‖_q."""
        return lp_norm(jnp.maximum(violations, 0), self._orders(violations)[0])

    def maximizer(self, violations: Array) -> Array:
        """a_j = ((v_j)₊/L)^(q - 1)."""
        value = self.value(violations)[..., None]
        shares = jnp.maximum(violations, 0) / jnp.where(value > 0, value, 1)
        return self.clip(power(shares, self._orders(violations)[0] - 1))

    def _gauge(self, dual: Array) -> Array:
        return lp_norm(dual, self._orders(dual)[1])

    def clip(self, dual: Array) -> Array:
        dual = jnp.maximum(dual, 0)
        return dual / jnp.maximum(self._gauge(dual), 1)[..., None]

    def project(self, point: Array) -> Array:
        """Outside A, a_j + μ·a_j^(q* - 1) = (z_j)₊, with the μ at which ‖a‖_{q*} = 1."""
        order, dual_order = self._orders(point)
        point, exponent = jnp.maximum(point, 0), dual_order - 1
        outside = self._gauge(point)[..., None] > 1
        moves = outside & (point > 0)
        logs = jnp.log(jnp.where(moves, point, 1))

        def respond(level: Array) -> tuple[Array, Array, Array]:
            """At μ = exp(level): a, and -ln‖a‖_{q*} with its slope."""
            log, rate = _solve_entries(logs, level, exponent)
            dual = jnp.where(moves, jnp.exp(log), 0)
            size = jnp.where(outside, self._gauge(dual)[..., None], 1)
            slope = (power(dual / size, dual_order) * rate).sum(-1, keepdims=True)
            return dual, -jnp.log(size), jnp.where(outside, slope, 1)

        # μ = ‖z - a‖_q, and the point of A on the way to z bounds that distance on both sides.
        size = jnp.where(outside, self._gauge(point)[..., None], 2)
        excess = jnp.where(outside, lp_norm(point, order)[..., None], 2) * (1 - 1 / size)
        spread = jnp.log(point.shape[-1]) + 1
        start = jnp.log(jnp.maximum(excess, jnp.finfo(point.dtype).tiny))
        level = find_root(lambda m: respond(m)[1:], start - spread, start + spread, start, 1)
        dual = respond(last_step(level, *respond(level)[1:]))[0]
        return self.clip(jnp.where(outside, dual, point))

    def curvature(self, dual: Array, point: Array, step: ArrayLike) -> Curvature:
        exponent, point = self._orders(dual)[1] - 1, jnp.maximum(point, 0)
        outside = self._gauge(point)[..., None] > 1
        pushed = exponent * jnp.maximum(point - dual, 0)
        diagonal = jnp.where(dual > 0, dual / (dual + pushed), 0)
        normal = jnp.where(outside, power(dual, exponent), 0)
        size = (diagonal * normal**2).sum(-1, keepdims=True)
        return Curvature.of(
            diagonal, diagonal * normal * jax.lax.rsqrt(jnp.where(size > 0, size, 1))
        )

    def validated(self, dtype: DTypeLike) -> Self:
        order = _inputs.as_scalar(self.order, "the loss's order", dtype)
        rule = "above 1 (SumHinge is order 1, and MaxHinge the limit of large orders)"
        _inputs.require(order > 1, "the loss's order", rule, self.order)
        return Part.validated(dataclasses.replace(self, order=order), dtype)


def _solve_entries(logs: Array, level: Array, exponent: Array) -> tuple[Array, Array]:
    """The x with exp(x) + exp(level + exponent·x) = exp(logs), and -dx/dlevel."""

    def equation(x: Array) -> tuple[Array, Array, Array]:
        own, pushed = jnp.exp(x - logs), jnp.exp(level + exponent * x - logs)
        slope = own + exponent * pushed
        return jnp.log(own + pushed), slope / (own + pushed), pushed / slope

    # At the root neither term exceeds the sum, and one is at least half of it.
    high = jnp.minimum(logs, (logs - level) / exponent)
    low = jnp.minimum(logs - 1, (logs - 1 - level) / exponent)
    x = find_root(lambda x: equation(x)[:2], low, high, high, 1)
    value, slope, rate = equation(x)
    return last_step(x, value, slope), rate


def lq_hinge(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    cost: ArrayLike | None = None,
    order: ArrayLike = 2.0,
) -> Array:
    """(Σ_j (Δ_j + f_j - f_y)₊^q)^(1/q) over the rivals j: Zhang (2004), section 2.

    q is `order`, and above 1. The other arguments are those of `sum_hinge`.

    >>> float(lq_hinge(jnp.array([0.0, 2.0, 3.0]), 0))
    5.0
    """
    return LqHinge(order)(scores, labels, mask=mask, cost=cost)
