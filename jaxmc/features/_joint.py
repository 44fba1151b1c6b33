"""Joint features φ_ij of n lists of k candidates, for one weight vector of shape (d,).

A list is what the other storages call a row, a place in it is a class, and the weights are a single
block. docs/candidates.md derives what differs.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxmc._numerics import serial
from jaxmc._numerics.pytree import register_variant
from jaxmc._numerics.rounding import Product, gamma, matmul, norm, sum_products, underflow
from jaxmc.features import _diameters
from jaxmc.features._dense import Dense
from jaxmc.features._explicit import Explicit, Read, as_is
from jaxmc.features._sparse import Sparse


class Terms(NamedTuple):
    """Each list's own term V_i = Σ_j α_ij φ_ij of the weights."""

    scores: Array
    """(n, k): the list's scores under V_i."""
    score_error: Array
    """A bound on the error of each."""
    length: Array
    """An upper bound on ‖V_i‖."""
    length_error: Array
    """How far above it that may be."""


@register_variant
@dataclasses.dataclass(frozen=True)
class Joint(Explicit):
    """The candidates of all lists as the rows of one matrix, with zeros for the padding."""

    flat: Dense | Sparse
    norms: Array
    """M_i/√2, for the largest distance M_i between two candidates. With class blocks, ‖x_i‖."""
    local: Sparse | None = None
    """Sparse rows again, with columns that no two lists share. `take` drops them."""
    owners: Array | None = None
    """The list of each of those columns."""

    joint: ClassVar[bool] = True

    @classmethod
    def of_dense(cls, rows: Array, mask: Array) -> Self:
        """From (n·k, d) rows."""
        lists = jax.lax.stop_gradient(rows).reshape(*mask.shape, -1)
        return cls(Dense.of(rows), _diameters.of_dense(lists, mask) / 2**0.5)

    @classmethod
    def of_sparse(cls, rows: Any, mask: np.ndarray) -> Self:
        """From a canonical CSR matrix of n·k rows without stored zeros."""
        lists = np.repeat(np.arange(mask.size) // mask.shape[1], np.diff(rows.indptr))
        keys, columns = np.unique(lists * rows.shape[1] + rows.indices, return_inverse=True)
        shape = mask.size, len(keys) + 1
        apart = scipy.sparse.csr_array((rows.data, columns, rows.indptr), shape)
        norms = _diameters.of_sparse(apart, mask) / 2**0.5
        with np.errstate(over="ignore"):
            least = underflow(1, rows.dtype) ** 0.5
            norms = np.where(norms == 0, 0, norms + least).astype(rows.dtype)
        flat, local = Sparse.of(rows), Sparse.of(apart)
        shared = flat.matrix._replace(columns=local.matrix.columns)
        # As many columns as stored entries, so that those alone decide on a new compilation.
        size = len(shared.values)
        owners = np.pad(keys // rows.shape[1], (0, size - len(keys))).astype(np.int32)
        local = Sparse(shared, flat.norms, size)
        return cls(flat, jax.device_put(norms), local, jax.device_put(owners))

    @property
    def length(self) -> int:
        """k."""
        return len(self.flat.norms) // len(self.norms)

    @property
    def width(self) -> int:
        return self.flat.width

    @property
    def norm_error(self) -> Array:
        if isinstance(self.flat, Dense):
            return gamma(4 * self.width + 40, self.dtype)
        return gamma(8, self.dtype) + (4 * self.width + 40) * float(np.finfo(float).eps)

    @property
    def extents(self) -> Array:
        return 2**0.5 * self._by_list(self.flat.norms).max(1)

    def _by_list(self, values: Array) -> Array:
        return values.reshape(-1, self.length)

    def places(self, rows: Array) -> Array:
        """The rows of `flat` that hold these lists."""
        return (rows[:, None] * self.length + jnp.arange(self.length, dtype=rows.dtype)).ravel()

    def scores(self, vector: Array) -> Array:
        return self._by_list(self.flat.scores(vector[:, None]))

    def inner(self, first: Array, second: Array) -> Array:
        return (first * second).sum(keepdims=True)

    def combine(self, coefficients: Array, rows: Array | None = None) -> Array:
        places = None if rows is None else self.places(rows)
        return self.flat.combine(coefficients.reshape(-1, 1), places)[:, 0]

    def take(self, rows: Array) -> Self:
        return type(self)(self.flat.take(self.places(rows)), self.norms[rows])

    def gram(self, rows: Array, others: Array) -> Array:
        raise TypeError("lists have no inner products: their candidates, in `flat`, do")

    def to_array(self) -> Array:
        """The (n, k, d) features."""
        flat = self.flat
        x = (
            flat.x
            if isinstance(flat, Dense)
            else flat.scores(jnp.eye(flat.width, dtype=self.dtype))
        )
        return x.reshape(-1, self.length, self.width)

    def bounded_scores(self, params: Array, rows: Array | None = None) -> Product:
        places = None if rows is None else self.places(rows)
        value, error, size = map(self._by_list, self.flat.bounded_scores(params[:, None], places))
        return Product(value, error.max(1), size.max(1))

    def bounded_combine(self, coefficients: Array) -> tuple[Array, Array]:
        value, error = self.flat.bounded_combine(coefficients.reshape(-1, 1))
        return value[:, 0], error

    def bounded_terms(self, coefficients: Array) -> Terms:
        """The terms of (n, k) coefficients."""
        if self.local is None:
            x = self.to_array()
            vectors = matmul(coefficients[:, None], x)[:, 0]
            scores, lengths = matmul(x, vectors[..., None])[..., 0], norm(vectors, 1)
            count: Array | int = self.width
        else:
            assert self.owners is not None
            vectors = self.local.combine(coefficients.reshape(-1, 1))
            scores = self._by_list(self.local.scores(vectors))
            squares = jax.ops.segment_sum(vectors[:, 0] ** 2, self.owners, len(self.norms))
            count = self._by_list(self.local.entries()).sum(1)
            lengths = jnp.sqrt(squares + underflow(self.width, self.dtype))
        flushed = 4 * underflow(self.width * self.length, self.dtype) ** 0.5
        sizes = (1 + self.flat.norm_error) * self._by_list(self.flat.norms)
        error = gamma(2 * self.length + 4, self.dtype) * sum_products(abs(coefficients), sizes)
        error += gamma(2 * count + 8, self.dtype) * lengths + flushed
        idle = ~coefficients.any(1)
        fields = sizes.max(1) * error + flushed**2, lengths + error, 2 * error
        return Terms(scores, *(jnp.where(idle, 0, field) for field in fields))

    def column_squares(self, weights: Array) -> Array:
        """For a weight on each candidate."""
        return self.flat.column_squares(weights.ravel())

    def entries(self) -> Array:
        """Those of a list's mean candidate."""
        return self._by_list(self.flat.entries()).mean(1)

    def arrange(self, vector: Array) -> Array:
        return self.flat.arrange(vector[:, None]) if vector.ndim == 1 else vector.ravel()

    def score(self, arranged: Array, row: Array, column: Array, read: Read = as_is) -> Array:
        return self.flat.score(arranged, row * self.length + column, jnp.int32(0), read)

    def row_scores(self, arranged: Array, row: Array, read: Read = as_is) -> Array:
        """One list's scores."""

        def score(column: Array, filled: Array) -> Array:
            return serial.put(filled, self.score(arranged, row, column, read), column)

        return serial.loop(0, self.length, score, jnp.zeros(self.length, self.dtype))

    def add_row(self, arranged: Array, row: Array, amount: Array, *column: Array) -> Array:
        """Without a column, `amount` has an entry for each candidate."""
        if column:
            return self.flat.add_row(arranged, row * self.length + column[0], amount, jnp.int32(0))

        def add(column: Array, arranged: Array) -> Array:
            return self.add_row(arranged, row, serial.get(amount, column), column)

        return serial.loop(0, self.length, add, arranged)
