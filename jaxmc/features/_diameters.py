"""M_i, the largest distance between the joint features of two candidates of a list.

Distances come from the Gram matrix of the list less its first candidate. No row of that is longer
than M_i, so the relative error of M_i² is at most γ(4d + 32), wherever the features are centred.
"""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxmc._numerics.rounding import matmul, underflow

# A longer list gets the triangle inequality in place of all pairs, and so at most twice M_i.
_LONGEST_EXACT = 256
_CHUNK_ENTRIES = 2**22


def of_dense(features: Array, mask: Array) -> Array:
    """For (n, k, d) features that are zero at the padding."""
    num_lists, length, width = features.shape

    def one(arguments: tuple[Array, Array]) -> Array:
        rows, mask = arguments
        first = rows[mask.argmax()]
        rows = jnp.where(mask[:, None], rows, first)
        moved = rows - first
        if length <= _LONGEST_EXACT:
            square = _by_pairs(matmul(moved, moved.T), jnp)
        else:
            square = _by_triangle(jnp.stack([(rows**2).sum(1), (moved**2).sum(1)]), jnp)
        flushed = underflow(16 * width, features.dtype)
        return jnp.where((rows != first).any(), jnp.sqrt(square + flushed), 0)

    size = _CHUNK_ENTRIES // (length * (min(length, _LONGEST_EXACT) + width))
    if size >= num_lists:
        return jax.vmap(one)((features, mask))
    return jax.lax.map(one, (features, mask), batch_size=max(size, 1))


def of_sparse(local: scipy.sparse.csr_array, mask: np.ndarray) -> np.ndarray:
    """For (n·k, ·) rows in which no two lists share a column. It works in float64."""
    lengths, per_list = mask.sum(1), np.zeros(len(mask))
    places = np.arange(mask.size).reshape(mask.shape)
    local = local.astype(np.float64)
    for length in np.unique(lengths):
        lists = np.flatnonzero(lengths == length)
        size = max(_CHUNK_ENTRIES // (length * min(length, _LONGEST_EXACT)), 1)
        for chunk in np.array_split(lists, -(-len(lists) // size)):
            per_list[chunk] = _of_equal_lists(local, places[chunk][mask[chunk]], length)
    return per_list


def _of_equal_lists(local: scipy.sparse.csr_array, places: np.ndarray, length: int) -> np.ndarray:
    rows = local[places]
    # Without the other lists' columns, the work follows this chunk's non-zeros.
    used, columns = np.unique(rows.indices, return_inverse=True)
    rows = scipy.sparse.csr_array((rows.data, columns, rows.indptr), (len(places), len(used) + 1))
    with np.errstate(all="ignore"):
        moved = rows - rows[np.repeat(np.arange(0, len(places), length), length)]
        if length <= _LONGEST_EXACT:
            entries, gram = (moved @ moved.T).tocoo(), np.zeros((len(places), length))
            gram[entries.row, entries.col % length] = entries.data
            squares = _by_pairs(gram.reshape(-1, length, length), np)
        else:
            radii = [part.power(2).sum(1).reshape(-1, length) for part in (rows, moved)]
            squares = _by_triangle(np.stack(radii, 1), np)
    differ = (moved != 0).sum(1).reshape(-1, length).any(1)
    return np.where(differ, np.sqrt(squares + underflow(16 * len(used), float)), 0)


def _by_pairs(gram: Any, xp: ModuleType) -> Any:
    own = xp.diagonal(gram, axis1=-2, axis2=-1)
    return (own[..., None] + own[..., None, :] - 2 * gram).max((-2, -1))


def _by_triangle(squares: Any, xp: ModuleType) -> Any:
    """From the (..., centres, k) squared distances to some centres."""
    return xp.sqrt(xp.sort(squares, axis=-1)[..., -2:]).sum(-1).min(-1) ** 2
