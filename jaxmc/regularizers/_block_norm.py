"""R(W) = ½‖W‖²_{2,p}, for the ℓp norm of the lengths ‖W_j‖ of the class blocks.

R is the least of ½ Σ_j ‖W_j‖²/β_j over ‖β‖_{p/(2-p)} <= 1, and its conjugate ½‖V‖²_{2,p*} is the
greatest of ½ Σ_j β_j‖V_j‖²: Lei et al. (2015), eq. 8 and Lemma C.1.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc import _inputs
from jaxmc._numerics.rounding import lp_norm, power, root
from jaxmc.regularizers._base import Regularizer


@dataclasses.dataclass(frozen=True)
class BlockNorm(Regularizer):
    """R(W) = ½‖W‖²_{2,p} for p = `order`, from 1 to 2. Those below 2 share one compilation."""

    order: Array | float = 2.0

    name: ClassVar[str] = "block_norm"
    blockwise: ClassVar[bool] = True

    def validated(self, dtype: DTypeLike) -> Any:
        order = _inputs.as_scalar(self.order, "norm_order", dtype, positive=False)
        valid = (order >= 1) & (order <= 2)
        _inputs.require(valid, "norm_order", "from 1 to 2", self.order)
        if _inputs.is_traced(order):
            order = jnp.where(valid, order, jnp.nan)
        elif order == 2 and has_beta_form(self):
            return Euclidean()
        return dataclasses.replace(super().validated(dtype), order=jax.device_put(order))

    @property
    def norm_order(self) -> Array | float:
        return self.order

    @property
    def modulus(self) -> Array | float:
        return self.order - 1

    def value(self, params: Array) -> Array:
        return self.norm(_lengths(params)) ** 2 / 2

    def conjugate(self, vector: Array) -> Array:
        return self.dual_norm(_lengths(vector)) ** 2 / 2

    def primal(self, vector: Array) -> Array:
        """Theorem 12."""
        return vector * _shares(_lengths(vector), self.dual_order) ** (self.dual_order - 2)

    def prox(self, point: Array, step: ArrayLike) -> Array:
        """Each length w solves w + step·N^(2-p)·w^(p-1) = that of the point, and N = ‖w‖_p."""
        order, lengths = self.order, _lengths(point)

        def shares(total: Array) -> Array:
            pull = step * power(total, 2 - order)
            return _bisect(lambda w: w + pull * power(w, order - 1) - lengths, lengths)

        whole = self.norm(lengths)
        total = whole * _bisect(lambda total: total - self.norm(lengths * shares(total)), whole)
        return point * shares(total)

    def beta(self, lengths: Array) -> Array:
        """The β that attains R(W): Proposition 16. It is kept above 0, from which no update could
        bring it back, and is uniform at W = 0."""
        return _shares(lengths, self.order) ** (2 - self.order)


@dataclasses.dataclass(frozen=True)
class Euclidean(BlockNorm):
    """p = 2, where β = 1."""

    order: ClassVar[float] = 2.0  # type: ignore[misc]
    name: ClassVar[str] = BlockNorm.name
    entrywise: ClassVar[bool] = True

    def value(self, params: Array) -> Array:
        return (params * params).sum() / 2

    def conjugate(self, vector: Array) -> Array:
        return self.value(vector)

    def primal(self, vector: Array) -> Array:
        return vector

    def prox(self, point: Array, step: ArrayLike) -> Array:
        return point / (1 + step)

    def beta(self, lengths: Array) -> Array:
        return jnp.ones(lengths.shape, lengths.dtype)


def has_beta_form(regularizer: Regularizer) -> bool:
    """Whether this is the block norm itself. A subclass may be any other function."""
    return type(regularizer) in (BlockNorm, Euclidean)


def block_norm(regularizer: Regularizer) -> BlockNorm:
    """A regulariser that is known to be the block norm."""
    assert isinstance(regularizer, BlockNorm)
    return regularizer


def _lengths(params: Array) -> Array:
    return root((params * params).sum(0))


def _shares(lengths: Array, order: Array | float) -> Array:
    """Positive numbers of norm 1, in proportion to `lengths` up to rounding."""
    top = lengths.max()
    ratios = jnp.where(top == 0, 1, lengths / jnp.where(top == 0, 1, top))
    ratios = jnp.clip(ratios, jnp.finfo(lengths.dtype).eps, 1)
    return ratios / lp_norm(ratios, order)


def _bisect(rising: Callable[[Array], Array], high: Array) -> Array:
    """The share of `high` at which each function reaches 0, from below."""

    def halve(low: Array, width: Array) -> tuple[Array, None]:
        return jnp.where(rising((low + width) * high) <= 0, low + width, low), None

    widths = 0.5 ** jnp.arange(1, jnp.finfo(high.dtype).nmant + 12, dtype=high.dtype)
    return jax.lax.scan(halve, jnp.zeros_like(high), widths)[0]
