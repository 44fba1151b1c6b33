"""Zhang's general loss ψ(Σ φ), from two functions of the user's. Derivatives are automatic."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc._numerics.rounding import gamma, underflow
from jaxmc.losses._base import Curvature, Loss

_Map = Callable[[Array], Array]


def _slope(function: _Map) -> _Map:
    """The derivative of a function that acts entry by entry."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


@dataclasses.dataclass(frozen=True)
class Composite(Loss):
    """ψ(Σ_j φ(t_j)) over the rivals, with t_j = f_y - f_j + 1 - Δ_j: Zhang (2004), section 1.

    `psi` and `phi` map a number to a number, in `jax.numpy`. ψ must be increasing, and the whole
    convex and continuously differentiable in the scores. That cannot be checked in general; a
    solver that sees it fail stops with the status `NOT_CONVEX`. A row without rivals has no loss.

    >>> loss = Composite(jnp.log1p, lambda t: jnp.exp(-t))
    >>> round(float(loss(jnp.array([3.0, 3.0]), 0)), 4)
    0.6931
    """

    psi: _Map
    phi: _Map

    name: ClassVar[str] = "composite"
    smooth: ClassVar[bool] = True

    def _inner(self, violations: Array) -> Array:
        return jnp.vectorize(self.phi)(1 - violations).astype(violations.dtype)

    def _outer(self, total: Array) -> Array:
        return jnp.vectorize(self.psi)(total).astype(total.dtype)

    def _on_rivals(self, function: _Map, violations: Array) -> Array:
        absent = violations == -jnp.inf
        return jnp.where(absent, 0, function(jnp.where(absent, 0, violations)))

    def _of_sum(self, function: _Map, terms: Array, violations: Array) -> Array:
        alone = (violations == -jnp.inf).all(-1, keepdims=True)
        return jnp.where(alone, 0, function(jnp.where(alone, 1, terms.sum(-1, keepdims=True))))

    def _parts(self, violations: Array, order: int) -> tuple[Array, Array]:
        """That derivative of ψ, and of each φ(1 - v_j)."""
        outer: _Map = self._outer
        inner: _Map = self._inner
        for _ in range(order):
            outer, inner = _slope(outer), _slope(inner)
        terms = self._on_rivals(self._inner, violations)
        return self._of_sum(outer, terms, violations), self._on_rivals(inner, violations)

    def value(self, violations: Array) -> Array:
        """ψ(Σ_j φ(1 - v_j))."""
        return self._parts(violations, 0)[0][..., 0]

    def maximizer(self, violations: Array) -> Array:
        """The gradient."""
        outer, inner = self._parts(violations, 1)
        return jnp.where(inner == 0, 0, outer * inner)

    def input_roundings(self, num_classes: int) -> int:
        return 4

    def curvature(self, dual: Array, point: Array, step: ArrayLike) -> Curvature:
        (outer, inner), (outer_2, inner_2) = self._parts(point, 1), self._parts(point, 2)
        vector = jnp.where(inner == 0, 0, jnp.sqrt(jnp.abs(outer_2)) * inner)
        diagonal = jnp.where(inner_2 == 0, 0, outer * inner_2)
        return Curvature.of(diagonal, vector, jnp.where(outer_2 > 0, -1, 1).astype(dual.dtype))

    def maximizer_error(self, violations: Array, dual: Array, error: Array) -> Array:
        # Each derivative is taken to be monotone over a rounding error, so its range is known
        # from the ends. A kink in that range shows as a large error.
        rounding = gamma(violations.shape[-1] + 16, dual.dtype)
        ends = violations + error[..., None], violations - error[..., None]
        outer, inner = self._parts(violations, 1)
        inner_error = jnp.maximum(
            *(abs(self._on_rivals(_slope(self._inner), end) - inner) for end in ends)
        )
        terms = self._on_rivals(self._inner, violations)
        shift = (abs(inner) + inner_error) * error[..., None] + rounding * abs(terms)
        # fmax, because a sum near the end of ψ's domain may step outside it.
        outer_error = jnp.fmax(
            *(
                abs(self._of_sum(_slope(self._outer), terms + side * shift, violations) - outer)
                for side in (1, -1)
            )
        )
        size = abs(inner) + inner_error
        errors = abs(outer) * inner_error + (outer_error + rounding * abs(outer)) * size
        return 2 * jnp.where(size == 0, 0, errors).sum(-1) + underflow(dual.shape[-1], dual.dtype)

    def value_error(self, violations: Array, error: Array) -> Array:
        moves = jnp.where(violations == -jnp.inf, 0, error[..., None])
        ends = violations + moves, violations - moves
        terms = jnp.maximum(*(self._on_rivals(self._inner, end) for end in ends))
        value, highest = (
            self.value(violations),
            self._of_sum(self._outer, terms, violations)[..., 0],
        )
        slope = abs(self.maximizer(violations)).sum(-1)
        fall = jnp.where(slope == 0, 0, slope * error)
        rounding = gamma(4 * violations.shape[-1] + 32, violations.dtype)
        return jnp.maximum(highest - value, fall) + rounding * (abs(highest) + abs(value) + fall)

    def looks_convex(self, violations: Array, dual: Array) -> Array:
        falls = self._parts(violations, 1)[0][..., 0] < 0
        return super().looks_convex(violations, dual) & ~falls

    def validated(self, dtype: DTypeLike) -> Self:
        for name, function in (("psi", self.psi), ("phi", self.phi)):
            try:
                shape = jax.eval_shape(function, jax.ShapeDtypeStruct((), dtype)).shape
            except (TypeError, AttributeError) as error:
                raise ValueError(
                    f"Composite's {name} must be a function of one number, written with "
                    f"jax.numpy: {error}"
                ) from error
            if shape:
                raise ValueError(f"Composite's {name} must return one number, not shape {shape}")
        return self
