"""Other coordinates for the same problem, in which the intercept is as easy as any coefficient."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import bounded_matmul, matmul, norm, power_of_two_above

# It stands for the intercept -inf of a class without weight. Its square is finite in float32.
NEVER = -(2.0**60)
_UNITS = 2.0**-30, 2.0**40


def is_never(params: Array) -> Array:
    """Which classes have that intercept."""
    return params[-1] == NEVER


def with_intercept(params: Array, intercept: Array, never: Array) -> Array:
    return params.at[-1].set(jnp.where(never, NEVER, intercept))


def finite(params: Array) -> Array:
    """With 0 in place of `NEVER`."""
    return params.at[-1].set(jnp.where(is_never(params), 0, params[-1]))


class Frame(NamedTuple):
    """The rows (x, 1) become (x - shift, unit), exactly. That changes the intercept alone."""

    shift: Array
    unit: Array

    @classmethod
    def of(cls, x: Array) -> Self:
        """About each column's mean, and the length of a row. A column stays where it is if any of
        its differences would be rounded."""
        x = jax.lax.stop_gradient(x)
        spread = jnp.maximum(x.max(0) - x.min(0), abs(x[0]) * jnp.finfo(x.dtype).eps)
        grid = power_of_two_above(jnp.maximum(spread, 2.0**-60)) / 64
        shift = jnp.round((x[0] + (x - x[0]).mean(0)) / grid) * grid
        # One of these two sums is exact, and so shows any error of the difference (Dekker, 1971).
        shift = jax.lax.optimization_barrier(shift)
        moved = jax.lax.optimization_barrier(x - shift)
        shift = jnp.where(((moved + shift == x) & (x - moved == shift)).all(0), shift, 0)
        length = jnp.sqrt(((x - shift) ** 2).sum(1).mean())
        return cls(
            shift, power_of_two_above(jnp.clip(jnp.where(length > 0, length, 1) / 2, *_UNITS))
        )

    def rows(self, x: Array) -> Array:
        return jnp.concatenate([x - self.shift, jnp.full_like(x[:, :1], self.unit)], 1)

    def inward(self, params: Array) -> Array:
        """About the parameters that score these rows as `params` do the user's."""
        intercept = (params[-1] + matmul(self.shift, params[:-1])) / self.unit
        return with_intercept(params, intercept, is_never(params))

    def outward(self, params: Array) -> tuple[Array, Array]:
        """The reverse, and a bound on the rounding of each intercept."""
        factors = jnp.append(-self.shift, self.unit)[None]
        scales = power_of_two_above(jnp.maximum(abs(factors[0]), 2.0**-60))
        product = bounded_matmul(factors, finite(params), scales, norm(factors / scales, 1))
        return with_intercept(params, product.value[0], is_never(params)), 2 * product.error[0]

    def outward_change(self, change: Array) -> Array:
        """The linear map that `outward` computes."""
        return change.at[-1].set(self.unit * change[-1] - matmul(self.shift, change[:-1]))

    def stretch(self) -> Array:
        """A bound on that map's norm, but for the rounding of this line."""
        return jnp.sqrt(1 + self.unit**2 + norm(self.shift) ** 2)
