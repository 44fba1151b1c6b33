"""The data's part Σ_i w_i Φ_iᵀS_iΦ_i of the (d, d) Hessian of candidate lists."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.rounding import matmul
from jaxmc.features._dense import Dense
from jaxmc.features._joint import Joint
from jaxmc.features._sharded import storage
from jaxmc.hessians._dense import chunks_at_once, curved_first
from jaxmc.losses._base import Curvature
from jaxmc.problems import FlatProblem

_MAX_DENSE_WIDTH, _MAX_SPARSE_WIDTH = 512, 128
_CHUNK_ENTRIES = 2**18


def can_store(problem: FlatProblem) -> bool:
    """Whether these are lists whose Hessian is small enough to build many times."""
    features = storage(problem.features)
    if not isinstance(features, Joint):
        return False
    dense = isinstance(features.flat, Dense)
    return features.width <= (_MAX_DENSE_WIDTH if dense else _MAX_SPARSE_WIDTH)


def chunk_rows(problem: FlatProblem) -> int:
    """The lists whose features may be held densely at once."""
    entries = problem.num_classes * problem.features.width
    return min(problem.num_rows, int(np.clip(_CHUNK_ENTRIES // entries, 1, 512)))


def differences(problem: FlatProblem) -> Array:
    """The (n, k, d) differences φ_ij - φ_iy, and zeros at the padding."""
    assert isinstance(problem.features, Joint)
    assert problem.mask is not None
    x = problem.features.to_array()
    own = jnp.take_along_axis(x, problem.labels[:, None, None], 1)
    return jnp.where(problem.mask[..., None], x - own, 0)


def moments(differences: Array, curvature: Curvature, weights: Array) -> Array:
    """The sum over some lists. Centring the clique keeps its terms from cancelling."""
    total = curvature.clique.sum(-1, keepdims=True)
    mean = matmul((curvature.clique / jnp.where(total > 0, total, 1))[:, None], differences)
    rows = jnp.concatenate([differences, differences - mean], 1).reshape(-1, differences.shape[-1])
    shares = weights[:, None] * jnp.concatenate([curvature.star, curvature.signed * total], 1)
    return matmul(shares.ravel() * rows.T, rows)


def data_hessian(problem: FlatProblem, curvature: Curvature, weights: Array) -> Array:
    """The sum over all lists, at a cost that follows those with any curvature."""
    size, width = chunk_rows(problem), problem.features.width
    group = chunks_at_once(problem, size, 2 * problem.num_classes * width)
    order, count = curved_first(curvature, weights)
    order = jnp.pad(order, (0, size * group))

    def term(chunk: Array) -> Array:
        rows = jax.lax.dynamic_slice_in_dim(order, chunk * size, size)
        real = chunk * size + jnp.arange(size) < count
        part = jax.tree.map(lambda field: field[rows], curvature)
        shares = jnp.where(real, weights[rows], 0)
        return moments(differences(problem.take(rows)), part, shares)

    def add(step: Array, total: Array) -> Array:
        if group == 1:
            return total + term(step)
        # Leave-one-out's bound on the rounding counts on each chunk being summed by itself.
        terms = jax.lax.optimization_barrier(jax.vmap(term)(step * group + jnp.arange(group)))
        return total + terms.sum(0)

    zeros = jnp.zeros((width, width), problem.dtype)
    return jax.lax.fori_loop(0, -(-count // (size * group)), add, zeros)
