"""The host's record of a leave-one-out run: the best ball so far for each row."""

import collections
from collections.abc import Callable, Iterator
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
        self.problem, self.full, self.score_tol, self.max_steps = (
            problem,
            full,
            score_tol,
            max_steps,
        )
        self.balls: Any = jax.tree.map(np.array, screened)
        self.refitted = np.zeros(problem.num_rows, bool)
        self._mask = None if problem.mask is None else np.asarray(problem.mask)
        self._copies = np.bincount(rows, minlength=problem.num_rows)
        self._open = self._copies > 0
        self._progress = progress
        self._close(np.unique(rows))

    @property
    def on_cpu(self) -> bool:
        """Whether the problem lives on a CPU."""
        return all(device.platform == "cpu" for device in self.full.params.devices())

    def lanes(self, entries: int, most: int) -> int:
        """How many refits to vmap, when each works on that many numbers at a time.

        CPUs are fastest when a batch stays in their cache, and accelerators when it is large.
        The result is a power of two, so that similar problems share compilations.
        """
        budget = 2**19 if self.on_cpu else 2**26
        fitting = min(budget // entries, most, self.problem.num_rows)
        return 1 << max(fitting.bit_length() - 1, 0)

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


def in_chunks(
    kernel: Callable[[np.ndarray, int], Any], rows: np.ndarray, size: int
) -> Iterator[tuple[np.ndarray, Any]]:
    """Each chunk of rows, with the NumPy results of `kernel(padded chunk, real length)`.

    The next chunk is dispatched before a result is fetched, so the device does not wait.
    """
    running: collections.deque[tuple[np.ndarray, Any]] = collections.deque()

    def fetch() -> tuple[np.ndarray, Any]:
        chunk, results = running.popleft()
        return chunk, jax.tree.map(lambda result: np.asarray(result)[: len(chunk)], results)

    for start in range(0, len(rows), size):
        chunk = rows[start : start + size].astype(np.int32)
        running.append((chunk, kernel(np.pad(chunk, (0, size - len(chunk)), "edge"), len(chunk))))
        if len(running) > 1:
            yield fetch()
    while running:
        yield fetch()
