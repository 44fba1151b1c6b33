"""½‖W‖² beside a free intercept, as its part of a Newton step."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import norm
from jaxmc.problems import FlatProblem, FreeProblem

# Where the losses have no curvature, a step moves the intercepts by this much.
_LONGEST_STEP = 30.0


class FreeQuadratic(NamedTuple):
    """With the members of `Quadratic`. The Hessian is 1 along the idle directions of b, in which
    the gradient has no part, and has Levenberg and Marquardt's damping along the others."""

    beta: Array
    gradient: Array
    block: Array
    """(c, c): the Hessian in b."""

    @classmethod
    def at(cls, problem: FreeProblem, vector: Array, dual_vector: Array) -> Self:
        # The least keeps the Hessian invertible in this precision.
        damping = norm(dual_vector[-1]) * problem.unit / _LONGEST_STEP
        return cls.exact(problem, vector, damping + 400 * jnp.finfo(problem.dtype).eps)

    @classmethod
    def exact(cls, problem: FreeProblem, vector: Array, damping: Array | float = 0.0) -> Self:
        identity = jnp.eye(problem.num_classes, dtype=problem.dtype)
        block = jax.vmap(problem.idle)(identity) + damping * identity
        return cls(jnp.ones_like(vector[-1]), vector.at[-1].set(0), block)

    def apply(self, problem: FlatProblem, direction: Array) -> Array:
        return direction.at[-1].set(jnp.dot(self.block, direction[-1], precision="highest"))

    def less_identity(self) -> Array:
        width, classes = self.gradient.shape
        last = jnp.zeros((width, width), self.block.dtype).at[-1, -1].set(1)
        return jnp.kron(self.block - jnp.eye(classes, dtype=last.dtype), last)

    def rise(self, problem: FlatProblem, direction: Array) -> Callable[[Array], Array]:
        square = (direction[:-1] ** 2).sum()
        return lambda length: length * square
