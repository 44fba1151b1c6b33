"""What `leave_one_out` returns."""

import dataclasses

import jax
import numpy as np
from jax import Array

from jaxmc.loo._job import Job
from jaxmc.losses._base import relative_scores
from jaxmc.problems import FlatProblem
from jaxmc.problems.flat._certificate import violation_rounding
from jaxmc.solvers import Solution


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LeaveOneOut:
    """Estimates for each row k under W^k, the exact solution without it, and their proven bounds.

    The arrays follow `rows`. The bounds are true whether or not a row converged.
    """

    rows: np.ndarray
    scores: np.ndarray
    """(rows, c) held-out scores."""
    margin: np.ndarray
    """The label's score minus the best rival's; +inf without rivals."""
    score_error: np.ndarray
    """No difference of two scores, and so no margin, is further than this from the exact one."""
    loss: np.ndarray
    """The held-out loss, unweighted."""
    loss_error: np.ndarray
    distance: np.ndarray
    """‖W^k - W‖, in the norm of the regulariser."""
    distance_error: np.ndarray
    prediction: np.ndarray
    certified: np.ndarray
    """Whether `prediction` is provably that of W^k. An exact tie never is."""
    converged: np.ndarray
    """Whether the row met the need."""
    refitted: np.ndarray
    """False where screening sufficed. The estimates are then only the centre of a ball."""
    error: float
    """The weighted error rate of `prediction`; NaN if the rows have no weight."""
    error_interval: tuple[float, float]
    """The exact error rate lies in here: each uncertified row is counted both ways."""
    solution: Solution
    """The full solution, after polishing."""


@jax.jit
def _read_scores(problem: FlatProblem, scores: Array, score_error: Array) -> tuple[Array, ...]:
    """Each row's margin, its loss, and a bound on the loss's error."""
    margin = -problem.on_rivals(relative_scores(scores, problem.labels), -np.inf).max(-1)
    violations = problem.violations(scores)
    score_error += 2 * violation_rounding(problem, abs(scores).max(-1))
    loss = problem.row_loss
    return margin, loss.value(violations), loss.value_error(violations, score_error)


def _unknown_as_inf(bound: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(bound), np.inf, bound)


def summarize(job: Job, rows: np.ndarray, solution: Solution) -> LeaveOneOut:
    """The result for these rows."""
    problem, balls = job.problem, job.balls
    margin, loss, loss_error = (
        np.asarray(column)[rows]
        for column in _read_scores(problem, balls.scores, balls.score_error)
    )
    scores = balls.scores[rows]
    mask = True if problem.mask is None else np.asarray(problem.mask)[rows]
    prediction = np.where(mask, scores, -np.inf).argmax(-1)
    certified = job.certified(rows)
    wrong = prediction != np.asarray(problem.labels)[rows]
    weights = np.asarray(problem.weights, float)[rows]

    def rate(counted: np.ndarray) -> float:
        return float(np.average(counted, weights=weights)) if weights.any() else np.nan

    return LeaveOneOut(
        rows=rows,
        scores=scores,
        margin=margin,
        score_error=_unknown_as_inf(balls.score_error[rows]),
        loss=loss,
        loss_error=_unknown_as_inf(loss_error),
        distance=balls.distance[rows],
        distance_error=_unknown_as_inf(balls.distance_error[rows]),
        prediction=prediction,
        certified=certified,
        converged=job.converged(rows),
        refitted=job.refitted[rows],
        error=rate(wrong),
        error_interval=(rate(wrong & certified), rate(wrong | ~certified)),
        solution=solution,
    )
