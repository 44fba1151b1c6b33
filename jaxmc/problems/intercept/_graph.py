"""How firmly a weighted graph on the classes holds them together."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import gamma, matmul, norm


def least_curvature(edges: Array, present: Array) -> Array:
    """A λ such that Σ_{j<l} edges_jl·(u_j - u_l)² >= λ‖u‖² for each u that sums to zero over the
    `present` classes, and is zero on the others, which have no edges. Only j < l is read.

    Classes are eliminated in turn, as by Grassmann, Taksar and Heyman (1985). That never subtracts,
    so a weak edge keeps its digits. LAPACK is avoided, since certificates run on several threads.
    """
    size, dtype = len(edges), edges.dtype
    index = jnp.arange(size)

    def eliminate(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        edges, paths, degrees = state
        links = jnp.where(index > k, edges[k], 0)
        degree = links.sum()
        shares = links / jnp.where(degree > 0, degree, 1)
        edges += links[:, None] * shares
        return edges, paths + shares[:, None] * paths[k], degrees.at[k].set(degree)

    start = edges, jnp.eye(size, dtype=dtype), jnp.zeros(size, dtype)
    _, paths, degrees = jax.lax.fori_loop(0, size - 1, eliminate, start)
    moving = present & (index < jnp.where(present, index, 0).max())
    spread = jnp.where(moving[:, None], paths / jnp.sqrt(degrees)[:, None], 0)
    means = spread.sum(1, keepdims=True) / jnp.maximum(present.sum(dtype=dtype), 1)
    centered = jnp.where(present, spread - means, 0)
    slack = gamma(2 * (size + 4) ** 2, dtype)
    square = norm(matmul(centered, centered.T)) + slack * norm(centered) ** 2
    least = 1 / ((1 + slack) ** 2 * (jnp.sqrt(square) + slack * norm(spread)) ** 2)
    return jnp.where(least > 0, least, 0)
