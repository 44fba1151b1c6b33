"""The block norm's part of a Newton step: its gradient W/β, its Hessian, and its slope on a line.

With u_j = W_j/‖W_j‖ and N = ‖W‖_{2,p}, the Hessian of R is

    diag((I - (2 - p)·u_j u_jᵀ)/β_j) + (2 - p)·∇R ∇Rᵀ/N².

Near p = 1 that has little curvature along u_j, and a block that should vanish is thrown through
zero. So each u_j u_jᵀ is scaled by θ_j = ⟨V_j, u_j⟩/‖∇R_j‖, which tends to 1 for any other block.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import root
from jaxmc.problems import FlatProblem
from jaxmc.regularizers._block_norm import block_norm

_MAX_THETA = 0.999


class Quadratic(NamedTuple):
    """R to second order. The last three fields are None at p = 2."""

    beta: Array
    vector: Array
    units: Array | None
    radial: Array | None
    """(2 - p)·θ_j/β_j."""
    shared: Array | None
    """√(2 - p)·‖∇R_j‖/N."""

    @classmethod
    def at(cls, problem: FlatProblem, vector: Array, dual_vector: Array) -> Self:
        """At W, with the V(a) that the losses answer it with."""
        regularizer, lengths = block_norm(problem.regularizer), problem.block_lengths(vector)
        beta = regularizer.beta(lengths)
        if problem.euclidean:
            return cls(beta, vector, None, None, None)
        excess, total = 2 - regularizer.order, regularizer.norm(lengths)
        inverse = jnp.where(lengths > 0, 1 / lengths, 0)
        units = vector * inverse
        theta = problem.features.inner(dual_vector, units) * beta * inverse
        radial = excess * jnp.clip(theta, 0, _MAX_THETA) / beta
        shared = jnp.where(total > 0, jnp.sqrt(excess) * lengths / (beta * total), 0)
        return cls(beta, vector, units, radial, shared)

    @classmethod
    def exact(cls, problem: FlatProblem, vector: Array) -> Self:
        """With θ = 1."""
        quadratic = cls.at(problem, vector, vector)
        if quadratic.radial is None:
            return quadratic
        return quadratic._replace(radial=(2 - problem.norm_order) / quadratic.beta)

    @property
    def gradient(self) -> Array:
        return self.vector if self.units is None else self.vector / self.beta

    def apply(self, problem: FlatProblem, direction: Array) -> Array:
        """The Hessian times a vector."""
        if self.units is None or self.radial is None or self.shared is None:
            return direction
        along = problem.features.inner(self.units, direction)
        pull = self.shared * (self.shared * along).sum() - self.radial * along
        return direction / self.beta + self.units * pull

    def less_identity(self) -> Array | float:
        """For explicit features, the Hessian minus I, in the layout of `_dense.py`."""
        if self.units is None or self.radial is None or self.shared is None:
            return 0.0
        units, width = self.units.T, len(self.units)
        coupling = jnp.outer(self.shared, self.shared) - jnp.diag(self.radial)
        blocks = coupling[:, None, :, None] * units[:, :, None, None] * units
        return blocks.reshape(units.size, -1) + jnp.diag(jnp.repeat(1 / self.beta - 1, width))

    def rise(self, problem: FlatProblem, direction: Array) -> Callable[[Array], Array]:
        """How far the slope of R along `direction` has risen after a step of any length."""
        inner = problem.features.inner
        squares = inner(direction, direction)
        if self.units is None:
            return lambda length: length * squares.sum()
        own, cross = inner(self.vector, self.vector), inner(self.vector, direction)

        def rise(length: Array) -> Array:
            lengths = root(own + length * (2 * cross + length * squares))
            beta = block_norm(problem.regularizer).beta(lengths)
            return (length * squares / beta + cross * (1 / beta - 1 / self.beta)).sum()

        return rise
