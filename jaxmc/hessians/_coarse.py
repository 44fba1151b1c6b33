"""Maxent's whole Hessian on the few directions in which dense rows vary most.

The class blocks miss the terms between classes, so they overrate the cost of moving similar classes
together. That matters only where the curvature is large, which is along these directions.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.linalg import cholesky, factor_inverse, plus_identity
from jaxmc._numerics.rounding import matmul
from jaxmc.features._dense import Dense
from jaxmc.hessians._dense import data_hessian
from jaxmc.losses._base import Curvature
from jaxmc.problems import FlatProblem

_MAX_SIZE, _MOST_DIRECTIONS, _LEAST_DIRECTIONS = 2560, 64, 4


def count_directions(problem: FlatProblem) -> int:
    """Zero if too few can be afforded."""
    width, classes = problem.params_shape
    count = min(_MAX_SIZE // classes, _MOST_DIRECTIONS, width // 2)
    return count if count >= _LEAST_DIRECTIONS else 0


class Coarse(NamedTuple):
    """A term to add to the inverse of the class blocks."""

    basis: Array
    """(d, t)."""
    matrix: Array
    """(c·t, c·t): the inverse of the Hessian in that basis, less that of its blocks."""

    @classmethod
    def of(cls, problem: FlatProblem, rows: Dense, curvature: Curvature) -> Self:
        """In the precision of `rows`, which are the problem's."""
        count, classes = count_directions(problem), problem.num_classes
        curvature, costs = jax.tree.map(
            lambda a: a.astype(rows.dtype), (curvature, problem.row_costs)
        )
        moments = matmul(rows.transpose * (costs * curvature.trace()), rows.x)
        basis = jnp.linalg.eigh(moments)[1][:, -count:]
        projected = problem.but(features=Dense.of(matmul(rows.x, basis)))
        hessian = plus_identity(data_hessian(projected, curvature, costs))

        def inverse(matrix: Array) -> Array:
            return factor_inverse(cholesky(matrix))

        shape, own = (classes, count, classes, count), jnp.arange(classes)
        blocks = jax.lax.map(inverse, hessian.reshape(shape)[own, :, own])
        matrix = inverse(hessian).reshape(shape).at[own, :, own].add(-blocks * (1 - 1 / classes))
        return cls(basis, jnp.where(jnp.isfinite(matrix).all(), matrix.reshape(hessian.shape), 0))

    def times(self, vectors: Array) -> Array:
        """For (c, d) vectors."""
        amounts = matmul(matmul(vectors, self.basis).ravel(), self.matrix)
        return matmul(amounts.reshape(len(vectors), -1), self.basis.T)
