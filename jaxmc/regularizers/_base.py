"""What every regulariser offers."""

import abc
from typing import ClassVar, NamedTuple, Self, final

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.rounding import gamma, lp_norm, underflow
from jaxmc._part import Part, optional


class Regularizer(Part):
    """A convex penalty R on the parameters, which is least at R(0) = 0.

    Methods take one array in the shape of `Solution.params`: (d, c), or (d,) for candidate lists.
    A subclass writes `value`, `conjugate`, `primal`, `prox` and `modulus`. `jaxmc.check` tests
    them; docs/regularizers.md has an example.
    """

    blockwise: ClassVar[bool] = False
    """Whether R depends only on the lengths of the columns. It can then take a kernel, for which
    its methods are given the (1, c) matrix of those lengths."""
    entrywise: ClassVar[bool] = False
    """Whether R is the sum of one function of each entry. Solvers may then give `primal` and
    `prox` any part of an array, which allows coordinate ascent."""

    @abc.abstractmethod
    def value(self, params: Array) -> Array:
        """R(W)."""

    @abc.abstractmethod
    def conjugate(self, vector: Array) -> Array:
        """R*(V), the greatest ⟨W, V⟩ - R(W). It may be +inf if the modulus is 0."""

    @abc.abstractmethod
    def primal(self, vector: Array) -> Array:
        """The W that attains R*(V). It only counts if the modulus is positive."""

    @abc.abstractmethod
    def prox(self, point: Array, step: ArrayLike) -> Array:
        """The W that minimises ½‖W - point‖² + step·R(W), for one step > 0. Newton's method
        differentiates it with `jax.jvp`."""

    @property
    @abc.abstractmethod
    def modulus(self) -> Array | float:
        """A μ >= 0 such that R rises above each tangent by at least μ/2 times the squared `norm`
        of the step. With 0 there is no leave-one-out, and a gap needs `gauge`."""

    @property
    def norm_order(self) -> Array | float:
        """The p, from 1 to 2, of the norm ‖W‖_{2,p} that the modulus holds in. A modulus for any
        such p also holds for the default, which is the Euclidean norm."""
        return 2.0

    @optional
    def gauge(self, vector: Array, error: Array) -> Array:
        """A t such that R*(U/t) = 0 for every U within the Euclidean distance `error` of V. For
        a norm R, that is a bound on the dual norm of U."""
        self.lacks("gauge")

    @optional
    def gap_bound(self, params: Array, vector: Array) -> Array:
        """A bound on R(W) + R*(V) - ⟨W, V⟩ that covers its own rounding. A form that does not
        cancel lets float32 prove more."""
        self.lacks("gap_bound")

    # These are the same for every regulariser.

    @final
    @property
    def dual_order(self) -> Array | float:
        """p*."""
        order = self.norm_order
        return jnp.inf if isinstance(order, int | float) and order == 1 else order / (order - 1)

    @final
    def norm(self, lengths: Array) -> Array:
        """‖W‖_{2,p}, from the lengths of the columns along the last axis."""
        return _norm(lengths, self.norm_order)

    @final
    def dual_norm(self, lengths: Array) -> Array:
        """‖V‖_{2,p*}, from the same."""
        return _norm(lengths, self.dual_order)


def _norm(lengths: Array, order: Array | float) -> Array:
    if isinstance(order, int | float) and order == 2:
        return jnp.sqrt((lengths * lengths).sum(-1))
    return lp_norm(lengths, order)


class FenchelGap(NamedTuple):
    """R(W) + R*(V) - ⟨W, V⟩, which is never negative."""

    computed: Array
    allowance: Array
    """For its rounding."""

    @classmethod
    def of(cls, regularizer: Regularizer, params: Array, vector: Array) -> Self:
        value, conjugate = regularizer.value(params), regularizer.conjugate(vector)
        products, dtype = params * vector, params.dtype
        size = abs(value) + abs(conjugate) + abs(products).sum()
        allowance = gamma(params.size + 64, dtype) * size + underflow(16 * params.size, dtype)
        return cls(value + conjugate - products.sum(), allowance)
