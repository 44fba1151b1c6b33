"""The dual of a hinge problem near its optimum, as a pivoting tableau. Built on the host.

A *pair* moves dual mass x = C s_i·a from a row's reference class to another class. The reference
is the label for the sum hinge, and for the max hinge the class that holds most of the row's mass.
The pair's slope is g = v_reference - v_class, and Δg = Q·Δx for the pairs' Gram matrix Q. A max
hinge row with several pairs also has a *budget*: a multiplier for Σ x <= C s_i, whose slope is
Σ x - C s_i. A variable is *basic* while its slope is held at 0; otherwise it is itself held.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from jaxmc._certificate import Certificate
from jaxmc.problem import Problem


class Tableau(NamedTuple):
    """A working set of variables, with the basic ones first, and padding last."""

    matrix: Any
    """Q swept on the basic variables: how -x (if basic) or g (if not) follows what is held."""
    basic: Any
    budget: Any
    row: Any
    reference: Any
    target: Any
    """Equal to `reference` for budgets and padding, which move no mass."""
    amount: Any
    limit: Any
    """The upper bound of `amount`; the lower one is 0."""
    slope: Any
    scale: Any
    """The row's diagonal entry of Q."""


class Pairs:
    """All pairs of a solved problem, from which working sets are drawn."""

    def __init__(self, problem: Problem, full: Certificate) -> None:
        self._dtype, self._shared = problem.dtype, problem.loss._shares_budget
        self._x = np.asarray(problem.features.x, float)
        self._costs = np.asarray(problem.weights, float) / (float(problem.lam) * problem.num_rows)
        self._norms = np.linalg.norm(self._x, axis=1)
        labels, rows = np.asarray(problem.labels), np.arange(problem.num_rows)
        self._margins = np.ones(problem._dual_shape)
        if problem.cost is not None:
            self._margins[:] = problem.cost
        self._margins[rows, labels] = 0

        mass = np.array(full.dual, float)
        if self._shared:
            mass[rows, labels] = 1 - mass.sum(1)
        self._reference = mass.argmax(1) if self._shared else labels
        self._mass = np.where(mass > 64 * np.finfo(self._dtype).eps, mass, 0)
        self._usable = np.repeat((self._costs * self._norms > 0)[:, None], mass.shape[1], 1)
        if problem.mask is not None:
            self._usable &= np.asarray(problem.mask)
        self._usable[rows, self._reference] = False
        self._free = self._usable & (self._mass > 0) & (self._mass < 1)
        self._slopes = self._slopes_at(np.asarray(full.params))

    @property
    def num_free(self) -> int:
        """The pairs strictly inside their bounds, which every working set holds."""
        return int(self._free.sum())

    @property
    def num_variables(self) -> int:
        """The size of a working set that holds everything."""
        return int(self._usable.sum() + self._shared * (self._usable.sum(1) > 1).sum())

    def _slopes_at(self, params: np.ndarray) -> np.ndarray:
        values = self._x @ params + self._margins
        return np.take_along_axis(values, self._reference[:, None], 1) - values

    def _choose(self, size: int, attempts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The rows and classes of the pairs that came closest to leaving their bounds."""
        sign = np.where(self._mass > 0, -1, 1) / np.where(self._norms > 0, self._norms, 1)[:, None]
        slack = sign * self._slopes
        for params in attempts:
            np.minimum(slack, sign * self._slopes_at(params), out=slack)
        slack = np.where(self._free, -np.inf, np.where(self._usable, slack, np.inf)).ravel()
        count = min(size, int(self._usable.sum()))
        order = np.argpartition(slack, count)[:count]
        rows, classes = np.divmod(order[np.argsort(slack[order])], self._mass.shape[1])
        # A row's second pair brings its budget along.
        by_row = np.argsort(rows, kind="stable")
        rank = np.empty_like(rows)
        rank[by_row] = np.arange(count) - np.searchsorted(rows[by_row], rows[by_row])
        fits = np.cumsum(1 + self._shared * (rank == 1)) <= size
        return rows[fits], classes[fits]

    def _gram(self, rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
        one_hot = np.zeros((len(rows), self._mass.shape[1]))
        one_hot[np.arange(len(rows)), self._reference[rows]] += 1
        one_hot[np.arange(len(rows)), classes] -= 1
        x = self._x[rows]
        gram = x @ np.ascontiguousarray(x.T)
        gram *= one_hot @ np.ascontiguousarray(one_hot.T)
        return gram

    def _basis(self, rows: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Linearly independent free pairs, and the Cholesky factor of their Gram matrix."""
        free = np.flatnonzero(self._free[rows, classes])
        if not len(free):
            return free, np.zeros((0, 0))
        norms = self._norms[rows[free]]
        gram = self._gram(rows[free], classes[free]) / np.outer(norms, norms)
        tol = dependence_tol(self._dtype)
        factor, order, rank, _ = scipy.linalg.lapack.dpstrf(gram, tol=tol, lower=True)
        chosen = order[:rank] - 1
        return free[chosen], norms[chosen, None] * np.tril(factor[:rank, :rank])

    def tableau(self, size: int, attempts: list[np.ndarray]) -> Tableau:
        """A tableau of `size` variables, with the pairs that these parameters found missing."""
        rows, classes = self._choose(size, attempts)
        basis, factor = self._basis(rows, classes)
        order = np.concatenate([basis, np.setdiff1d(np.arange(len(rows)), basis)])
        rows, classes = rows[order], classes[order]
        has_budget = self._shared & (np.bincount(rows, minlength=len(self._x)) > 1)
        budgets = np.flatnonzero(has_budget)
        index = np.arange(size)
        is_pair, is_real = index < len(rows), index < len(rows) + len(budgets)
        row = np.pad(np.concatenate([rows, budgets]), (0, size - is_real.sum()))
        target = np.where(is_pair, np.pad(classes, (0, size - len(rows))), self._reference[row])

        matrix = self._gram(row, target)
        members = np.flatnonzero(is_pair & has_budget[row])
        owners = len(rows) + np.searchsorted(budgets, row[members])
        matrix[members, owners] = matrix[owners, members] = 1
        _sweep(matrix, factor)

        costs, mass = self._costs[row], self._mass[row, target]
        floats = {
            "matrix": matrix,
            "amount": np.where(is_pair, costs * mass, 0),
            "limit": np.where(has_budget[row] | ~is_pair, np.inf, costs),
            "slope": np.where(
                is_pair, self._slopes[row, target], np.where(is_real, -costs * mass, 1)
            ),
            "scale": 2 * self._norms[row] ** 2,
        }
        return Tableau(
            basic=index < len(basis),
            budget=is_real & ~is_pair,
            row=row.astype(np.int32),
            reference=self._reference[row].astype(np.int32),
            target=target.astype(np.int32),
            **{name: values.astype(self._dtype, copy=False) for name, values in floats.items()},
        )


def dependence_tol(dtype: np.dtype) -> float:
    """The relative size below which a pivot is taken for rounding error."""
    return float(np.finfo(dtype).eps) ** 0.6


def _sweep(matrix: np.ndarray, factor: np.ndarray) -> None:
    """Sweeps a symmetric matrix in place on its leading block, whose Cholesky factor is given."""
    size = len(factor)
    inverse = scipy.linalg.solve_triangular(factor, np.eye(size), lower=True)
    half = inverse @ matrix[:size]
    half[:, :size] = -inverse
    matrix[:size] = matrix[:, :size] = 0
    matrix -= np.ascontiguousarray(half.T) @ half
