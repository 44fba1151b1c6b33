"""The sum and the maximum of hinges. Both have Ω = 0."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.pytree import register_variant
from jaxmc.losses._base import Curvature, Loss, is_label


@register_variant
@dataclasses.dataclass(frozen=True)
class SumHinge(Loss):
    """The Weston-Watkins loss Σ_j (v_j)₊ of Zhang (2004), eq. 4. A = {0 <= a_j <= 1}."""

    name: ClassVar[str] = "sum_hinge"
    smooth: ClassVar[bool] = False
    _piecewise_linear: ClassVar[bool] = True

    def value(self, violations: Array) -> Array:
        """Σ_j (v_j)₊."""
        return jnp.maximum(violations, 0).sum(-1)

    def maximizer(self, violations: Array) -> Array:
        """1 for each violated margin."""
        return (violations > 0).astype(violations.dtype)

    def _gauge(self, dual: Array) -> Array:
        return dual.max(-1)

    def project(self, point: Array) -> Array:
        return self.clip(point)

    def clip(self, dual: Array) -> Array:
        return jnp.clip(dual, 0, 1)

    def curvature(self, dual: Array, point: Array, step: ArrayLike) -> Curvature:
        return Curvature(((dual > 0) & (dual < 1)).astype(dual.dtype), jnp.zeros_like(point))


@register_variant
@dataclasses.dataclass(frozen=True)
class MaxHinge(Loss):
    """The Crammer-Singer loss max_j (v_j)₊. A = {a >= 0, Σ a_j <= 1}."""

    name: ClassVar[str] = "max_hinge"
    smooth: ClassVar[bool] = False
    _piecewise_linear: ClassVar[bool] = True

    def value(self, violations: Array) -> Array:
        """max_j (v_j)₊."""
        return jnp.maximum(violations.max(-1), 0)

    def maximizer(self, violations: Array) -> Array:
        """1 for the first of the most violated margins, if any is violated."""
        worst = is_label(violations.argmax(-1), violations.shape[-1])
        return (worst & (violations > 0)).astype(violations.dtype)

    def curvature(self, dual: Array, point: Array, step: ArrayLike) -> Curvature:
        support = (dual > 0).astype(dual.dtype)
        full = jnp.maximum(point, 0).sum(-1, keepdims=True) > 1
        size = jnp.maximum(support.sum(-1, keepdims=True), 1)
        clique = jnp.where(full, support * jax.lax.rsqrt(size), 0)
        return Curvature(jnp.where(full, 0, support), clique)


def sum_hinge(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    cost: ArrayLike | None = None,
) -> Array:
    """Σ_j (Δ_j + f_j - f_y)₊ over the rivals j: Zhang (2004), eq. 4.

    `scores` is (..., c) and `labels` is (...). The candidates `mask` and the costs Δ (default 1)
    broadcast against the scores.

    >>> float(sum_hinge(jnp.array([1.0, 0.5, 2.0]), 0))
    2.5
    """
    return SumHinge()(scores, labels, mask=mask, cost=cost)


def max_hinge(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    cost: ArrayLike | None = None,
) -> Array:
    """max_j (Δ_j + f_j - f_y)₊ over the rivals j, with the arguments of `sum_hinge`.

    >>> float(max_hinge(jnp.array([1.0, 0.5, 2.0]), 0))
    2.0
    """
    return MaxHinge()(scores, labels, mask=mask, cost=cost)
