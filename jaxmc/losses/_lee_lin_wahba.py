"""The loss of Lee, Lin and Wahba, for scores that sum to zero."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.rounding import sum_products
from jaxmc.losses._base import Curvature, Loss
from jaxmc.losses._hinge import Homogeneous


@dataclasses.dataclass(frozen=True)
class LeeLinWahba(Homogeneous):
    """Σ_j Δ_j·(v_j)₊ with v_j = f_j + 1/(c - 1). A = {0 <= a_j <= Δ_j}, and Ω = 0.

    The costs Δ weight the terms; the methods on violations take them to be 1. A problem centres
    the scores, which makes its solution sum to zero over the classes.
    """

    name: ClassVar[str] = "lee_lin_wahba"
    centered: ClassVar[bool] = True

    @property
    def _weights(self) -> Array | float:
        return 1.0

    def with_cost(self, cost: Array | None) -> Loss:
        return self if cost is None else _Weighted(cost)

    def value(self, violations: Array) -> Array:
        """Σ_j (v_j)₊."""
        return sum_products(jnp.maximum(violations, 0), self._weights)

    def maximizer(self, violations: Array) -> Array:
        """1 for each violated margin."""
        return (violations > 0).astype(violations.dtype) * self._weights

    def project(self, point: Array) -> Array:
        return self.clip(point)

    def clip(self, dual: Array) -> Array:
        return jnp.clip(dual, 0, self._weights)

    def required_margin(self, cost: Array, num_classes: int) -> Array:
        return jnp.full((), 1 / (num_classes - 1), cost.dtype)

    def input_roundings(self, num_classes: int) -> int:
        return num_classes + 4

    def curvature(self, dual: Array, point: Array, step: ArrayLike) -> Curvature:
        free = (dual > 0) & (dual < self._weights)
        return Curvature(free.astype(dual.dtype), jnp.zeros_like(point))


@dataclasses.dataclass(frozen=True)
class _Weighted(LeeLinWahba):
    cost: Array

    @property
    def _weights(self) -> Array:
        return self.cost


def lee_lin_wahba(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    cost: ArrayLike | None = None,
) -> Array:
    """Σ_j Δ_j·(f_j + 1/(c - 1))₊ over the classes j other than the label.

    The scores are used as they are, and should sum to zero. A mask is refused, since the loss
    would no longer bound the error. The other arguments are those of `sum_hinge`.

    >>> float(lee_lin_wahba(jnp.array([0.5, -1.0, 0.5]), 0))
    1.0
    """
    return LeeLinWahba()(scores, labels, mask=mask, cost=cost)
