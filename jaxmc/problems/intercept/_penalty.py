"""The regulariser of parameters whose last row is a free intercept."""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc.regularizers import Regularizer


@dataclasses.dataclass(frozen=True)
class SparingIntercept(Regularizer):
    """`base` of all rows but the last.

    It is no block norm, is neither blockwise nor entrywise, and its modulus is 0. So every bound
    that rests on strong convexity declines it, unless it was written for a free intercept.
    """

    base: Regularizer

    def validated(self, dtype: DTypeLike) -> Self:
        return dataclasses.replace(self, base=self.base.validated(dtype))

    @property
    def modulus(self) -> float:
        return 0.0

    def value(self, params: Array) -> Array:
        return self.base.value(params[:-1])

    def conjugate(self, vector: Array) -> Array:
        return jnp.where(vector[-1].any(), jnp.inf, self.base.conjugate(vector[:-1]))

    def primal(self, vector: Array) -> Array:
        return jnp.pad(self.base.primal(vector[:-1]), ((0, 1), (0, 0)))

    def prox(self, point: Array, step: ArrayLike) -> Array:
        return jnp.concatenate([self.base.prox(point[:-1], step), point[-1:]])
