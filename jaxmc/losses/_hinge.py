"""The sum and the maximum of hinges. Both have Ω = 0."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.rounding import is_double
from jaxmc.losses._base import Curvature, Loss, is_label
from jaxmc.losses._simplex import OnSimplex


class Homogeneous(Loss):
    """A loss with L(t·v) = t·L(v) for t > 0. That is one with Ω = 0."""

    def potential(self, dual: Array) -> Array:
        return jnp.zeros(dual.shape[:-1], dual.dtype)

    def potential_size(self, dual: Array) -> Array:
        return self.potential(dual)

    def prox(self, point: Array, step: ArrayLike) -> Array:
        return self.project(point)

    def input_roundings(self, num_classes: int) -> int:
        return 0


class _PiecewiseLinear(Homogeneous):
    def output_roundings(self, violations: Array, dual: Array) -> Array | int:
        if is_double(dual.dtype):
            return dual.shape[-1]
        # Adding a zero is exact, which matters where roundings are not negligible anyway.
        return ((dual > 0) | (violations > 0)).sum(-1)


@dataclasses.dataclass(frozen=True)
class SumHinge(_PiecewiseLinear):
    """The Weston-Watkins loss Σ_j (v_j)₊ of Zhang (2004), eq. 4. A = {0 <= a_j <= 1}."""

    name: ClassVar[str] = "sum_hinge"

    def value(self, violations: Array) -> Array:
        """Σ_j (v_j)₊."""
        return jnp.maximum(violations, 0).sum(-1)

    def maximizer(self, violations: Array) -> Array:
        """1 for each violated margin."""
        return (violations > 0).astype(violations.dtype)

    def project(self, point: Array) -> Array:
        return self.clip(point)

    def clip(self, dual: Array) -> Array:
        return jnp.clip(dual, 0, 1)

    def curvature(self, dual: Array, point: Array, step: ArrayLike) -> Curvature:
        return Curvature(((dual > 0) & (dual < 1)).astype(dual.dtype), jnp.zeros_like(point))


@dataclasses.dataclass(frozen=True)
class MaxHinge(_PiecewiseLinear, OnSimplex):
    """The Crammer-Singer loss max_j (v_j)₊. A = {a >= 0, Σ a_j <= 1}."""

    name: ClassVar[str] = "max_hinge"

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
