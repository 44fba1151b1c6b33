"""Floating-point products with proven error bounds; docs/certificates.md derives them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

# Terms per exactly summed block, and the bits kept of each factor: 2**8 terms of 16 bits fit
# the 24 bits of float32.
_BLOCK = 256
_BITS = 8


def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """A product in the arrays' own precision, where accelerators would default to less."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def sum_products(a: Array, b: ArrayLike, axis: int = -1) -> Array:
    """`(a * b).sum(axis)`, which XLA can get wrong if one factor is broadcast, as by `jax.vmap`."""
    products = a * b
    if a is not b and not is_double(products.dtype):
        # This changes nothing, but the faulty fusion cannot hold a select: docs/architecture.md.
        products = jnp.where(jnp.isnan(products), jnp.nan, products)
    return products.sum(axis)


def norm(a: Array, axis: int | None = None) -> Array:
    """The Euclidean norm along `axis`, or over all entries, raised by what underflow can hide."""
    return jnp.sqrt(
        jnp.sum(a * a, axis=axis) + underflow(a.size if axis is None else a.shape[axis], a.dtype)
    )


def root(squares: Array) -> Array:
    """The square root, which is 0, with a gradient of 0, unless `squares` is positive."""
    return jnp.where(squares <= 0, 0, jnp.sqrt(jnp.where(squares <= 0, 1, squares)))


def power(values: Array, exponent: ArrayLike) -> Array:
    """Non-negative values to a positive power, with a gradient of 0 at 0."""
    return jnp.where(values == 0, 0, jnp.where(values == 0, 1, values) ** exponent)


def lp_norm(values: Array, order: ArrayLike) -> Array:
    """The norm of non-negative values along the last axis, for an order from 1 to inf.

    Dividing by the largest avoids overflow. The relative error is at most
    γ(`row_roundings(length)`).
    """
    top = jax.lax.stop_gradient(values.max(-1, keepdims=True))
    ratios = values / jnp.where(top > 0, top, 1)
    # The largest ratio is exactly 1 even if the division is done by a reciprocal.
    ratios += jax.lax.stop_gradient(jnp.where((values == top) & (top > 0), 1 - ratios, 0))
    total = power(ratios, order).sum(-1)
    return top[..., 0] * power(total, 1 / jnp.asarray(order, values.dtype))


def row_roundings(length: int) -> int:
    """Those of a sum or an ℓp norm of that length, with an elementary function on either side.

    The rounding of a norm's order, or of its reciprocal, is magnified by up to ln(length).
    """
    return length + max(16, 10 + math.ceil(5 * math.log(length)))


def underflow(operations: int, dtype: DTypeLike) -> float:
    """The absolute error of that many results flushed to zero."""
    return operations * float(jnp.finfo(dtype).tiny)


def power_of_two_above(a: Array) -> Array:
    """For positive `a`, a power of two that is larger, by at most a factor of 2."""
    info = jnp.finfo(a.dtype)
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(a), np.dtype(f"int{info.bits}"))
    return jax.lax.bitcast_convert_type(((bits >> info.nmant) + 1) << info.nmant, a.dtype)


def is_double(dtype: DTypeLike) -> bool:
    """Whether worst-case bounds are small enough to be used as they are."""
    return jnp.finfo(dtype).bits == 64


def gamma(operations: Array | float, dtype: DTypeLike) -> Array:
    """The relative error of that many successive roundings: at most (1 + u)^k - 1."""
    unit = float(jnp.finfo(dtype).eps) / 2
    # The raised unit makes up for the rounding of this line.
    return jnp.expm1(jnp.asarray(operations, dtype) * (unit * (1 + 16 * unit)))


class Product(NamedTuple):
    """A matrix product and two bounds for each of its rows."""

    value: Array
    error: Array
    """No entry of the row is further than this from the exact product."""
    size: Array
    """No entry of the row is larger than this in magnitude."""


def bounded_matmul(a: Array, b: Array, scales: Array, row_norms: Array) -> Product:
    """`a @ b` with an error bound that holds for any order of summation.

    The bound is that of `(a / scales) @ (scales * b)`, for powers of two that even out the columns
    of `a`; `row_norms` are those of `a / scales`. In float32 the usual bound would swamp every
    certificate, so the factors' leading bits are multiplied and summed exactly, block by block.
    """
    terms = a.shape[1]
    flushed = underflow(8 * terms, a.dtype)
    if is_double(a.dtype):
        size = row_norms * norm(scales[:, None] * b, 0).max()
        return Product(matmul(a, b), gamma(terms, a.dtype) * size + flushed, size)

    a, b = a / scales, scales[:, None] * b
    blocks = -(-terms // _BLOCK)
    width = -(-terms // blocks)
    padding = blocks * width - terms
    left = jnp.pad(a, ((0, 0), (0, padding))).reshape(-1, blocks, width).swapaxes(0, 1)
    right = jnp.pad(b, ((0, padding), (0, 0))).reshape(blocks, width, -1)
    unit = gamma(1, a.dtype)

    def add(total: Product, block: tuple[Array, Array]) -> tuple[Product, None]:
        a, b = block
        a_high, b_high = _leading_bits(a, 1), _leading_bits(b, 0)
        a_low, b_low = a - a_high, b - b_high
        # The barrier stops the compiler from accumulating other terms into the exact sum.
        exact = jax.lax.optimization_barrier(matmul(a_high, b_high))
        part = jax.lax.optimization_barrier(exact + (matmul(a_high, b_low) + matmul(a_low, b)))
        value = total.value + part
        size = jnp.abs(value).max(1)
        low = norm(a_high, 1) * norm(b_low, 0).max() + norm(a_low, 1) * norm(b, 0).max()
        error = gamma(width + 2, a.dtype) * low + unit * jnp.abs(part).max(1)
        return Product(value, total.error + error + unit * size * (blocks > 1), size), None

    zeros = jnp.zeros((a.shape[0], b.shape[1]), a.dtype)
    return jax.lax.scan(add, Product(zeros, zeros[:, 0] + flushed, zeros[:, 0]), (left, right))[0]


def _leading_bits(a: Array, axis: int) -> Array:
    """Rounds to integers of at most `_BITS` bits times one power of two along `axis`."""
    largest = jnp.maximum(jnp.abs(a).max(axis, keepdims=True), 2.0**-60)
    unit = power_of_two_above(largest) * 2.0**-_BITS
    return jnp.round(a / unit) * unit
