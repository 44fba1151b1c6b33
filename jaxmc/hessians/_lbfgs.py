"""The L-BFGS matrix in its compact form, whose products are a few large operations."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.indices import same_index
from jaxmc._numerics.rounding import matmul

# Pairs remembered: the most, unless they would hold more entries than this, but the least anyway.
_MOST_PAIRS, _ENTRIES, _LEAST_PAIRS = 48, 2**18, 8


class Memory(NamedTuple):
    """A ring of flat steps s, and of the changes y of the gradient, scaled so that s·y = 1."""

    moves: Array
    changes: Array
    inverse: Array
    """Of the triangular matrix of s_i·y_j for i no newer than j; zero at the unused places."""
    recorded: Array

    @classmethod
    def empty(cls, like: Array, pairs: int | None = None) -> Self:
        pairs = pairs or min(max(_ENTRIES // like.size, _LEAST_PAIRS), _MOST_PAIRS)
        ring = jnp.zeros((pairs, like.size), like.dtype)
        return cls(ring, ring, jnp.zeros((pairs, pairs), like.dtype), jnp.int32(0))

    def record(self, move: Array, change: Array, wanted: Array) -> Self:
        """Forgets the oldest pair of a full ring, and adds this one if it is wanted and usable."""
        place, product = self.recorded % len(self.moves), (move * change).sum()
        factor = jax.lax.rsqrt(product)
        wanted &= jnp.isfinite(product) & jnp.isfinite(factor)
        move, change = (jnp.where(wanted, factor * part.ravel(), 0) for part in (move, change))
        moves, changes = self.moves.at[place].set(move), self.changes.at[place].set(change)
        # The inverse of a corner of a triangular matrix is that corner of its inverse.
        here = same_index(place, jnp.arange(len(moves)))
        inverse = jnp.where(here | here[:, None], 0, self.inverse)
        column = jnp.where(here, wanted, -matmul(inverse, matmul(moves, change)))
        inverse = inverse.at[:, place].set(column)
        return type(self)(moves, changes, inverse, self.recorded + wanted)

    def kept(self, condition: Array) -> Self:
        """This memory, or an empty one."""
        inverse = jnp.where(condition, self.inverse, 0)
        return self._replace(inverse=inverse, recorded=jnp.where(condition, self.recorded, 0))

    def solve(
        self, vector: Array, precondition: Callable[[Array], Array], rescale: bool = True
    ) -> Array:
        """The inverse Hessian times a vector, starting from `precondition`, or if `rescale` from
        the multiple of it that suits the newest pair."""
        amounts = matmul(self.inverse, matmul(self.moves, vector.ravel()))
        rest = vector.ravel() - _combine(amounts, self.changes)
        if rescale:
            newest = self.changes[(self.recorded - 1) % len(self.moves)]
            pair = jnp.stack([rest, newest]).reshape(2, *vector.shape)
            solution, image = jax.vmap(precondition)(pair).reshape(2, -1)
            solution *= jnp.where(self.recorded > 0, 1 / (newest * image).sum(), 1)
        else:
            solution = precondition(rest.reshape(vector.shape)).ravel()
        amounts = matmul(amounts - matmul(self.changes, solution), self.inverse)
        return (solution + _combine(amounts, self.moves)).reshape(vector.shape)


def _combine(amounts: Array, vectors: Array) -> Array:
    """XLA is several times slower on a product with a few long vectors than on their sum."""
    if len(vectors) >= _LEAST_PAIRS:
        return matmul(amounts, vectors)
    return functools.reduce(jnp.add, (amounts[k] * vectors[k] for k in range(len(vectors))))


class Descent(NamedTuple):
    """Preconditioned L-BFGS from gradients alone, for a start that is close.

    With no pairs to remember, each step takes the length that would have been best for the last.
    """

    point: Array
    gradient: Array
    length: Array
    memory: Memory | None

    @classmethod
    def at(cls, point: Array, gradient: Array, pairs: int) -> Self:
        memory = Memory.empty(point, pairs) if pairs else None
        return cls(point, gradient, jnp.ones((), point.dtype), memory)

    def move(self, precondition: Callable[[Array], Array]) -> Array:
        """The step to try next."""
        if self.memory is None:
            return -self.length * precondition(self.gradient)
        return -self.length * self.memory.solve(self.gradient, precondition, rescale=False)

    def after(self, move: Array, gradient: Array, fresh: Array | bool = False) -> Self:
        """Given the gradient at the end of that step. One that went too far only teaches. A
        `fresh` one is taken and teaches nothing, since the last gradient was only a guess."""
        before, after = (matmul(end.ravel(), move.ravel()) for end in (self.gradient, gradient))
        taken, memory = fresh | (after <= -0.5 * before), self.memory
        best = self.length * jnp.fmin(jnp.fmax(before / (before - after), 0.1), 4)
        if memory is not None:
            memory = memory.record(move, gradient - self.gradient, ~jnp.asarray(fresh))
        return type(self)(
            jnp.where(taken, self.point + move, self.point),
            jnp.where(taken, gradient, self.gradient),
            jnp.where(fresh | (taken & (memory is not None)), 1, best),
            memory,
        )
