"""Anderson's acceleration of an averaged fixed-point iteration, z ← z + residual(z)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.linalg import cholesky, factor_solve
from jaxmc._numerics.rounding import matmul
from jaxmc.solvers._base import select

_MEMORY = 8
_DAMPING = 1e-6
# An extrapolated point is dropped if its squared residual is this many times the least so far.
_SETBACK = 4.0


class _State(NamedTuple):
    trial: Array
    image: Array
    """z + residual(z) at the last accepted z."""
    residual: Array
    image_changes: Array
    residual_changes: Array
    products: Array
    """The inner products of `residual_changes`."""
    known: Array
    """The accepted points since the history was last dropped."""
    size: Array
    least: Array
    first: Array
    reference: Array
    steps: Array


def fixed_point(
    residual_at: Callable[[Array], tuple[Array, Array]],
    start: Array,
    scales: Array,
    shrink: float,
    max_steps: int,
) -> Array:
    """Iterates until the norm of `scales * residual` is `shrink` times its first, and at most
    that share of the length that `residual_at` returns beside it."""

    def step(s: _State) -> _State:
        move, length = residual_at(s.trial)
        image, residual = s.trial + move, (scales * move).ravel()
        size, slot = (residual**2).sum(), s.steps % _MEMORY
        accepted = (s.known < 2) | (size <= _SETBACK * s.least)
        image_changes = s.image_changes.at[slot].set((image - s.image).ravel())
        residual_changes = s.residual_changes.at[slot].set(residual - s.residual)
        known = jnp.where(accepted, s.known + 1, 0)
        used = (slot - jnp.arange(_MEMORY)) % _MEMORY < known - 1

        # Damping by the residual keeps the weights small where the residual barely changes.
        newest = matmul(residual_changes, residual - s.residual)
        products = s.products.at[slot].set(newest).at[:, slot].set(newest)
        system = jnp.where(used & used[:, None], products, 0)
        ridge = _DAMPING * (jnp.diagonal(system) + size) + jnp.finfo(size.dtype).tiny
        targets = jnp.where(used, matmul(residual_changes, residual), 0)
        weights = jnp.nan_to_num(factor_solve(cholesky(system + jnp.diag(ridge)), targets))
        image, residual, size = select(
            accepted, (image, residual, size), (s.image, s.residual, s.size)
        )
        return _State(
            image - matmul(weights, image_changes).reshape(image.shape),
            image,
            residual,
            image_changes,
            residual_changes,
            products,
            known,
            size,
            jnp.minimum(s.least, size),
            jnp.where(s.steps == 0, size, s.first),
            jnp.where(accepted, length**2, s.reference),
            s.steps + 1,
        )

    history, zero = jnp.zeros((_MEMORY, start.size), start.dtype), jnp.zeros((), start.dtype)
    products = jnp.zeros((_MEMORY, _MEMORY), start.dtype)
    count, inf = jnp.array(0), zero + jnp.inf
    first = _State(
        start, start, history[0], history, history, products, count, inf, inf, zero, zero, count
    )

    def unsolved(s: _State) -> Array:
        return (s.size > shrink**2 * jnp.minimum(s.first, s.reference)) & (s.steps < max_steps)

    return jax.lax.while_loop(unsolved, step, first).image
