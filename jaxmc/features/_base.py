"""What every storage of the feature vectors φ(x_i) offers.

*Parameters* are what users see. Solvers work on *vectors*, which hold whatever makes scores and
inner products cheap. Both have a column for each class, unless the features are joint, and linear
combinations of either are taken entry by entry. Without a kernel the two are the same.
"""

import abc
from typing import ClassVar, Self

import numpy as np
from jax import Array

from jaxmc._numerics.rounding import Product


class Features(abc.ABC):
    """The rows φ(x_i). Methods named `bounded_` allow for rounding, and serve certificates."""

    implicit: ClassVar[bool] = False
    """Whether the parameters are coefficients of the rows, as with a kernel."""
    joint: ClassVar[bool] = False
    """Whether one weight vector scores all classes, so that there are no class blocks."""
    norms: Array
    """‖φ(x_i)‖, which is 0 only for a row of zeros."""

    @property
    def dtype(self) -> np.dtype:
        return self.norms.dtype

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """The rows of the parameters."""

    @property
    @abc.abstractmethod
    def norm_error(self) -> Array:
        """A bound on the relative error of every `norms**2`."""

    @property
    def extents(self) -> Array:
        """A relative error δ in each α_ij moves W by at most δ·√2·α_iy·extents_i."""
        return self.norms

    def lift(self, params: Array) -> Array:
        """The vector of some parameters."""
        return params

    def lower(self, vector: Array) -> Array:
        """The parameters of a vector."""
        return vector

    @abc.abstractmethod
    def scores(self, vector: Array) -> Array:
        """The (n, c) scores."""

    @abc.abstractmethod
    def inner(self, first: Array, second: Array) -> Array:
        """The inner product of two vectors' blocks, for each class."""

    @abc.abstractmethod
    def combine(self, coefficients: Array, rows: Array | None = None) -> Array:
        """The parameters of Σ_i φ(x_i) ⊗ coefficients_i, over all rows or the given ones."""

    def adjoint(self, coefficients: Array) -> Array:
        """The vector of the same, over all rows."""
        return self.lift(self.combine(coefficients))

    @abc.abstractmethod
    def take(self, rows: Array) -> Self:
        """The features of some rows. For a kernel, their parameters are on those rows alone."""

    @abc.abstractmethod
    def gram(self, rows: Array, others: Array) -> Array:
        """The inner products of some rows with others."""

    @abc.abstractmethod
    def bounded_scores(self, params: Array, rows: Array | None = None) -> Product:
        """The scores of all rows, or of the given ones."""

    @abc.abstractmethod
    def bounded_combine(self, coefficients: Array) -> tuple[Array, Array]:
        """`combine`, and a bound on the norm of its error."""

    @abc.abstractmethod
    def bounded_lengths(self, params: Array, scores: Product | None = None) -> tuple[Array, Array]:
        """The length of each class block, and a bound on its error. The bound is NaN if a squared
        length is clearly negative. `scores`, if known, are `bounded_scores(params)`."""

    def rough_lengths(self, params: Array, negligible: Array) -> tuple[Array, Array]:
        """`bounded_lengths`, which may add an error of norm `negligible` to save work."""
        del negligible
        return self.bounded_lengths(params)

    @abc.abstractmethod
    def magnitude(self, params: Array) -> Array:
        """Changing each parameter by a relative δ moves W by at most δ times this."""
