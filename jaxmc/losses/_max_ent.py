"""Large-margin maximum entropy."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc._inputs import as_scalar
from jaxmc._numerics.elementary import accurate_log1p
from jaxmc._numerics.rounding import gamma, underflow
from jaxmc._part import Part
from jaxmc.losses._base import Curvature, negative_entropy
from jaxmc.losses._simplex import OnSimplex, lower_to_one


@dataclasses.dataclass(frozen=True)
class MaxEnt(OnSimplex):
    """ln(1 + Σ_j exp(τ v_j))/τ with required margins γΔ: Zhang (2004), eq. 5.

    `scale` is τ (Zhang's p) and `margin` is γ. The defaults give multinomial logistic regression.
    A = {a >= 0, Σ a_j <= 1}, and Ω is the negative entropy of (a, 1 - Σ a_j), over τ.
    """

    scale: ArrayLike = 1.0
    margin: ArrayLike = 0.0

    name: ClassVar[str] = "max_ent"
    smooth: ClassVar[bool] = True

    def _exponentials(self, violations: Array) -> tuple[Array, Array]:
        """exp(τ(v - top)) and top = max_j (v_j)₊."""
        top = jax.lax.stop_gradient(jnp.maximum(violations.max(-1, keepdims=True), 0))
        # -inf must not meet the scale, whose derivative would be NaN.
        absent = violations == -jnp.inf
        exponent = self.scale * jnp.where(absent, 0, violations - top)
        return jnp.where(absent, 0, jnp.exp(exponent)), top

    def value(self, violations: Array) -> Array:
        """ln(1 + Σ_j exp(τ v_j))/τ."""
        terms, top = self._exponentials(violations)
        top = top[..., 0]
        return top + accurate_log1p(jnp.expm1(-top * self.scale) + terms.sum(-1)) / self.scale

    def maximizer(self, violations: Array) -> Array:
        """a_j = exp(τ(v_j - L))."""
        terms, top = self._exponentials(violations)
        return terms * (1 / (jnp.exp(-top * self.scale) + terms.sum(-1, keepdims=True)))

    def prox(self, point: Array, step: ArrayLike) -> Array:
        """a_j = r·ω(z_j/r + u - ln r), with r = step/τ and the u at which Σ a_j + exp(u) = 1."""
        r = (jnp.asarray(step, point.dtype) / self.scale)[..., None]
        absent = point == -jnp.inf
        point, shift = lower_to_one(point)
        argument = jnp.where(absent, 0, point) / r - jnp.log(r)

        def respond(u: Array) -> tuple[Array, Array]:
            """The dual at u, and the Newton step for u."""
            omega = jnp.where(absent, 0, _wright_omega(argument + u))
            rest = jnp.exp(u - shift / r)
            excess = (r * omega).sum(-1, keepdims=True) + rest - 1
            slope = (r * omega / (1 + omega)).sum(-1, keepdims=True) + rest
            return r * omega, excess / slope

        # The equation is convex and u = 0 is right of its root, so the steps only go left.
        def newton(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            u, _, count = state
            move = jax.lax.stop_gradient(respond(u)[1])
            moving = move > jnp.sqrt(jnp.finfo(u.dtype).eps) * (1 - u)
            return u - jnp.where(moving, move, 0), moving.any(), count + 1

        start = (jnp.zeros_like(shift), jnp.array(True), jnp.array(0))
        u = jax.lax.while_loop(lambda state: state[1] & (state[2] < 100), newton, start)[0]
        return self.clip(respond(u - respond(u)[1])[0])

    def required_margin(self, cost: Array, num_classes: int) -> Array:
        return cost * self.margin

    def input_roundings(self, num_classes: int) -> int:
        return 0

    def looks_convex(self, violations: Array, dual: Array) -> Array:
        """It is known to be, but a subclass is not."""
        if type(self) is not MaxEnt:
            return super().looks_convex(violations, dual)
        return jnp.ones(dual.shape[:-1], bool)

    def potential(self, dual: Array) -> Array:
        return negative_entropy(dual) / self.scale

    def potential_size(self, dual: Array) -> Array:
        # The entropy's slope near Σ a_j = 1 is below 40 at the resolution of float64.
        return 40 * dual.sum(-1) / self.scale - self.potential(dual)

    def maximizer_error(self, violations: Array, dual: Array, error: Array) -> Array:
        # The violations' error enters the numerator and the normaliser, and the rounding of the
        # exponent as much again.
        relative = jnp.expm1(4 * error * self.scale)
        relative += (1 + relative) * gamma(dual.shape[-1] + 16, dual.dtype)
        flushed = underflow(dual.shape[-1], dual.dtype)
        return jnp.minimum((dual.sum(-1) + flushed) * relative + flushed, 2)

    def curvature(self, dual: Array, point: Array, step: ArrayLike) -> Curvature:
        rest = jnp.maximum(1 - dual.sum(-1, keepdims=True), 0)
        return Curvature(dual * rest * self.scale, dual * jnp.sqrt(self.scale))

    def validated(self, dtype: DTypeLike) -> Self:
        scale = as_scalar(self.scale, "the loss's scale", dtype)
        margin = as_scalar(self.margin, "the loss's margin", dtype, positive=False)
        return Part.validated(dataclasses.replace(self, scale=scale, margin=margin), dtype)


def _wright_omega(x: Array) -> Array:
    """The ω with ω + ln ω = x. Five Newton steps on ln ω reach double precision."""
    log = jnp.where(x < 1, x, jnp.log(jnp.maximum(x, 1)))
    for _ in range(5):
        omega = jnp.exp(log)
        log -= (omega + log - x) / (omega + 1)
    return jnp.where(x < 1, jnp.exp(jnp.minimum(log, 1)), x - log)


def max_ent(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    cost: ArrayLike | None = None,
    scale: ArrayLike = 1.0,
    margin: ArrayLike = 0.0,
) -> Array:
    """ln(1 + Σ_j exp(τ(γΔ_j + f_j - f_y)))/τ over the rivals j: Zhang (2004), eq. 5.

    τ is `scale` and γ is `margin`. The other arguments are those of `sum_hinge`.

    >>> round(float(max_ent(jnp.array([3.0, 3.0]), 0)), 4)
    0.6931
    """
    return MaxEnt(scale, margin)(scores, labels, mask=mask, cost=cost)
