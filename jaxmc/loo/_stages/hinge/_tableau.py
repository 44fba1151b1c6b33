"""The pivoting tableau of a working set, which all lanes share. Built on the host.

A variable is *basic* while its slope is held at 0. Otherwise its amount is held.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from jaxmc.loo._stages.hinge._working_set import Pairs, WorkingSet


class Tableau(NamedTuple):
    """The variables, with the basic ones first."""

    variables: WorkingSet
    basic: Any
    matrix: Any
    """Q swept on the basic variables: how -x (if basic) or g (if not) follows what is held."""


def dependence_tol(dtype: np.dtype) -> float:
    """The relative size below which a pivot is taken for rounding error."""
    return float(np.finfo(dtype).eps) ** 0.6


def make_tableau(pairs: Pairs, variables: WorkingSet, dtype: np.dtype) -> Tableau:
    """Takes a largest linearly independent set of the free pairs as the basis."""

    def take(index: np.ndarray) -> WorkingSet:
        return WorkingSet(*(field[index] for field in variables))

    basis = np.flatnonzero((variables.amount > 0) & (variables.room > 0))
    inverse_factor = np.zeros((0, 0))
    if len(basis):
        norms = np.sqrt(variables.scale[basis])
        factor, order, rank, _ = scipy.linalg.lapack.dpstrf(
            pairs.gram(take(basis)) / np.outer(norms, norms), tol=dependence_tol(dtype), lower=True
        )
        chosen = order[:rank] - 1
        # Pairs of equal candidates have rank 0, and LAPACK prints an error for an empty matrix.
        if rank:
            inverse = scipy.linalg.lapack.dtrtri(factor[:rank, :rank], lower=True)[0]
            inverse_factor = np.tril(inverse)
        basis, inverse_factor = basis[chosen], inverse_factor / norms[chosen]

    index = np.arange(len(variables.row))
    ordered = take(np.concatenate([basis, np.setdiff1d(index, basis)]))
    matrix = pairs.gram(ordered)
    budgets = np.flatnonzero(ordered.budget)
    members = (ordered.row[budgets, None] == ordered.row) & (ordered.reference != ordered.target)
    matrix[budgets], matrix[:, budgets] = members, members.T

    size = len(basis)
    half = inverse_factor @ matrix[:size]
    half[:, :size] = -inverse_factor
    matrix[:size] = matrix[:, :size] = 0
    matrix -= np.ascontiguousarray(half.T) @ half
    return Tableau(ordered, index < size, matrix)
