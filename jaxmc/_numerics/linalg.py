"""Factorisations of small positive definite matrices."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import matmul


def cholesky(matrix: Array) -> Array:
    """The lower factor of a symmetric matrix."""
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def factor_solve(factor: Array, vectors: Array) -> Array:
    """Solves with the matrix whose lower factor is given."""
    return jax.scipy.linalg.cho_solve((factor, True), vectors)


def plus_identity(matrix: Array) -> Array:
    """I + matrix, with the diagonal raised enough that rounding leaves it positive definite."""
    guard = 8 * jnp.finfo(matrix.dtype).eps * len(matrix) ** 0.5
    return jnp.where(jnp.eye(len(matrix), dtype=bool), 1 + (1 + guard) * matrix, matrix)


def geometric_series(ratio: Array, first: Array, doublings: int) -> Array:
    """(I - ratio)⁻¹·first, from 2^doublings terms. Batched LAPACK calls can deadlock threads."""

    def double(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        total, power = state
        return total + matmul(power, total), matmul(power, power)

    return jax.lax.fori_loop(0, doublings, double, (first, ratio))[0]
