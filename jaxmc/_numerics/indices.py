"""Comparisons of indices that the CPU's compiler survives: see docs/architecture.md."""

import jax.numpy as jnp
from jax import Array


def same_index(index: Array, others: Array) -> Array:
    """`index == others`, where `index` is broadcast along an axis of `others` that may be short.

    `others` must not be negative.
    """
    if index.dtype.itemsize <= 4:
        index = index.astype(jnp.int32)
    # This changes only negative numbers, to -1. It makes the compared value a computed one: with
    # AVX-512, LLVM aborts on a pair of 32-bit integers that it loads and repeats across a vector.
    return (index | (index >> 31)) == others
