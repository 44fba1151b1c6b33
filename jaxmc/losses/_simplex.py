"""Projection on {a >= 0, Σ a_j <= 1} without sorting, which XLA does slowly on CPUs."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.losses._base import Loss


def lower_to_one(point: Array) -> tuple[Array, Array]:
    """Shifts down any point with an entry above 1, and returns it with the shift.

    Such a point lands on the face Σ a_j = 1, where a shift changes nothing but saves digits.
    """
    top = jax.lax.stop_gradient(jnp.maximum(point.max(-1, keepdims=True), 1))
    return jnp.where(top > 1, (point - top) + 1, point), top - 1


def project_on_simplex(point: Array) -> Array:
    """(z - μ)₊ with the least feasible μ >= 0, by Newton's method, which ends within c steps."""
    point, _ = lower_to_one(point)

    def threshold(z: Array, previous: Array) -> Array:
        above = z > previous
        total = jnp.where(above, z, 0).sum(-1, keepdims=True)
        count = above.sum(-1, keepdims=True, dtype=z.dtype)
        return jnp.where(total >= 1, total - 1, 0) / jnp.maximum(count, 1)

    fixed = jax.lax.stop_gradient(point)
    zero = jnp.zeros_like(fixed[..., :1])
    _, level = jax.lax.while_loop(
        lambda levels: (levels[1] > levels[0]).any(),
        lambda levels: (levels[1], jnp.maximum(levels[1], threshold(fixed, levels[1]))),
        (zero - 1, zero),
    )
    # The last step is outside the loop so that derivatives flow through it.
    return jnp.maximum(point - threshold(point, level), 0)


class OnSimplex(Loss):
    """A loss whose A is that set."""

    def project(self, point: Array) -> Array:
        return self.clip(project_on_simplex(point))

    def clip(self, dual: Array) -> Array:
        dual = jnp.clip(dual, 0, 1)
        return dual / jnp.maximum(dual.sum(-1, keepdims=True), 1)
