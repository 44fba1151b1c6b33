"""Factorisations of small positive definite matrices."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import matmul

_LEAST_HALVED = 256


def cholesky(matrix: Array) -> Array:
    """The lower factor of a symmetric matrix."""
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def factor_solve(factor: Array, vectors: Array) -> Array:
    """Solves with the matrix whose lower factor is given."""
    return jax.scipy.linalg.cho_solve((factor, True), vectors)


def factor_inverse(factor: Array) -> Array:
    """The inverse of the matrix whose lower factor is given. A large one goes by halves, which
    skips the factor's zeros and leaves most of the work to matrix products."""
    if len(factor) < _LEAST_HALVED:
        return factor_solve(factor, jnp.eye(len(factor), dtype=factor.dtype))
    half = len(factor) // 2
    top, bottom = (
        jax.scipy.linalg.solve_triangular(part, jnp.eye(len(part), dtype=part.dtype), lower=True)
        for part in (factor[:half, :half], factor[half:, half:])
    )
    corner = -matmul(bottom, matmul(factor[half:, :half], top))
    first, across = _inner(top, top) + _inner(corner, corner), _inner(bottom, corner)
    return jnp.block([[first, across.T], [across, _inner(bottom, bottom)]])


def _inner(left: Array, right: Array) -> Array:
    """leftᵀ·right. XLA's CPU product is twice as fast when the transpose is kept out of it."""
    return matmul(jax.lax.optimization_barrier(left.T), right)


def plus_identity(matrix: Array) -> Array:
    """I + matrix, with the diagonal raised enough that rounding leaves it positive definite."""
    guard = 8 * jnp.finfo(matrix.dtype).eps * len(matrix) ** 0.5
    return jnp.where(jnp.eye(len(matrix), dtype=bool), 1 + (1 + guard) * matrix, matrix)


def geometric_series(ratio: Array, first: Array, doublings: int) -> Array:
    """(I - ratio)⁻¹·first, from at most 2^doublings terms. Batched LAPACK calls can deadlock
    threads."""

    def matters(state: tuple[Array, Array, Array]) -> Array:
        return (state[2] < doublings) & (abs(state[1]) > jnp.finfo(ratio.dtype).eps).any()

    def double(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, power, count = state
        return total + matmul(power, total), matmul(power, power), count + 1

    return jax.lax.while_loop(matters, double, (first, ratio, jnp.int32(0)))[0]
