"""What `select` and `nested` return."""

import dataclasses
from typing import Any

import numpy as np

from jaxmc import _names
from jaxmc.loo import LeaveOneOut
from jaxmc.models import Model
from jaxmc.problems import FlatProblem
from jaxmc.solvers import Solution


class SelectionWarning(UserWarning):
    """The choice is at the edge of its grid, or a fit did not converge."""


def warn(message: str) -> None:
    _names.warn(message, SelectionWarning)


def is_certified(table: dict[str, np.ndarray], metric: str, best: int) -> bool:
    """Whether no point can have a lower exact value than the best."""
    return bool((table[f"{metric}_high"][best] <= np.delete(table[f"{metric}_low"], best)).all())


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """Every point of the grid, the choice among them, and the fit of all training rows there."""

    table: dict[str, np.ndarray]
    """Columns with an entry for each point: `C`, `norm_order`, `error`, `balanced_error`,
    `log_loss` if that is the metric, the `_low` and `_high` ends of each for the exact solutions,
    and `converged`."""
    best: int
    """The chosen point."""
    method: str
    """"leave_one_out", "leave_one_group_out", "k_fold" or "validation"."""
    metric: str
    """The column that was minimised."""
    predictions: np.ndarray
    """(points, held-out rows) class indices."""
    folds: np.ndarray | None
    """The fold of each held-out row, for "k_fold"."""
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
    """At the chosen point with the `need` of `select`, where rows or groups are left out."""
    rows: np.ndarray | None = dataclasses.field(default=None, kw_only=True, repr=False)
    """The held-out rows, for "k_fold". They are all rows in order, unless a splitter holds some
    out twice or never."""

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
        return is_certified(self.table, self.metric, self.best)


@dataclasses.dataclass(frozen=True, eq=False)
class NestedSelection:
    """Each outer fold's choice, and how its model does on the rows that it has not seen.

    The certified ends hold for exact solutions, both at the points that were chosen and at those
    that exact inner solutions would choose. `score_error` is for the former.
    """

    metrics: dict[str, float]
    """Over all held-out rows: `error`, `balanced_error`, `log_loss` if the loss has probabilities,
    and the `_low` and `_high` ends of each."""
    table: dict[str, np.ndarray]
    """Columns with an entry for each outer fold: `fold`, the chosen `C` and `norm_order`, the
    winner's metric as `inner_error` or the like, the fold's own `metrics`, and `certified`,
    `at_edge` and `converged` as for a `Selection`."""
    rows: np.ndarray = dataclasses.field(repr=False)
    """The held-out rows, which the next five follow. They are all rows in order, unless a splitter
    holds some out twice or never."""
    folds: np.ndarray = dataclasses.field(repr=False)
    scores: np.ndarray = dataclasses.field(repr=False)
    """(rows, c), and -inf where the mask is false."""
    score_error: np.ndarray = dataclasses.field(repr=False)
    """No difference of two scores is further than this from the exact one."""
    prediction: np.ndarray = dataclasses.field(repr=False)
    """Class indices."""
    probabilities: np.ndarray | None = dataclasses.field(repr=False)
    """(rows, c); None if the loss has none."""
    labels: tuple[Any, ...] | None = dataclasses.field(repr=False)
    """The label of each class; None if `y` held the classes' indices."""
    inner: list[dict[str, np.ndarray]] = dataclasses.field(repr=False)
    """The `Selection.table` of each outer fold."""
    fits: list[dict[str, Any]] = dataclasses.field(repr=False)
    """As for a `Selection`, with `outer_fold`."""

    @property
    def error(self) -> float:
        """The weighted error rate of `prediction`."""
        return self.metrics["error"]

    @property
    def error_interval(self) -> tuple[float, float]:
        """The exact solutions' rate lies in here."""
        return self.metrics["error_low"], self.metrics["error_high"]

    @property
    def converged(self) -> bool:
        """Whether every fit did."""
        return bool(self.table["converged"].all())

    @property
    def certified(self) -> bool:
        """Whether every fold's choice is proved to be a best one."""
        return bool(self.table["certified"].all())
