"""The host's record of a leave-one-out run: the best ball so far for each row."""

from typing import Any

import jax
import numpy as np

from jaxmc.loo._ball import Ball, is_certified
from jaxmc.loo._journal import Journal, Start
from jaxmc.problems import FlatProblem


class Job:
    """Takes balls from any stage, keeps the smallest, and knows which rows still need work."""

    def __init__(
        self, problem: FlatProblem, start: Start, screened: Ball, rows: np.ndarray, journal: Journal
    ) -> None:
        self.problem, self.full = problem, start.full
        self.score_tol, self.max_steps = start.score_tol, start.max_steps
        self.balls: Any = jax.tree.map(np.array, screened)
        self.refitted = np.zeros(problem.num_rows, bool)
        self._fields = self.balls._asdict() | {"refitted": self.refitted}
        self._mask = None if problem.mask is None else np.asarray(problem.mask)
        self._copies = np.bincount(rows, minlength=problem.num_rows)
        self._open = self._copies > 0
        self._journal = journal
        for record in journal.known:
            self._open[record["rows"]] = False
            for name, field in self._fields.items():
                field[record["rows"]] = record[name]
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

    def give_up(self) -> None:
        """Ends the pending rows with the balls that they have."""
        if (rows := self.pending()).size:
            self.balls.final[rows] = True
            self._close(rows)

    def _close(self, rows: np.ndarray) -> None:
        ended = rows[self._open[rows] & (self.converged(rows) | self.balls.final[rows])]
        self._open[ended] = False
        save, progress = self._journal.save, self._journal.progress
        if save is not None and ended.size:
            save({"rows": ended} | {name: field[ended] for name, field in self._fields.items()})
        if progress is not None:
            progress(int(self._copies[~self._open].sum()), int(self._copies.sum()))
