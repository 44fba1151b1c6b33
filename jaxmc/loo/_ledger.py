"""The host's account of some questions: the best ball so far for each, and where it came from."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxmc.loo._ball import Ball
from jaxmc.loo._journal import Record
from jaxmc.problems import Problem, Reading

# Results hold positions in this tuple, so add to its end. Checkpoints of format 1 name no stage.
STAGE_NAMES = (
    "unknown",
    "zero_dual",
    "newton_screen",
    "quasi_newton",
    "newton_refit",
    "dual_screen",
    "pivoting",
    "shared_ascent",
    "refit",
    "block_estimate",
    "local_screen",
    "block_refit",
    "class_estimate",
    "class_refit",
    "rough_fit",
    "shared_descent",
    "multipliers",
    "batched_refit",
    "unscaled_refit",
)
# Raise it when a bound is mended, so that a resumed run can tell which rows not to trust.
_REVISION = 1
_NOT_DETAILS = {"rows", "device", "converged", "refitted", "stage", "estimate"}
_NOT_DETAILS |= {"cut_short", "revision", "stage_seconds", *Ball._fields, *Reading._fields}


class Ledger:
    """Takes balls from any stage, keeps the smallest, and knows which questions are still open.
    Apart from the ball, it keeps the latest estimate of each question's scores.

    Its methods take the positions of questions.

    Attributes:
        cut_short: the questions that a time limit closed.
        seconds: the time that each of `STAGE_NAMES` has taken.
        hurried: whether the time may run out, so that the order of questions matters.
        patient: whether a later stage may still shrink a ball that is `final`.
    """

    def __init__(self, problem: Problem, scored: np.ndarray, score_tol: np.ndarray) -> None:
        self._problem, self._scored, self._score_tol = problem, scored, score_tol
        self._balls: Any = None
        self._estimates: np.ndarray | None = None
        self.is_open = np.ones(len(scored), bool)
        self.refitted = np.zeros(len(scored), bool)
        self.stages = np.zeros(len(scored), np.int8)
        self.cut_short = np.zeros(len(scored), bool)
        self.seconds = np.zeros(len(STAGE_NAMES))
        self.hurried = self.patient = False
        self._postponed: np.ndarray | None = None

    def balls(self, index: np.ndarray) -> Ball:
        return jax.tree.map(lambda field: field[index], self._balls)

    def estimates(self, index: np.ndarray) -> np.ndarray:
        """The best guess at the scores: the estimate if there is one, or else the ball's centre."""
        centers = self._balls.reading.scores[index]
        if self._estimates is None:
            return centers
        return np.where(np.isnan(self._estimates[index]), centers, self._estimates[index])

    def pending(self) -> np.ndarray:
        """The open questions, from the smallest ball up, so that lanes end together. In a hurry,
        those come first that settle the most weight for their cost."""
        index = np.flatnonzero(self.is_open)
        if self._balls is None:
            return index
        key = self._balls.reading.score_error[index]
        if self.hurried:
            key = -np.asarray(self._problem.weights)[self._scored[index]] / self.cost(index)
        return index[np.argsort(key, kind="stable")]

    def leads(self, index: np.ndarray) -> np.ndarray:
        """About how far each estimate is from a tie."""
        details = self._balls.reading.details
        if "margin" in details:
            return abs(details["margin"][index])
        scores, mask = self.estimates(index), getattr(self._problem, "mask", None)
        if mask is not None:
            scores = np.where(np.asarray(mask)[self._scored[index]], scores, -np.inf)
        return np.diff(np.sort(scores)[:, -2:])[:, 0]

    def cost(self, index: np.ndarray) -> np.ndarray:
        """A refit shrinks its ball by some factor a step, until the estimate's lead exceeds it."""
        errors = np.minimum(self._balls.reading.score_error[index], 1e30)
        with np.errstate(all="ignore"):
            return 1 + np.log1p(errors / self.leads(index))

    @contextlib.contextmanager
    def predictions_first(self) -> Iterator[None]:
        """Meanwhile, a question is not open once its prediction is certified."""
        index = np.flatnonzero(self.is_open)
        self._postponed = np.zeros_like(self.is_open)
        self._postponed[self.close(index[self.certified(index, self.balls(index).reading)])] = True
        yield
        self.is_open |= self._postponed
        self._postponed = None

    def certified(self, index: np.ndarray, reading: Reading) -> np.ndarray:
        """Whether these readings prove the predictions."""
        with np.errstate(invalid="ignore"):
            return self._problem.is_certified(self._scored[index], reading, np)

    def converged(self, index: np.ndarray, reading: Reading) -> np.ndarray:
        """Whether they meet the need."""
        return self.certified(index, reading) & (reading.score_error <= self._score_tol)

    def improve(
        self, index: np.ndarray, balls: Ball, stage: str, refits: bool, guesses: bool = False
    ) -> np.ndarray:
        """Keeps each ball that is the first, meets the need or is smaller than the best so far.
        Returns the questions that this closes."""
        self._make_room(balls)
        converged = self.converged(index, balls.reading)
        postponed = np.zeros_like(converged)
        if self._postponed is not None:
            postponed = self.certified(index, balls.reading) & ~converged
            self._postponed[self.close(index[postponed])] = True
        smaller = balls.reading.score_error < self._balls.reading.score_error[index]
        better = converged | postponed | smaller | (self.stages[index] == 0)
        self._write(index[better], jax.tree.map(lambda field: field[better], balls))
        if self._estimates is not None:
            # Moving the centre of a ball that meets a tolerance could only spoil it.
            precise = converged & np.isfinite(self._score_tol)
            self._estimates[index[better & (precise | refits)]] = np.nan
        if guesses:
            # A resumed run has refits that are better than any screen's guess.
            finite = np.isfinite(balls.reading.scores).all(-1) & (refits | ~self.refitted[index])
            self._write_estimates(index[finite], balls.reading.scores[finite])
            better |= finite
        self.stages[index[better]] = STAGE_NAMES.index(stage)
        self.refitted[index] |= refits
        return self.close(index[converged | (balls.final & (not self.patient))])

    def close(self, index: np.ndarray) -> np.ndarray:
        """Ends questions with the balls that they have, and returns those that were open."""
        index = index[self.is_open[index]]
        self.is_open[index] = False
        return index

    def record(self, index: np.ndarray) -> dict[str, np.ndarray]:
        """The stored form of some closed questions."""
        (scores, score_error, details), distance, distance_error, final = self.balls(index)
        if self._estimates is not None:
            details = details | {"estimate": self._estimates[index]}
        return details | {
            "scores": scores,
            "score_error": score_error,
            "distance": distance,
            "distance_error": distance_error,
            "final": final,
            "refitted": self.refitted[index],
            "cut_short": self.cut_short[index],
            "stage": np.array(STAGE_NAMES)[self.stages[index]],
            "revision": np.full(len(index), _REVISION, np.int8),
        }

    def enter(self, index: np.ndarray, record: Record) -> None:
        """The reverse of `record`, except that it closes nothing."""
        details = {name: field for name, field in record.items() if name not in _NOT_DETAILS}
        reading = Reading(record["scores"], record["score_error"], details)
        balls = Ball(reading, record["distance"], record["distance_error"], index >= 0)
        self._make_room(balls)
        self._write(index, balls)
        if "estimate" in record or self._estimates is not None:
            self._write_estimates(index, record.get("estimate", np.nan))
        self.cut_short[index] = record.get("cut_short", False)
        seconds = record.get("stage_seconds", ())
        self.seconds[: len(seconds)] += seconds
        self.refitted[index] = record["refitted"]
        for code, name in enumerate(STAGE_NAMES if "stage" in record else ()):
            self.stages[index[record["stage"] == name]] = code

    def _make_room(self, like: Ball) -> None:
        def room(field: np.ndarray) -> np.ndarray:
            # Records in float32 must not get later balls rounded, which no bound allows for.
            least = self._problem.dtype if field.dtype.kind == "f" else field.dtype
            shape = len(self._scored), *field.shape[1:]
            return np.zeros(shape, np.promote_types(field.dtype, least))

        if self._balls is None:
            self._balls = jax.tree.map(room, like)

    def _write_estimates(self, index: np.ndarray, scores: Any) -> None:
        if self._estimates is None:
            self._estimates = np.full_like(self._balls.reading.scores, np.nan)
        self._estimates[index] = scores

    def _write(self, index: np.ndarray, balls: Ball) -> None:
        jax.tree.map(lambda field, new: field.__setitem__(index, new), self._balls, balls)
