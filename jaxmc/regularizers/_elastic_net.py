"""The elastic net of Zou and Hastie (2005)."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc import _inputs
from jaxmc._numerics.rounding import gamma, underflow
from jaxmc.regularizers._base import Regularizer


@dataclasses.dataclass(frozen=True)
class ElasticNet(Regularizer):
    """R(W) = ½(1 - r)‖W‖² + r‖W‖₁ for r = `l1_ratio`, from 0 to 1. It gives exact zeros."""

    l1_ratio: Array | float = 0.5

    name: ClassVar[str] = "elastic_net"
    entrywise: ClassVar[bool] = True

    def validated(self, dtype: DTypeLike) -> Self:
        ratio = _inputs.as_scalar(self.l1_ratio, "l1_ratio", dtype, positive=False)
        valid = (ratio >= 0) & (ratio <= 1)
        _inputs.require(valid, "l1_ratio", "from 0 to 1", self.l1_ratio)
        ratio = jnp.where(valid, ratio, jnp.nan) if _inputs.is_traced(ratio) else ratio
        return dataclasses.replace(super().validated(dtype), l1_ratio=jax.device_put(ratio))

    @property
    def modulus(self) -> Array | float:
        return 1 - self.l1_ratio

    def value(self, params: Array) -> Array:
        return (abs(params) * (self.modulus * abs(params) / 2 + self.l1_ratio)).sum()

    def conjugate(self, vector: Array) -> Array:
        return (_shrink(vector, self.l1_ratio) * self.primal(vector)).sum() / 2

    def primal(self, vector: Array) -> Array:
        excess = _shrink(vector, self.l1_ratio)
        return jnp.where(excess == 0, 0, excess * jnp.reciprocal(self.modulus))

    def prox(self, point: Array, step: ArrayLike) -> Array:
        return _shrink(point, step * self.l1_ratio) / (1 + step * self.modulus)

    def gauge(self, vector: Array, error: Array) -> Array:
        return (abs(vector).max() + error) / self.l1_ratio

    def gap_bound(self, params: Array, vector: Array) -> Array:
        """Σ μ(w - u)²/2 + (r|w| - s·w), for u = `primal(v)` and s = clip(v, -r, r)."""
        ratio, dtype, best = self.l1_ratio, params.dtype, self.primal(vector)
        distance = abs(params - best) + gamma(6, dtype) * abs(best)
        unpaid = ratio - jnp.sign(params) * jnp.clip(vector, -ratio, ratio)
        gap = (self.modulus * distance**2 / 2 + abs(params) * unpaid).sum()
        gap = (1 + gamma(params.size + 16, dtype)) * gap + underflow(8 * params.size, dtype)
        return jnp.where(jnp.isinf(best).any(), jnp.inf, gap)


def _shrink(values: Array, threshold: ArrayLike) -> Array:
    """The soft threshold."""
    return jnp.where(abs(values) < threshold, 0, values - jnp.sign(values) * threshold)
