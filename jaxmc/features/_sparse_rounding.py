"""Sparse products with proven error bounds; docs/certificates.md derives them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import Product, gamma, is_double, power_of_two_above, underflow
from jaxmc.features._compressed import Compressed, accumulate, multiply

# The magnitudes in a sum of integers add up to less than this, which is half of what int32 holds.
_CAPACITY = 2.0**30


def absolute_sums(
    matrix: Compressed, vector: Array, length: int, transposed: bool
) -> tuple[Array, Array]:
    """Upper bounds on |matrix|·vector, for a non-negative vector, and on its numbers of terms."""
    matrix, vector = jax.lax.stop_gradient((matrix, vector))
    sums = accumulate(matrix, vector[:, None], jnp.zeros(length, bool), _size, transposed)
    # A count in float32 stops at 2**24.
    count = jnp.where(sums[:, 1] < 2**24, sums[:, 1], len(vector))
    return (1 + gamma(2 * count + 12, vector.dtype)) * sums[:, 0] + _flushed(count), count


def bounded_multiply(
    matrix: Compressed, dense: Array, length: int, transposed: bool, whole: bool
) -> Product:
    """`multiply` with an error bound that holds for any order of summation.

    In float32 the usual bound would swamp every certificate, so terms are summed as integers.
    """
    dtype = dense.dtype
    size, count = absolute_sums(matrix, jnp.abs(dense).max(1), length, transposed)
    if is_double(dtype):
        value = multiply(matrix, dense, length, transposed, whole)
        return Product(value, gamma(count + 2, dtype) * size + _flushed(count), size)

    coarse = _CAPACITY / power_of_two_above(jnp.maximum(size, 2.0**-60))
    fine = _CAPACITY / power_of_two_above(count + 64)
    # The copy is for the same reason as in `multiply`.
    value = _in_integers(matrix, jnp.copy(dense), jnp.stack([coarse, fine], 1), transposed, whole)
    # Integers hide an overflow or a NaN.
    value = jnp.where(size[:, None] < 2.0**127, value, jnp.nan)
    error = gamma(4, dtype) * size + 2 * count / (coarse * fine) + _flushed(count)
    return Product(value, error, jnp.abs(value).max(1) + error)


def _flushed(count: Array) -> Array:
    return (count + 1) * underflow(8, count.dtype)


def _size(value: Array, largest: Array, _: Array) -> Array:
    """A bound on the terms of an entry, and 1 to count it. One rounding of the bound is as much as
    a term loses if a subnormal factor is read as zero."""
    info = jnp.finfo(value.dtype)
    least = 4 * float(info.tiny) / float(info.eps)
    bound = (jnp.abs(value) + least) * (largest + least)
    return jnp.concatenate([bound, jnp.full_like(largest, value != 0)])


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _in_integers(
    matrix: Compressed, dense: Array, scales: Array, transposed: bool, whole: bool
) -> Array:
    """The product in fixed point. `scales` has two powers of two for each of its rows."""
    del whole
    leading, trailing = (
        accumulate(matrix, dense, scales, term, transposed).astype(dense.dtype)
        for term in (_leading, _trailing)
    )
    return (leading + trailing / scales[:, 1:]) / scales[:, :1]


@_in_integers.defjvp
def _in_integers_jvp(
    transposed: bool, whole: bool, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    def plain(matrix: Compressed, dense: Array) -> Array:
        return multiply(matrix, dense, len(primals[2]), transposed, whole)

    matrix, dense, scales = primals
    change = jax.jvp(plain, (matrix, dense), tangents[:2])[1]
    return _in_integers(matrix, dense, scales, transposed, whole), change


def _leading(value: Array, row: Array, scales: Array) -> Array:
    """The whole parts of the scaled terms of an entry."""
    return (value * row * scales[0]).astype(jnp.int32)


def _trailing(value: Array, row: Array, scales: Array) -> Array:
    """Their fractional parts, scaled again."""
    scaled = value * row * scales[0]
    return ((scaled - jnp.trunc(scaled)) * scales[1]).astype(jnp.int32)
