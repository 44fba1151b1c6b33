"""What `select` returns."""

import dataclasses
from typing import Any

import numpy as np

from jaxmc.loo import LeaveOneOut
from jaxmc.models import Model
from jaxmc.problems import FlatProblem
from jaxmc.solvers import Solution


class SelectionWarning(UserWarning):
    """The choice is at the edge of its grid, or a fit did not converge."""


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """Every point of the grid, the choice among them, and the fit of all training rows there."""

    table: dict[str, np.ndarray]
    """Columns with an entry for each point: `C`, `norm_order`, `error`, `balanced_error`, the
    `_low` and `_high` ends of both for the exact solutions, and `converged`."""
    best: int
    """The chosen point."""
    method: str
    """"leave_one_out", "k_fold" or "validation"."""
    metric: str
    """The column that was minimised."""
    predictions: np.ndarray
    """(points, held-out rows) class indices."""
    folds: np.ndarray | None
    """Each row's fold, for "k_fold"."""
    at_edge: bool
    """Whether a better point may lie beyond the grid."""
    fits: list[dict[str, Any]] = dataclasses.field(repr=False)
    """A line for each fit, with its point, its fold and its gap."""
    problem: FlatProblem = dataclasses.field(repr=False)
    """At the chosen point, with scaled features and class weights."""
    solution: Solution = dataclasses.field(repr=False)
    model: Model = dataclasses.field(repr=False)
    """It takes raw rows."""
    loo: LeaveOneOut | None = dataclasses.field(repr=False)
    """At the chosen point with the `need` of `select`, for "leave_one_out"."""

    @property
    def C(self) -> float:
        """The chosen C."""
        return float(self.table["C"][self.best])

    @property
    def norm_order(self) -> float:
        """The chosen norm_order."""
        return float(self.table["norm_order"][self.best])

    @property
    def converged(self) -> bool:
        """Whether every point did, and the final fit."""
        return bool(self.table["converged"].all() and self.solution.converged)

    @property
    def certified(self) -> bool:
        """Whether it is proved that no point's exact solutions have a lower held-out error."""
        others = np.delete(self.table[f"{self.metric}_low"], self.best)
        return bool((self.table[f"{self.metric}_high"][self.best] <= others).all())
