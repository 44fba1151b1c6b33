"""Any regulariser's part of a Newton step, from its prox alone. R gives way to the smooth function

    min over Z of [R(Z) + ⟨y, W - Z⟩ + (σ/2)‖W - Z‖²] + (ρ/2)‖W - center‖²,

whose Z is prox(W + y/σ, 1/σ). Once W nearly minimises the objective with it, y becomes the
subgradient of R at Z, and W the centre. That is the proximal method of multipliers (Rockafellar,
1976), which ends at R's own optimum. Z has the exact zeros.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import root
from jaxmc.problems import FlatProblem

_GROWTH = 3.0
# σ stays as it is while each round divides ‖W - Z‖ by this much.
_PACE = 4.0
# The first μ + ρ, for rows of length 1.
_FIRST_CONVEXITY = 0.1


class Splitting(NamedTuple):
    """The numbers of that function."""

    multiplier: Array
    """y."""
    center: Array
    stiffness: Array
    """σ."""
    convexity: Array
    """μ + ρ, unless the modulus μ alone is more."""
    distance: Array
    """‖W - Z‖ after the last round."""

    @classmethod
    def start(cls, problem: FlatProblem, vector: Array, dual: Array) -> Self:
        # Scores are of the order of 1, and so are the slopes of the usual penalties.
        size = problem.features.norms.mean()
        size = jnp.where(size > 0, size, 1)
        stiffness = jnp.maximum(size, problem.regularizer.modulus)
        return cls(
            problem.dual_vector(dual), vector, stiffness, _FIRST_CONVEXITY * size, size * jnp.inf
        )

    def damping(self, problem: FlatProblem) -> Array:
        """ρ, which at its least keeps the Hessian invertible in this precision."""
        least = jnp.finfo(problem.dtype).eps * (400 + 8 * self.stiffness)
        return jnp.maximum(jnp.maximum(self.convexity, least) - problem.regularizer.modulus, 0)

    def split(self, problem: FlatProblem, vector: Array) -> Array:
        """Z."""
        step = 1 / self.stiffness
        point = vector + step * self.multiplier
        return problem.mapped(lambda point: problem.regularizer.prox(point, step), point)

    def progress(self, problem: FlatProblem, vector: Array) -> Array:
        """The squared length of this round's step, in the method's own metric."""
        apart = _square(problem, vector - self.split(problem, vector))
        moved = _square(problem, vector - self.center)
        return self.stiffness * apart + self.damping(problem) * moved

    def moved(self, problem: FlatProblem, vector: Array) -> Self:
        """For the next round."""
        apart, eps = vector - self.split(problem, vector), jnp.finfo(problem.dtype).eps
        multiplier, distance = (
            self.multiplier + self.stiffness * apart,
            root(_square(problem, apart)),
        )
        # y carries the rounding of W, times σ.
        limit = 0.1 * root(_square(problem, multiplier) / (eps * _square(problem, vector)))
        grows = (_PACE * distance > self.distance) & (_GROWTH * self.stiffness < limit)
        stiffness = jnp.where(grows, _GROWTH * self.stiffness, self.stiffness)
        return type(self)(multiplier, vector, stiffness, self.convexity / _GROWTH, distance)


class Envelope:
    """That function to second order at W, with the members of `Quadratic`."""

    def __init__(self, problem: FlatProblem, splitting: Splitting, vector: Array) -> None:
        self._splitting, self._vector = splitting, vector
        self._stiffness, self._damping = splitting.stiffness, splitting.damping(problem)
        self._split, self._jacobian = jax.linearize(lambda w: splitting.split(problem, w), vector)
        self.gradient = splitting.multiplier + self._stiffness * (vector - self._split)
        self.gradient += self._damping * (vector - splitting.center)

        # The share of a move away from zero that Z follows stands in for the Jacobian's diagonal.
        point = vector + splitting.multiplier / self._stiffness
        if problem.features.implicit:
            kept = problem.block_lengths(self._split) / problem.block_lengths(point)
        else:
            outward = jnp.where(point == 0, 1, point)
            kept = self._jacobian(outward) / outward
        kept = jnp.clip(jnp.nan_to_num(kept), 0, 1)
        self.beta = 1 / (self._stiffness * (1 - kept) + self._damping)
        self._is_diagonal = problem.penalized.regularizer.entrywise

    def apply(self, problem: FlatProblem | None, direction: Array) -> Array:
        """The Hessian times a vector."""
        if self._is_diagonal:
            return direction / self.beta
        # A prox that takes the root of a block of zeros has no derivative there, and is flat.
        followed = jnp.nan_to_num(self._jacobian(direction))
        return self._stiffness * (direction - followed) + self._damping * direction

    def less_identity(self) -> Array:
        """For explicit features, the Hessian minus I, as a matrix on `params.T.ravel()`."""
        if self._is_diagonal:
            return jnp.diag(1 / self.beta.T.ravel() - 1)
        units, shape = jnp.eye(self._vector.size, dtype=self._vector.dtype), self._vector.T.shape
        return (
            jax.vmap(lambda unit: self.apply(None, unit.reshape(shape).T).T.ravel())(units) - units
        )

    def rise(self, problem: FlatProblem, direction: Array) -> Callable[[Array], Array]:
        """How far the slope along `direction` has risen after a step of any length."""

        def rise(length: Array) -> Array:
            step = length * direction
            followed = self._splitting.split(problem, self._vector + step) - self._split
            change = self._stiffness * (step - followed) + self._damping * step
            return problem.features.inner(change, direction).sum()

        return rise


def _square(problem: FlatProblem, vector: Array) -> Array:
    return problem.features.inner(vector, vector).sum()
