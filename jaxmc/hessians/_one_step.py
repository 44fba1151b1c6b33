"""How one Newton step without each row moves that row's scores, for maxent at p = 2.

Unlike the stages of leave-one-out, all of this can be differentiated. None of it is a bound.
With A_k and g_k the Hessian and the gradient of row k's weighted loss in its scores, H the
Hessian of P/lam and G_k = Φ_k H⁻¹ Φ_kᵀ, the move is (I - G_k A_k)⁻¹ G_k g_k.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._numerics.linalg import cholesky, factor_solve, plus_identity
from jaxmc._numerics.rounding import matmul, sum_products
from jaxmc.features._dense import Dense, triangle_index
from jaxmc.hessians import _dense, _lists
from jaxmc.losses import MaxEnt
from jaxmc.losses._base import is_label
from jaxmc.problems import FlatProblem

# The most parameters and classes of a Hessian that is stored whole, and the widest class block.
_WHOLE_SIZE, _WHOLE_CLASSES, _BLOCK_WIDTH = 3072, 128, 4096
_CHUNK_ENTRIES = 2**22


class _Terms(NamedTuple):
    """A_k is the Laplacian whose edge between classes j and l is gains_k·shares_kj·shares_kl."""

    shares: Array
    gains: Array
    gradients: Array

    @classmethod
    def at(cls, problem: FlatProblem, scores: Array) -> "_Terms":
        loss, violations = problem.row_loss, problem.violations(scores)
        assert isinstance(loss, MaxEnt)
        dual, scale = loss.maximizer(violations), jnp.asarray(loss.scale)
        own = jnp.exp(-scale * loss.value(violations))[:, None]
        shares = jnp.where(is_label(problem.labels, problem.num_classes), own, dual)
        return cls(shares, scale * problem.row_costs, -problem.coefficients(dual))

    def edges(self, rows: Array) -> Array:
        """(pairs, rows)."""
        shares = self.shares[rows].T
        first, second = np.triu_indices(len(shares), 1)
        return self.gains[rows] * shares[first] * shares[second]

    def matrices(self, rows: Array) -> Array:
        """The (rows, c, c) A_k. Summing the edges keeps the diagonal from cancelling."""
        return _dense.laplacian(self.edges(rows), self.shares.shape[1]).transpose(2, 0, 1)

    def moves(self, rows: Array, forms: Array) -> Array:
        """For the (rows, c, c) G_k."""
        kept = jnp.eye(forms.shape[-1], dtype=forms.dtype) - matmul(forms, self.matrices(rows))
        return jnp.linalg.solve(kept, matmul(forms, self.gradients[rows, :, None]))[..., 0]


def obstacle(problem: FlatProblem) -> str | None:
    """Why the problem is too large, if it is."""
    rows, width = problem.num_rows, problem.features.width
    if problem.features.joint:
        large = width > _WHOLE_SIZE
        return f"lists of at most {_WHOLE_SIZE} features, but these have {width}" if large else None
    if min(rows, width) <= _BLOCK_WIDTH:
        return None
    if problem.features.implicit:
        return f"at most {_BLOCK_WIDTH} rows with a kernel, but there are {rows}"
    return f"at most {_BLOCK_WIDTH} rows or as many features, but x is {rows} by {width}"


def moves(problem: FlatProblem, scores: Array) -> Array:
    """The (n, c) changes of the scores at the optimum, up to a constant in each row."""
    terms, classes = _Terms.at(problem, scores), problem.num_classes
    if problem.features.joint:
        return _of_lists(problem, terms)
    features = _narrowest(problem)
    whole = classes <= _WHOLE_CLASSES and classes * features.width <= _WHOLE_SIZE
    return _by_whole(features, terms) if whole else _by_blocks(features.x, terms)


def _narrowest(problem: FlatProblem) -> Dense:
    """Dense rows of the same inner products, which alone decide the scores."""
    features, rows = problem.features, jnp.arange(problem.num_rows)
    if not features.implicit and features.width <= len(rows):
        if isinstance(features, Dense):
            return features
        return Dense.of(features.scores(jnp.eye(features.width, dtype=problem.dtype)))
    gram, info = features.gram(rows, rows), jnp.finfo(problem.dtype)
    # Equal rows make the matrix singular, and the derivative of its factor needs some room too.
    diagonal = jnp.diag(gram)
    guard = max(8 * info.eps * len(rows) ** 0.5, info.eps**0.6) * diagonal + info.tiny**0.5
    return Dense.of(jnp.linalg.cholesky(gram + jnp.diag(guard)))


def _by_whole(features: Dense, terms: _Terms) -> Array:
    (num_rows, classes), width = terms.shares.shape, features.width
    chunks = _Chunks.of(num_rows, classes**2 + width * min(width, max(classes**2, 128)))
    moments = chunks.total(lambda rows, real: features.take(rows).moments(real * terms.edges(rows)))
    blocks = _dense.laplacian(features.unpack(moments), classes)
    # Moving all classes together changes no difference of scores. Curvature in that direction
    # keeps its large part out of G_k, where it would have to cancel.
    blocks += jnp.trace(blocks) / classes**2
    inverse = _inverse(blocks.swapaxes(1, 2).reshape(classes * width, -1))
    first, second = np.triu_indices(classes)
    pairs = features.pack(inverse.reshape(classes, width, classes, width)[first, :, second])

    def move(rows: Array) -> Array:
        forms = features.take(rows).quadratic_forms(pairs)
        return terms.moves(rows, forms.T[:, triangle_index(classes)])

    return chunks.each(move)


def _of_lists(problem: FlatProblem, terms: _Terms) -> Array:
    length, width = problem.num_classes, problem.features.width
    chunks = _Chunks.of(problem.num_rows, length * (length + width))

    def moments(rows: Array, real: Array) -> Array:
        x = _lists.differences(problem.take(rows))
        curved = real[:, None, None] * matmul(terms.matrices(rows), x)
        return matmul(x.reshape(-1, width).T, curved.reshape(-1, width))

    inverse = _inverse(chunks.total(moments))

    def move(rows: Array) -> Array:
        x = _lists.differences(problem.take(rows))
        return terms.moves(rows, matmul(matmul(x, inverse), x.mT))

    return chunks.each(move)


def _by_blocks(x: Array, terms: _Terms) -> Array:
    """With only the diagonal block of each class, of the Hessian without the row."""
    classes = terms.shares.shape[1]
    others = matmul(terms.shares, 1 - jnp.eye(classes, dtype=x.dtype))
    # A score moves against the others. With this factor the blocks are exact for two classes.
    curvatures = classes / (classes - 1) * terms.gains[:, None] * terms.shares * others

    def forms(curvature: Array) -> Array:
        weighted = jax.lax.optimization_barrier(curvature * x.T)
        factor = cholesky(plus_identity(matmul(weighted, x)))
        half = jax.lax.linalg.triangular_solve(factor, x, lower=True, transpose_a=True)
        with_row = sum_products(half, half)
        return with_row / jnp.maximum(1 - curvature * with_row, jnp.finfo(x.dtype).eps)

    return jax.lax.map(jax.checkpoint(forms), curvatures.T).T * terms.gradients


def _inverse(data_hessian: Array) -> Array:
    identity = jnp.eye(len(data_hessian), dtype=data_hessian.dtype)
    return factor_solve(jnp.linalg.cholesky(plus_identity(data_hessian)), identity)


class _Chunks(NamedTuple):
    """Rows in equal chunks. A gradient computes each again, so it too holds one at a time."""

    places: Array
    num_rows: int

    @classmethod
    def of(cls, num_rows: int, row_entries: int) -> "_Chunks":
        count = -(-num_rows // max(_CHUNK_ENTRIES // row_entries, 16))
        return cls(jnp.arange(count * -(-num_rows // count)).reshape(count, -1), num_rows)

    def total(self, function: Callable[[Array, Array], Array]) -> Array:
        """The sum of a function of rows, and of which of those are no padding."""
        term = jax.checkpoint(lambda a: function(a % self.num_rows, a < self.num_rows))
        zeros = jnp.zeros_like(jax.eval_shape(term, self.places[0]))
        return jax.lax.scan(lambda total, a: (total + term(a), None), zeros, self.places)[0]

    def each(self, function: Callable[[Array], Array]) -> Array:
        results = jax.lax.map(jax.checkpoint(function), self.places % self.num_rows)
        return results.reshape(self.places.size, -1)[: self.num_rows]
