"""The host's record of a leave-one-out run: the best ball so far for each row."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmc._certificate import Certificate
from jaxmc.loo._ball import Ball, is_certified
from jaxmc.problem import Problem


class Job:
    """Takes balls from any stage, keeps the smallest, and knows which rows still need work."""

    def __init__(
        self,
        problem: Problem,
        full: Certificate,
        screened: Ball,
        rows: np.ndarray,
        score_tol: np.ndarray,
        max_steps: Array,
        progress: Callable[[int, int], Any] | None,
    ) -> None:
        self.problem, self.full = problem, full
        self.score_tol, self.max_steps = score_tol, max_steps
        self.balls: Any = jax.tree.map(np.array, screened)
        self.refitted = np.zeros(problem.num_rows, bool)
        self._mask = None if problem.mask is None else np.asarray(problem.mask)
        self._copies = np.bincount(rows, minlength=problem.num_rows)
        self._open = self._copies > 0
        self._progress = progress
        self._close(np.unique(rows))

    def pending(self) -> np.ndarray:
        """The rows that need more work, from the smallest ball up, so that lanes end together."""
        rows = np.flatnonzero(self._open)
        return rows[np.argsort(self.balls.score_error[rows], kind="stable")]

    def is_open(self, rows: np.ndarray) -> np.ndarray:
        """Whether each row is pending."""
        return self._open[rows]

    def certified(self, rows: np.ndarray) -> np.ndarray:
        """Whether each row's prediction is proved."""
        mask = None if self._mask is None else self._mask[rows]
        with np.errstate(invalid="ignore"):
            return is_certified(self.balls.scores[rows], self.balls.score_error[rows], mask, np)

    def converged(self, rows: np.ndarray) -> np.ndarray:
        """Whether each row has met the need."""
        return self.certified(rows) & (self.balls.score_error[rows] <= self.score_tol)

    def record(self, rows: np.ndarray, found: Ball, *, refitted: bool) -> None:
        """Keeps each ball that meets the need or is smaller than the row's best."""
        before = jax.tree.map(lambda field: field[rows], self.balls)
        for field, new in zip(self.balls, found, strict=True):
            field[rows] = new
        worse = ~(self.converged(rows) | (found.score_error < before.score_error))
        for field, old in zip(self.balls, before, strict=True):
            field[rows[worse]] = old[worse]
        self.balls.final[rows] |= found.final
        self.refitted[rows] |= refitted
        self._close(rows)

    def _close(self, rows: np.ndarray) -> None:
        self._open[rows] &= ~(self.converged(rows) | self.balls.final[rows])
        if self._progress is not None:
            self._progress(int(self._copies[~self._open].sum()), int(self._copies.sum()))
