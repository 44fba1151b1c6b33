"""R(W) = ½‖W‖²_{2,p}, as a function of the lengths ‖W_j‖ of the class blocks.

R is the least of ½ Σ_j ‖W_j‖²/β_j over ‖β‖_{p/(2-p)} <= 1, and its conjugate ½‖V‖²_{2,p*} is the
greatest of ½ Σ_j β_j‖V_j‖²: Lei et al. (2015), eq. 8 and Lemma C.1.
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.pytree import register_variant
from jaxmc._numerics.rounding import lp_norm, root


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Euclidean:
    """p = 2, where β = 1."""

    order: ClassVar[float] = 2.0
    dual_order: ClassVar[float] = 2.0
    modulus: ClassVar[float] = 1.0

    def value(self, squares: Array) -> Array:
        return squares.sum() / 2

    def conjugate(self, squares: Array) -> Array:
        return squares.sum() / 2

    def norm(self, lengths: Array) -> Array:
        return jnp.sqrt((lengths * lengths).sum(-1))

    def dual_norm(self, lengths: Array) -> Array:
        return self.norm(lengths)

    def beta(self, lengths: Array) -> Array:
        return jnp.ones(lengths.shape, lengths.dtype)

    def dual_beta(self, lengths: Array) -> Array:
        return self.beta(lengths)


@register_variant
@dataclasses.dataclass(frozen=True)
class BlockNorm:
    """Any p from 1 to 2, which all share one compilation."""

    order: Array

    @property
    def modulus(self) -> Array:
        """R is this strongly convex for its own norm."""
        return self.order - 1

    @property
    def dual_order(self) -> Array:
        """p*."""
        return self.order / self.modulus

    def value(self, squares: Array) -> Array:
        """R, from the squared lengths. Its gradient at a zero block is 0."""
        return self.norm(root(squares)) ** 2 / 2

    def conjugate(self, squares: Array) -> Array:
        """½‖V‖²_{2,p*}, from the squared lengths."""
        return self.dual_norm(root(squares)) ** 2 / 2

    def norm(self, lengths: Array) -> Array:
        return lp_norm(lengths, self.order)

    def dual_norm(self, lengths: Array) -> Array:
        return lp_norm(lengths, self.dual_order)

    def beta(self, lengths: Array) -> Array:
        """The β that attains R(W): Proposition 16. It is kept above 0, from which no update could
        bring it back, and is uniform at W = 0."""
        return _shares(lengths, self.order) ** (2 - self.order)

    def dual_beta(self, lengths: Array) -> Array:
        """The β that attains the conjugate at V, for p > 1: Theorem 12."""
        return _shares(lengths, self.dual_order) ** (self.dual_order - 2)


Regularizer = Euclidean | BlockNorm


def _shares(lengths: Array, order: Array) -> Array:
    """Positive numbers of norm 1, in proportion to `lengths` up to rounding."""
    top = lengths.max()
    ratios = jnp.where(top == 0, 1, lengths / jnp.where(top == 0, 1, top))
    ratios = jnp.clip(ratios, jnp.finfo(lengths.dtype).eps, 1)
    return ratios / lp_norm(ratios, order)
