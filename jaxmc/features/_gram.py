"""Features known through a kernel, for a model W = Σ_i φ(x_i) ⊗ A_i with (n, c) parameters A.

A vector is A stacked on its scores K·A, so that only `lift` touches the kernel.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxmc._numerics.pytree import register_variant
from jaxmc._numerics.rounding import (
    Product,
    bounded_matmul,
    gamma,
    is_double,
    matmul,
    norm,
    root,
    sum_products,
    underflow,
)
from jaxmc.features._base import Features
from jaxmc.kernels import Kernel, is_known

# A block should stay in a CPU's cache, but have enough rows for a fast product if memory allows.
_BLOCK_ENTRIES = 2**19
_BLOCK_ROWS = 64
_MAX_BLOCK_ENTRIES = 2**23


@register_variant
@dataclasses.dataclass(frozen=True)
class Gram(Features):
    """A Gram matrix K that is stored, or computed in blocks of rows whenever it is needed."""

    kernel: Kernel
    x: Array | None
    """None for a precomputed kernel."""
    matrix: Array | None
    norms: Array
    errors: Array
    """ε: the entries in use are within (ε_i + ε_j)·norms_i·norms_j of the exact ones."""

    implicit: ClassVar[bool] = True

    @property
    def width(self) -> int:
        return self.norms.shape[-1]

    @property
    def norm_error(self) -> Array:
        return 2 * self.errors.max() + gamma(4, self.dtype)

    def lift(self, params: Array) -> Array:
        return jnp.concatenate([params, self._times(params)])

    def lower(self, vector: Array) -> Array:
        return vector[: self.width]

    def scores(self, vector: Array) -> Array:
        return vector[self.width :]

    def inner(self, first: Array, second: Array) -> Array:
        return sum_products(self.lower(first), self.scores(second), 0)

    def combine(self, coefficients: Array, rows: Array | None = None) -> Array:
        if rows is None:
            return coefficients
        return jnp.zeros((self.width, coefficients.shape[1]), self.dtype).at[rows].add(coefficients)

    def take(self, rows: Array) -> Self:
        x, errors = None if self.x is None else self.x[rows], self.errors[rows]
        if self.matrix is None and x is not None:
            # The rounding of an entry depends on the rows that it is computed with.
            errors = jnp.maximum(errors, entry_errors(self.kernel, x, self.dtype))
        return type(self)(self.kernel, x, self.gram(rows, rows), self.norms[rows], errors)

    def gram(self, rows: Array, others: Array) -> Array:
        if self.matrix is not None:
            return self.matrix[rows[:, None], others]
        assert self.x is not None
        return self.kernel.matrix(self.x[rows], self.x[others])

    def bounded_scores(self, params: Array, rows: Array | None = None) -> Product:
        norms, errors = self.norms, self.errors
        sums = self._sums(params)
        spread = (errors[:, None] * norms[:, None] * jnp.abs(params)).sum(0).max()
        if rows is not None:
            norms, errors = norms[rows], errors[rows]
        widen = 1 + gamma(self.width + 8, self.dtype) + 2 * self.norm_error
        size = widen * norms * sums.max()
        error = errors * size + widen * norms * spread + underflow(8 * self.width, self.dtype)
        if is_double(self.dtype):
            value = self._times(params) if rows is None else matmul(self._rows(rows), params)
            return Product(value, error + gamma(self.width, self.dtype) * size, abs(value).max(1))

        def block(rows: Array) -> Product:
            return bounded_matmul(self._rows(rows), params, jnp.ones_like(self.norms), norms)

        product = self.in_blocks(block) if rows is None else block(rows)
        return product._replace(error=product.error + error)

    def bounded_combine(self, coefficients: Array) -> tuple[Array, Array]:
        return coefficients, jnp.zeros((), self.dtype)

    def bounded_lengths(self, params: Array, scores: Product | None = None) -> tuple[Array, Array]:
        scores = self.bounded_scores(params) if scores is None else scores
        # The diagonal of AᵀKA, summed a class at a time so that float32 keeps its digits.
        ones = jnp.ones_like(self.norms)
        product = jax.vmap(
            lambda a, b: bounded_matmul(a[None], b[:, None], ones, norm(a[None], 1)), 1
        )(params, scores.value)
        squares = product.value[:, 0, 0]
        error = product.error[:, 0] + (jnp.abs(params) * scores.error[:, None]).sum(0)
        error *= 1 + gamma(self.width + 8, self.dtype)
        high = jnp.sqrt(jnp.abs(squares) + error)
        # A user's matrix may carry more rounding than `errors` knows of.
        tolerance = error + float(jnp.finfo(self.dtype).eps) ** 0.5 * self._sums(params) ** 2
        slack = high - root(squares - error) + gamma(4, self.dtype) * high
        return root(squares), jnp.where(squares < -tolerance, jnp.nan, slack)

    def rough_lengths(self, params: Array, negligible: Array) -> tuple[Array, Array]:
        widen = 1 + gamma(self.width + 8, self.dtype) + self.norm_error
        sums = widen * (self._sums(params) + underflow(self.width, self.dtype))
        # A loop of at most one turn: under vmap, `cond` would copy the matrix for each lane.
        return jax.lax.while_loop(
            lambda state: state[0],
            lambda state: (jnp.array(False), state[1], self.bounded_lengths(state[1])),
            (~(norm(sums) <= negligible), params, (0 * sums, sums)),
        )[2]

    def magnitude(self, params: Array) -> Array:
        return (1 + self.norm_error) * norm(self._sums(params))

    def _sums(self, params: Array) -> Array:
        """Σ_i ‖φ(x_i)‖·|A_ij|."""
        return (self.norms[:, None] * jnp.abs(params)).sum(0)

    def _rows(self, rows: Array) -> Array:
        if self.matrix is not None:
            return self.matrix[rows]
        assert self.x is not None
        return self.kernel.matrix(self.x[rows], self.x)

    def _times(self, params: Array) -> Array:
        if self.matrix is not None:
            return matmul(self.matrix, params)
        return self.in_blocks(lambda rows: matmul(self._rows(rows), params))

    def in_blocks(self, function: Callable[[Array], Any]) -> Any:
        if self.x is None or self.matrix is not None:
            return in_blocks(function, self.width, self.width)
        return in_blocks(function, self.width, row_entries(self.kernel, self.x))


def entry_errors(kernel: Kernel, z: Array, dtype: DTypeLike) -> Array:
    """ε for entries that are computed from `z` and kept in `dtype`. Each of two rows answers for
    half of that last rounding, and of the quarter of one that underflow can add."""
    return kernel.errors(z).astype(dtype) + gamma(0.65, dtype)


def row_entries(kernel: Kernel, z: Array) -> int:
    """The numbers held at once for the kernel of one row with all of `z`."""
    return len(z) if is_known(kernel) else z.size


def in_blocks(function: Callable[[Array], Any], num_rows: int, entries: int) -> Any:
    """`function(arange(num_rows))`, a block of rows at a time, when each holds `entries`."""
    budget = min(max(_BLOCK_ENTRIES, _BLOCK_ROWS * entries), _MAX_BLOCK_ENTRIES)
    blocks = -(-num_rows // max(budget // max(entries, 1), 1))
    if blocks <= 1:
        return function(jnp.arange(num_rows))
    size = -(-num_rows // blocks)
    # Without the checkpoint, a gradient would keep every block.
    function = jax.checkpoint(function)

    def step(index: Array, results: Any) -> Any:
        start = jnp.minimum(index * size, num_rows - size)
        block_results = function(start + jnp.arange(size))
        return jax.tree.map(
            lambda a, b: jax.lax.dynamic_update_slice_in_dim(a, b, start, 0), results, block_results
        )

    shapes = jax.eval_shape(function, jnp.arange(size))
    blank = jax.tree.map(lambda a: jnp.zeros((num_rows, *a.shape[1:]), a.dtype), shapes)
    return jax.lax.fori_loop(0, blocks, step, blank)
