"""The generic refit: any solver, on the problem with one weight set to zero."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc import _inputs, hessians
from jaxmc._dispatch import generic
from jaxmc._numerics.rounding import is_double
from jaxmc._numerics.serial import when
from jaxmc.hessians import _dense, _lists
from jaxmc.loo._ball import Ball, ball_around, certified_ball, meets_need
from jaxmc.loo._job import Job
from jaxmc.loo._lanes import CHUNK, count_lanes, count_threads, in_chunks, in_lanes, on_cpu
from jaxmc.problems import Certificate, FlatProblem
from jaxmc.solvers import CoordinateAscent, Newton, Solution, Solver, Status, _loop
from jaxmc.solvers._default import Method, Relay


def refit(
    problem: FlatProblem,
    solution: Solution,
    k: ArrayLike,
    *,
    solver: Solver | None = None,
    score_tol: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
) -> Solution:
    """The solution with the weight of row `k` set to zero and lam·n unchanged.

    It starts from `solution`. It has converged when every difference of row k's scores under
    the returned `params` is within `score_tol` of the exact one, and the prediction is certain.
    This is a pure function: `jax.vmap` over `k` gives many removed-sample solutions at once.
    """
    require_uniqueness(problem)
    method, max_steps = resolve(problem, solver, max_steps)
    row = _inputs.as_indices(k, "k", problem.num_rows)
    if row.ndim:
        raise ValueError(f"k must be one row, but has shape {row.shape}: use jax.vmap for more")
    params, dual = _loop.starting_point(problem, solution)
    return removed_solution(
        problem, method, params, dual, row, resolve_score_tol(problem, score_tol), max_steps
    )


def resolve(
    problem: FlatProblem, solver: Solver | None, max_steps: ArrayLike | None
) -> tuple[Method, Array]:
    """The method and its step cap. From a warm start, nothing beats a stored Hessian."""
    if (
        solver is None
        and isinstance(problem, FlatProblem)
        and problem.loss.provides("curvature")
        and (_dense.can_store(problem) or _lists.can_store(problem))
    ):
        solver = Newton()
    return _loop.resolve(problem, solver, max_steps)


def require_uniqueness(problem: FlatProblem) -> None:
    """Refuses norm_order 1."""
    problem.require_strong_convexity(
        "leave-one-out",
        "at 1 the regulariser is not strongly convex, so a solution need not be unique and no gap "
        "bounds its scores. Use norm_order 1.01",
    )


def resolve_score_tol(problem: FlatProblem, score_tol: ArrayLike | None) -> Array:
    """The checked tolerance, or its default."""
    if score_tol is None:
        score_tol = 1e-2 if is_double(problem.dtype) else 0.5
    return _inputs.as_scalar(score_tol, "score_tol", problem.dtype)


def _run(
    problem: FlatProblem,
    method: Method,
    params: Array,
    dual: Array,
    row: Array,
    score_tol: Array,
    max_steps: Array,
    hopeful: bool = False,
) -> tuple[Certificate, Array, Array]:
    def goal(found: Certificate) -> Array:
        # This ball is centred on the parameters, which are what the caller reads.
        radius = found.params_radius()
        ball = ball_around(problem, found, row, found.params, radius, problem.reach[row])
        return meets_need(problem, row, ball.scores, ball.score_error, score_tol)

    def run(_: Any = None) -> tuple[Certificate, Array, Array]:
        return _loop.run(problem.without(row), method, params, dual, goal, max_steps, False)

    if not hopeful:
        return run()
    # A start that is good enough is spared the setting up of a solver.
    found = problem.without(row).certify(params, dual)
    return when(~goal(found), run, (found, jnp.int32(0), jnp.int32(Status.CONVERGED)))


@generic
@jax.jit
def removed_solution(
    problem: FlatProblem,
    method: Method,
    params: Array,
    dual: Array,
    row: Array,
    score_tol: Array,
    max_steps: Array,
) -> Solution:
    """`refit`, from checked arguments."""
    found, steps, status = _run(problem, method, params, dual, row, score_tol, max_steps)
    return _loop.as_solution(problem, found._replace(dual=found.dual.at[row].set(0)), steps, status)


@functools.partial(jax.jit, static_argnums=8)
def final_ball(
    problem: FlatProblem,
    method: Method,
    full: Certificate,
    params: Array,
    dual: Array,
    row: Array,
    score_tol: Array,
    max_steps: Array,
    hopeful: bool = False,
) -> tuple[Ball, Array]:
    """The best that the method can prove from this start, and whether the problem seemed convex."""
    found = _run(problem, method, params, dual, row, score_tol, max_steps, hopeful)[0]
    return certified_ball(problem, full, row, found)._replace(final=jnp.array(True)), found.convex


@functools.partial(jax.jit, static_argnums=3)
def _balls(
    problem: FlatProblem,
    method: Method,
    full: Certificate,
    lanes: int,
    score_tol: Array,
    max_steps: Array,
    rows: Array,
    count: Array,
) -> tuple[Ball, Array]:
    def lane(row: Array) -> tuple[Ball, Array]:
        return final_ball(problem, method, full, full.params, full.dual, row, score_tol, max_steps)

    return in_lanes(lane, (rows,), count, lanes)


class NotConvexError(ValueError):
    """Solving has shown that the kernel or the loss is not convex."""


def require_convexity(convex: ArrayLike) -> None:
    """Every bound rests on it, so one sign of the contrary voids them all."""
    if not np.all(convex):
        raise NotConvexError(f"the problem is not convex. {Status.NOT_CONVEX.advice}")


def refit_rows(job: Job, method: Method) -> None:
    """Refits every pending row, until it meets the need or the solver gives up."""
    problem = job.problem
    width, classes = problem.features.width, problem.num_classes
    matrix = hessians.solving_entries(problem)
    lanes = count_lanes(problem, 16 * problem.num_rows * classes + 4 * matrix)
    size, threads = lanes, 1
    if on_cpu(problem) and isinstance(method, Relay | CoordinateAscent):
        lanes, size, threads = 1, CHUNK // 4, count_threads(problem)

    kernel = functools.partial(
        _balls, problem, method, job.full, lanes, job.score_tol, job.max_steps
    )
    for rows, (balls, convex) in in_chunks(kernel, job.pending(), size, threads):
        require_convexity(convex)
        job.record(rows, balls, refitted=True)
