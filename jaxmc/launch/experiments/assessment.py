"""What a fit says about each of its training examples, and what of that is proved."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxmc
from jaxmc.launch.inputs.examples import best, margins
from jaxmc.launch.inputs.job import Job
from jaxmc.launch.reports.description import Fitted
from jaxmc.loo import _ball
from jaxmc.problems.chain import _held_out
from jaxmc.solvers import Solution


class Assessment(NamedTuple):
    """`certified` marks the predictions that are provably those of the exact solution."""

    prediction: np.ndarray
    margin: np.ndarray
    loss: np.ndarray | None = None
    certified: np.ndarray | None = None


def assess(job: Job, fitted: Fitted, with_proof: bool) -> Assessment:
    """Without a proof, rows and lists need no compilation."""
    train, solution = job.train, fitted.solution
    if train.data.kind == "sequences":
        return Assessment(*jax.device_get(_judge_sequences(job.problem, solution)))
    scores = train.scores(fitted.model)
    prediction, margin = best(scores), margins(scores, train.y)
    if not with_proof:
        return Assessment(prediction, margin)
    loss, exact = jax.device_get(_judge(job.problem, solution, scores))
    return Assessment(prediction, margin, loss, (prediction == exact) & (exact >= 0))


@jax.jit
def _judge(problem: jaxmc.Problem, solution: Solution, scores: Array) -> tuple[Array, Array]:
    """Each row's loss, and the prediction of the exact solution where it is proved, or else −1."""
    found = problem.certify(solution.params, solution.dual)
    # With no dual to remove, the ball of every row is the one that holds the full solution.
    ball = _ball.screen(problem, found._replace(dual=jnp.zeros_like(found.dual)))
    proved = _ball.is_certified(ball.scores, ball.score_error, problem.mask)
    proved &= found.convex & jnp.isfinite(solution.gap)
    loss = problem.loss(scores, problem.labels, mask=problem.mask, cost=problem.cost)
    exact = ball.scores if problem.mask is None else jnp.where(problem.mask, ball.scores, -jnp.inf)
    return loss, jnp.where(proved, exact.argmax(axis=1), -1)


@jax.jit
def _judge_sequences(problem: Any, solution: Solution) -> tuple[Array, ...]:
    found = problem.certify(solution.params, solution.dual)
    radius = found.params_radius()

    def judge(row: Array) -> tuple[Array, ...]:
        one = _held_out.read(problem, row, solution.params, radius)
        return one.prediction, one.margin, one.loss, one.certified

    return jax.lax.map(judge, jnp.arange(problem.num_rows))
