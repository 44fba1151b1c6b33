"""Products of dense or sparse rows with the classes on the first axis, in the rows' precision.

Long last axes suit both matrix products and the work between them, and under vmap the lanes
join the classes in one product.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxmc._numerics.rounding import matmul
from jaxmc.features._dense import Dense
from jaxmc.features._sparse import Sparse

Rows = Dense | Sparse
_Rows = TypeVar("_Rows", bound=Rows)


def rounded(rows: _Rows, dtype: DTypeLike) -> _Rows:
    """The same rows in another precision."""
    return jax.tree.map(lambda a: a.astype(dtype) if a.dtype == rows.dtype else a, rows)


def scores(rows: Rows, vectors: Array) -> Array:
    """From (classes, d) to (classes, n)."""
    if isinstance(rows, Dense):
        return matmul(vectors, rows.transpose)
    return rows.scores(vectors.T).T


def scores_of_taken(rows: Rows, vectors: Array) -> Array:
    """`scores` of rows that were just gathered, which spares the copy that transposes them."""
    if isinstance(rows, Dense):
        return jax.lax.optimization_barrier(matmul(rows.x, vectors.T)).T
    return scores(rows, vectors)


def combine(rows: Rows, coefficients: Array) -> Array:
    """From (classes, n) to (classes, d)."""
    if isinstance(rows, Dense):
        return matmul(coefficients, rows.x)
    return rows.combine(coefficients.T).T


def row_vector(rows: Rows, row: Array) -> Array:
    """One row, as (d,)."""
    return combine(rows.take(row[None]), jnp.ones((1, 1), rows.dtype))[0]
