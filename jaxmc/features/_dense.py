"""Features stored as one (n, d) matrix, for a linear model with (d, c) parameters."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._rounding import Product, bounded_matmul, matmul, norm, power_of_two_above

# Up to this width, storing the d(d+1)/2 products of each row's features beats one matrix product
# per weighting.
_PACKED_WIDTH = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    """The rows φ(x_i) of a dense matrix."""

    x: Array
    transpose: Array
    """Stored, because XLA would otherwise copy it for every adjoint."""
    norms: Array
    """‖φ(x_i)‖, which is 0 only for a row of zeros."""
    scales: Array
    """A power of two near the size of each column. Rounding bounds use it to even them out."""
    scaled_norms: Array

    @classmethod
    def of(cls, x: Array) -> Self:
        """The features with these rows."""
        scales = power_of_two_above(jnp.maximum(jnp.abs(x).max(0), 2.0**-60))
        return cls(x, x.T, jnp.where(x.any(1), norm(x, 1), 0), scales, norm(x / scales, 1))

    @property
    def width(self) -> int:
        """d."""
        return self.x.shape[-1]

    def take(self, rows: Array) -> Self:
        """The features of some rows."""
        x = self.x[rows]
        return type(self)(x, x.T, self.norms[rows], self.scales, self.scaled_norms[rows])

    def scores(self, params: Array) -> Array:
        """The (n, c) scores."""
        return matmul(self.x, params)

    def adjoint(self, coefficients: Array) -> Array:
        """Σ_i φ(x_i) ⊗ coefficients_i."""
        return matmul(self.transpose, coefficients)

    def bounded_scores(self, params: Array) -> Product:
        """`scores`, with a bound on their rounding error."""
        return bounded_matmul(self.x, params, self.scales, self.scaled_norms)

    def bounded_adjoint(self, coefficients: Array) -> tuple[Array, Array]:
        """`adjoint`, and a bound on the norm of its rounding error."""
        ones = jnp.ones_like(self.norms)
        product = bounded_matmul(self.transpose, coefficients, ones, norm(self.transpose, 1))
        return product.value, norm(product.error) * coefficients.shape[1] ** 0.5

    def gram(self, other: Self) -> Array:
        """The inner products of these rows with those of `other`."""
        return matmul(self.x, other.transpose)

    def moments(self, weights: Array) -> Array:
        """Σ_i weights[p, i]·φ(x_i)φ(x_i)ᵀ for each p, in the layout that `unpack` reads."""
        if self.width > _PACKED_WIDTH:
            return matmul(weights[:, None] * self.transpose, self.x).reshape(len(weights), -1)
        return matmul(self._products(), weights.T).T

    def unpack(self, moments: Array) -> Array:
        """The (p, d, d) matrices of `moments`."""
        if self.width > _PACKED_WIDTH:
            return moments.reshape(-1, self.width, self.width)
        return moments[:, triangle_index(self.width)]

    def quadratic_forms(self, matrices: Array) -> Array:
        """φ(x_i)ᵀ·matrices[p]·φ(x_i), as (p, n)."""
        if self.width > _PACKED_WIDTH:
            return (matmul(matrices, self.transpose) * self.transpose).sum(1)
        first, second = np.triu_indices(self.width)
        upper = matrices[:, first, second] + matrices[:, second, first]
        return matmul(jnp.where(first == second, upper / 2, upper), self._products())

    def _products(self) -> Array:
        first, second = np.triu_indices(self.width)
        return self.transpose[first] * self.transpose[second]


def triangle_index(size: int, offset: int = 0) -> np.ndarray:
    """The symmetric matrix of positions in `np.triu_indices(size, offset)`; 0 where absent."""
    first, second = np.triu_indices(size, offset)
    index = np.zeros((size, size), np.int32)
    index[first, second] = index[second, first] = np.arange(len(first))
    return index
