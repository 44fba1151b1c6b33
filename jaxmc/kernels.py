"""Kernels for `make_problem`. Each is a pytree, and can be called on two rows."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, Self, final

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc import _inputs
from jaxmc._numerics import rounding
from jaxmc._numerics.rounding import matmul
from jaxmc._part import Part, validated

__all__ = ["RBF", "Kernel", "Linear", "Polynomial", "Precomputed", "WithIntercept"]


class Kernel(Part):
    """A positive semidefinite function of two rows.

    A subclass writes `matrix` and `errors`; docs/extending.md has an example.
    """

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Array:
        """K(x, z) for two rows."""
        dtype = jnp.result_type(jnp.asarray(x), jnp.asarray(z), float)
        return self.matrix(jnp.asarray(x, dtype)[None], jnp.asarray(z, dtype)[None])[0, 0]

    @abc.abstractmethod
    def matrix(self, x: Array, z: Array) -> Array:
        """K(x_i, z_j) for all pairs of rows."""

    @abc.abstractmethod
    def errors(self, z: Array) -> Array:
        """ε, such that `matrix` of rows of z with z is within (ε_i + ε_j)·√(K_ii·K_jj)."""

    def diagonal(self, x: Array) -> Array:
        """K(x_i, x_i) for each row."""
        return jax.vmap(self)(x, x)

    @final
    @property
    def base(self) -> "Kernel":
        """The kernel without any intercept."""
        return self.kernel.base if type(self) is WithIntercept else self


def _each_row(error: Array, z: Array) -> Array:
    return jnp.full(len(z), error, z.dtype)


@dataclasses.dataclass(frozen=True)
class Linear(Kernel):
    """x·z: the linear model, written in the rows' coefficients."""

    name: ClassVar[str] = "linear"

    def matrix(self, x: Array, z: Array) -> Array:
        return matmul(x, z.T)

    def errors(self, z: Array) -> Array:
        return _each_row(rounding.gamma(z.shape[1], z.dtype) / 2, z)


@dataclasses.dataclass(frozen=True)
class RBF(Kernel):
    """exp(-gamma·‖x - z‖²).

    >>> round(float(RBF(0.5)([0, 0], [1, 1])), 4)
    0.3679
    """

    gamma: ArrayLike

    name: ClassVar[str] = "rbf"

    def matrix(self, x: Array, z: Array) -> Array:
        # Far from the origin, the expansion of the square would cancel.
        center = z.mean(0)
        x, z = x - center, z - center
        squares = (x * x).sum(1, keepdims=True) + (z * z).sum(1) - 2 * matmul(x, z.T)
        return jnp.exp(-jnp.maximum(squares, 0) * self.gamma)

    def errors(self, z: Array) -> Array:
        exponents = ((z - z.mean(0)) ** 2).sum(1) * self.gamma
        flushed = rounding.underflow(8 * z.shape[1], z.dtype) * self.gamma
        return rounding.gamma(2 * z.shape[1] + 16, z.dtype) * (exponents + 0.25) + flushed

    def validated(self, dtype: DTypeLike) -> Self:
        gamma = _inputs.as_scalar(self.gamma, "the kernel's gamma", dtype)
        return Part.validated(dataclasses.replace(self, gamma=gamma), dtype)


@dataclasses.dataclass(frozen=True)
class Polynomial(Kernel):
    """(gamma·x·z + coef0)^degree, for a whole degree and coef0 >= 0."""

    degree: int = dataclasses.field(default=3, metadata={"static": True})
    gamma: ArrayLike = 1.0
    coef0: ArrayLike = 1.0

    name: ClassVar[str] = "polynomial"

    def matrix(self, x: Array, z: Array) -> Array:
        # Scaling the product instead would magnify what underflows in it.
        scale = jnp.sqrt(jnp.asarray(self.gamma, x.dtype))
        return (matmul(x * scale, (z * scale).T) + self.coef0) ** self.degree

    def errors(self, z: Array) -> Array:
        return _each_row(rounding.gamma(self.degree * (z.shape[1] + 6), z.dtype) / 2, z)

    def validated(self, dtype: DTypeLike) -> Self:
        degree = _inputs.as_scalar(self.degree, "the kernel's degree", float)
        if _inputs.is_traced(degree) or degree % 1 or degree > 1000:
            raise ValueError(
                f"the kernel's degree must be a whole number from 1 to 1000, but got {self.degree}"
            )
        gamma = _inputs.as_scalar(self.gamma, "the kernel's gamma", dtype)
        coef0 = _inputs.as_scalar(self.coef0, "the kernel's coef0", dtype, positive=False)
        rule = "non-negative, or the kernel is not positive semidefinite"
        _inputs.require(coef0 >= 0, "the kernel's coef0", rule, coef0)
        checked = dataclasses.replace(self, degree=int(degree), gamma=gamma, coef0=coef0)
        return Part.validated(checked, dtype)


@dataclasses.dataclass(frozen=True)
class Precomputed(Kernel):
    """Each row of `x` holds the kernel's values against all training rows, in their order."""

    name: ClassVar[str] = "precomputed"

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Array:
        raise TypeError("a precomputed kernel is not a function of two rows")

    def matrix(self, x: Array, z: Array) -> Array:
        return x

    def errors(self, z: Array) -> Array:
        return jnp.zeros(len(z), z.dtype)


@dataclasses.dataclass(frozen=True)
class WithIntercept(Kernel):
    """K + 1, which adds a constant feature of 1 to those of a kernel or a function."""

    kernel: Kernel

    name: ClassVar[str] = "with_intercept"

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Array:
        return self.kernel(x, z) + 1

    def matrix(self, x: Array, z: Array) -> Array:
        return self.kernel.matrix(x, z) + 1

    def errors(self, z: Array) -> Array:
        return self.kernel.errors(z) + rounding.gamma(0.65, z.dtype)

    def validated(self, dtype: DTypeLike) -> Self:
        return dataclasses.replace(self, kernel=as_kernel(self.kernel, dtype))


@dataclasses.dataclass(frozen=True)
class FromFunction(Kernel):
    """A user's function. Its rounding is assumed to be that of a sum over the features."""

    function: Callable[[Array, Array], ArrayLike]

    name: ClassVar[str] = "function"

    def matrix(self, x: Array, z: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            values = jax.vmap(jax.vmap(self.function, (None, 0)), (0, None))(x, z)
        if (shape := jnp.shape(values)[2:]) != ():
            raise ValueError(f"kernel must return one number for two rows, but gave shape {shape}")
        return jnp.asarray(values, x.dtype)

    def errors(self, z: Array) -> Array:
        return _each_row(rounding.gamma(z.shape[1] + 16, z.dtype) / 2, z)


def as_kernel(kernel: object, dtype: DTypeLike) -> Kernel:
    """A validated kernel, from one of these objects or a function of two rows."""
    if isinstance(kernel, Kernel):
        return validated(kernel, dtype)
    if isinstance(kernel, type) or not callable(kernel):
        raise ValueError(
            "kernel must be an object such as jaxmc.kernels.RBF(0.1), or a function of two rows, "
            f"but got {kernel!r}"
        )
    return FromFunction(kernel)


def is_known(kernel: Kernel) -> bool:
    """Whether it is positive semidefinite by a formula of jaxmc's, which ignores columns of 0."""
    return type(kernel.base) in (Linear, RBF, Polynomial)


BY_NAME: dict[str, type[Kernel]] = {k.name: k for k in (Linear, RBF, Polynomial, Precomputed)}
