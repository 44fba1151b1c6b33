"""The scalar equations inside proximal maps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_MAX_STEPS = 100


class _Search(NamedTuple):
    point: Array
    low: Array
    high: Array
    last_move: Array
    moving: Array
    steps: Array


def find_root(
    equation: Callable[[Array], tuple[Array, Array]],
    low: Array,
    high: Array,
    start: Array,
    unit: float = 0,
) -> Array:
    """The zero in [low, high] of each increasing function, given with its slope.

    Newton's method, which bisects instead when a step leaves the bracket or swings back too far.
    It ends within a few roundings of `unit` plus the root's size.
    The result carries no derivative: `last_step` adds it.
    """
    tol = 4 * jnp.finfo(start.dtype).eps

    def step(s: _Search) -> _Search:
        value, slope = jax.lax.stop_gradient(equation(s.point))
        low, high = jnp.where(value <= 0, s.point, s.low), jnp.where(value >= 0, s.point, s.high)
        move = -value / slope
        swings = (move * s.last_move < 0) & (2 * jnp.abs(move) > jnp.abs(s.last_move))
        inside = (s.point + move >= low) & (s.point + move <= high)
        move = jnp.where(inside & ~swings, move, (low + high) / 2 - s.point)
        moving = s.moving & (jnp.abs(move) > tol * (unit + jnp.abs(s.point)))
        return _Search(s.point + jnp.where(moving, move, 0), low, high, move, moving, s.steps + 1)

    start, low, high = jax.lax.stop_gradient((start, low, high))
    first = _Search(start, low, high, 0 * start, jnp.ones(start.shape, bool), jnp.array(0))
    return jax.lax.while_loop(lambda s: s.moving.any() & (s.steps < _MAX_STEPS), step, first).point


def last_step(root: Array, value: Array, slope: Array) -> Array:
    """`root`, with the derivative that the implicit function theorem gives it."""
    return root - (value - jax.lax.stop_gradient(value)) / jax.lax.stop_gradient(slope)
