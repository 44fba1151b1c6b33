"""What every Hessian offers, and the conjugate gradients that invert one without storing it."""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import root

_MAX_RESTARTS = 20


class _Search(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    product: Array
    steps: Array


class Hessian(abc.ABC):
    """The Hessian of P/lam at one point, which acts on the vectors of the problem's features.

    It lives inside one trace, and is no pytree. Nothing that it gives is a bound.
    """

    max_steps: ClassVar[int] = 500
    """Of conjugate gradients."""

    @abc.abstractmethod
    def times(self, vector: Array) -> Array:
        """The product with a vector."""

    @abc.abstractmethod
    def preconditioner(self) -> Callable[[Array], Array]:
        """A cheap, symmetric and positive definite guess at the inverse."""

    @abc.abstractmethod
    def inner(self, first: Array, second: Array) -> Array:
        """The inner product in which it is symmetric."""

    def squared_size(self, residual: Array) -> Array:
        """What tolerances are measured in."""
        return self.inner(residual, residual)

    def solve(self, vector: Array, tol: Array) -> Array:
        """The inverse times a vector, to a relative residual of about `tol`."""
        return self.conjugate_gradients(vector, tol)

    def solve_closely(self, vector: Array) -> Array:
        """The same to over half of the precision's digits; NaN if not even a few are found."""
        info = jnp.finfo(vector.dtype)
        # The tolerances must not underflow, whatever the scale of the right side.
        unit = jnp.maximum(abs(vector).max(), info.tiny / info.eps)
        vector /= unit

        def within(residual: Array, exponent: float) -> Array:
            sizes = root(self.squared_size(residual)), root(self.squared_size(vector))
            return sizes[0] <= info.eps**exponent * sizes[1]

        def restart(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            solution, residual, count = state
            solution += self.solve(residual, jnp.asarray(info.eps**0.6, vector.dtype))
            return solution, vector - self.times(solution), count + 1

        solution, residual, _ = jax.lax.while_loop(
            lambda state: ~within(state[1], 0.55) & (state[2] < _MAX_RESTARTS),
            restart,
            (jnp.zeros_like(vector), vector, jnp.int32(0)),
        )
        return jnp.where(within(residual, 0.25), unit * solution, jnp.nan)

    def conjugate_gradients(self, vector: Array, tol: Array, forced: int = 0) -> Array:
        """`solve` by products alone. The first `forced` steps have length 1.

        jax.scipy.sparse.linalg.cg would compile the product twice, and run it once on zeros.
        """
        precondition, goal = self.preconditioner(), tol**2 * self.squared_size(vector)

        def step(search: _Search) -> _Search:
            preconditioned = precondition(search.residual)
            product = self.inner(search.residual, preconditioned)
            memory = jnp.where(search.steps > forced, product / search.product, 0)
            direction = preconditioned + memory * search.direction
            image = self.times(direction)
            length = jnp.where(search.steps < forced, 1, product / self.inner(direction, image))
            solution = jnp.where(length > 0, search.solution + length * direction, search.solution)
            residual = search.residual - length * image
            return _Search(solution, residual, direction, product, search.steps + 1)

        def unsolved(search: _Search) -> Array:
            large = self.squared_size(search.residual) > goal
            return (search.steps < forced) | (large & (search.steps < self.max_steps))

        zeros = jnp.zeros_like(vector)
        start = _Search(zeros, vector, zeros, jnp.ones((), vector.dtype), jnp.array(0))
        return jax.lax.while_loop(unsolved, step, start).solution
