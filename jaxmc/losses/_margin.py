"""Losses ℓ(t) of the margin t = 1 - max_j v_j: Lei et al. (2015), Problem (P).

The maximum makes them non-smooth in the scores. Ω depends on σ = Σ a_j alone.
"""

import abc
import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc.losses._base import Curvature, Loss, is_label, negative_entropy
from jaxmc.losses._roots import find_root, last_step
from jaxmc.losses._simplex import OnSimplex


class _MarginLoss(Loss):
    @abc.abstractmethod
    def _mass(self, worst: Array) -> Array:
        """σ: the loss's slope in the largest violation."""

    @abc.abstractmethod
    def _mass_slope(self, mass: Array) -> Array:
        """The slope of `_mass`, where it has this positive value."""

    def maximizer(self, violations: Array) -> Array:
        """The loss's slope, on the first of the largest violations."""
        worst = is_label(violations.argmax(-1), violations.shape[-1])
        return jnp.where(worst, self._mass(violations.max(-1, keepdims=True)), 0)

    def prox(self, point: Array, step: ArrayLike) -> Array:
        """(z - μ)₊, with the μ at which its sum is the loss's slope at a violation of μ/step."""
        step = jnp.asarray(step, point.dtype)[..., None]
        top = jax.lax.stop_gradient(point.max(-1, keepdims=True))
        # The unknown is the largest entry, which keeps its digits when it is tiny.
        below = point - jnp.where(top == -jnp.inf, 0, top)

        def equation(largest: Array) -> tuple[Array, Array]:
            inside = below >= -largest
            mass = self._mass((top - largest) / step)
            total = jnp.where(inside, below + largest, 0).sum(-1, keepdims=True)
            count = inside.sum(-1, keepdims=True, dtype=point.dtype)
            return total - mass, jnp.maximum(count, 1) + self._mass_slope(mass) / step

        high = self._mass(top / step)
        largest = find_root(equation, jnp.zeros_like(high), high, jnp.zeros_like(high))
        largest = last_step(largest, *equation(largest))
        return self.clip(jnp.where((below > -largest) & (high > 0), below + largest, 0))

    def curvature(self, dual: Array, point: Array, step: ArrayLike) -> Curvature:
        support = (dual > 0).astype(dual.dtype)
        softness = jnp.maximum(self._mass_slope(dual.sum(-1, keepdims=True)), 0) / step
        size = jnp.maximum(support.sum(-1, keepdims=True), 1) + softness
        return Curvature(support * softness / size, support * jax.lax.rsqrt(size))


@dataclasses.dataclass(frozen=True)
class MarginSquaredHinge(_MarginLoss):
    """ℓ(t) = (1 - t)₊², the square of the max hinge. A = {a >= 0} and Ω = σ²/4."""

    name: ClassVar[str] = "margin_squared_hinge"

    def value(self, violations: Array) -> Array:
        """(max_j (v_j)₊)²."""
        return jnp.maximum(violations.max(-1), 0) ** 2

    def _mass(self, worst: Array) -> Array:
        return 2 * jnp.maximum(worst, 0)

    def _mass_slope(self, mass: Array) -> Array:
        return jnp.full_like(mass, 2)

    def project(self, point: Array) -> Array:
        return self.clip(point)

    def clip(self, dual: Array) -> Array:
        return jnp.maximum(dual, 0)

    def potential(self, dual: Array) -> Array:
        return dual.sum(-1) ** 2 / 4

    def potential_size(self, dual: Array) -> Array:
        return 2 * self.potential(dual)

    def input_roundings(self, num_classes: int) -> int:
        return 0


@dataclasses.dataclass(frozen=True)
class MarginLogistic(_MarginLoss, OnSimplex):
    """ℓ(t) = ln(1 + exp(-t)). A = {a >= 0, σ <= 1} and Ω = σ + σ ln σ + (1 - σ) ln(1 - σ)."""

    name: ClassVar[str] = "margin_logistic"

    def value(self, violations: Array) -> Array:
        """ln(1 + exp(max_j v_j - 1))."""
        return jax.nn.softplus(violations.max(-1) - 1)

    def _mass(self, worst: Array) -> Array:
        return jax.nn.sigmoid(worst - 1)

    def _mass_slope(self, mass: Array) -> Array:
        return mass * (1 - mass)

    def potential(self, dual: Array) -> Array:
        total = dual.sum(-1)
        return total + negative_entropy(total[..., None])

    def potential_size(self, dual: Array) -> Array:
        # The entropy's slope near σ = 1 is below 40 at the resolution of float64.
        return 45 * dual.sum(-1) - self.potential(dual)

    def input_roundings(self, num_classes: int) -> int:
        return 2


def margin_squared_hinge(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    cost: ArrayLike | None = None,
) -> Array:
    """(max_j (Δ_j + f_j - f_y)₊)² over the rivals j, with the arguments of `sum_hinge`.

    >>> float(margin_squared_hinge(jnp.array([1.0, 0.5, 2.0]), 0))
    4.0
    """
    return MarginSquaredHinge()(scores, labels, mask=mask, cost=cost)


def margin_logistic(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    cost: ArrayLike | None = None,
) -> Array:
    """ln(1 + exp(max_j (Δ_j + f_j - f_y) - 1)) over the rivals j, with `sum_hinge`'s arguments.

    >>> round(float(margin_logistic(jnp.array([2.0, 0.5, 2.0]), 0)), 4)
    0.6931
    """
    return MarginLogistic()(scores, labels, mask=mask, cost=cost)
