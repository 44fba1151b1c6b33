"""The host driver: polish, screen, then refit what is left, cheapest method first."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxmc import _dispatch, _inputs
from jaxmc._numerics.rounding import is_double
from jaxmc.hessians import _dense, _lists
from jaxmc.loo._ball import screen
from jaxmc.loo._job import Job
from jaxmc.loo._journal import Journal, Start
from jaxmc.loo._lanes import one_blas_thread
from jaxmc.loo._refit import (
    refit_rows,
    require_convexity,
    require_uniqueness,
    resolve,
    resolve_score_tol,
)
from jaxmc.loo._result import LeaveOneOut, summarize
from jaxmc.loo._stages import (
    _dual_screen,
    _joint_newton,
    _newton_screen,
    _pivoting,
    _quasi_newton,
    _shared_ascent,
)
from jaxmc.loo._stages._working_set import Pairs
from jaxmc.losses import MaxEnt, MaxHinge, SumHinge
from jaxmc.problems import FlatProblem
from jaxmc.solvers import Solution, Solver, Status, _loop
from jaxmc.solvers._default import Method

# The share of the tolerance that the full solution's own error may use up.
_POLISH = 0.1


def leave_one_out(
    problem: FlatProblem,
    solution: Solution | None = None,
    *,
    rows: Any = None,
    need: str = "scores",
    score_tol: ArrayLike | None = None,
    solver: Solver | None = None,
    max_steps: ArrayLike | None = None,
    progress: Callable[[int, int], Any] | None = None,
) -> LeaveOneOut:
    """Solves, for each row k, the problem with that row's weight at zero and lam·n unchanged.

    This runs on the host and cannot be traced; `jaxmc.loo.refit` is the pure function for one row.

    Args:
        problem: from `make_problem`.
        solution: a start for the full solution, which is polished as far as screening needs.
        rows: the indices to leave out, one at a time; by default all.
        need: "scores" certifies each row's prediction, and each difference of its scores to
            within `score_tol`. "predictions" certifies the prediction alone, which is faster.
        score_tol: by default 1e-2 in float64 and 0.5 in float32.
        solver: a solver for the polish and for every refit. The default is far faster, because
            its refits share work.
        max_steps: the cap on the steps of the polish and of each attempt at a refit.
        progress: called with the number of finished rows and the total, as they finish.
    """
    if _inputs.is_traced(jax.tree.leaves((problem, solution, rows, score_tol, max_steps))):
        raise ValueError("leave_one_out cannot be traced: under jit or vmap use jaxmc.loo.refit")
    rows = _checked_rows(rows, problem.num_rows)
    start = polish(problem, solution, need, score_tol, solver, max_steps)
    return finish(problem, start, rows, Journal(progress=progress))


def polish(
    problem: FlatProblem,
    solution: Solution | None,
    need: str,
    score_tol: ArrayLike | None,
    solver: Solver | None,
    max_steps: ArrayLike | None,
    *,
    as_it_is: bool = False,
) -> Start:
    """The first half of `leave_one_out`. A solution taken `as_it_is` is only certified again."""
    if need not in ("scores", "predictions"):
        raise ValueError(f'need must be "scores" or "predictions", but got {need!r}')
    score_tol = np.asarray(resolve_score_tol(problem, score_tol))
    require_uniqueness(problem)
    method, max_steps = resolve(problem, solver, max_steps)

    start = _loop.starting_point(problem, solution)
    require_convexity(solution is None or solution.status != int(Status.NOT_CONVEX))

    with one_blas_thread():
        polished, full = _loop.solve_to(
            problem,
            method,
            *start,
            np.array(_loop.default_tol(problem), problem.dtype),
            np.array(_POLISH * score_tol, problem.dtype),
            resolve(problem, solver, 0)[1] if as_it_is else max_steps,
        )
        require_convexity(full.convex)
    if need == "predictions":
        score_tol = np.full_like(score_tol, np.inf)
    solution = solution if as_it_is and solution is not None else polished
    return Start(solution, full, method, score_tol, max_steps, solver is None)


@_dispatch.generic
def finish(problem: FlatProblem, start: Start, rows: np.ndarray, journal: Journal) -> LeaveOneOut:
    """The second half: the result for these rows."""
    with one_blas_thread():
        job = Job(problem, start, screen(problem, start.full), rows, journal)
        if start.share_work and np.isfinite(start.solution.gap) and len(job.pending()):
            _fast_paths(job, start.method)
        refit_rows(job, start.method)
        job.give_up()
        return summarize(job, rows, start.solution)


def _fast_paths(job: Job, method: Method) -> None:
    """The methods whose refits share work: a factorisation that fits, or else trips to memory."""
    problem = job.problem
    if not problem.euclidean:
        return
    if type(problem.loss) is MaxEnt and _dense.can_store(problem):
        metric = _newton_screen.make_metric(problem, job.full)
        _newton_screen.screen_rows(job, metric)
        _quasi_newton.refit_rows(job, metric)
    elif type(problem.loss) is MaxEnt and _lists.can_store(problem):
        if is_double(problem.dtype):
            _joint_newton.refit_rows(job)
    elif type(problem.loss) in (SumHinge, MaxHinge):
        pairs = Pairs(problem, job.full)
        if 2 * pairs.num_free <= _pivoting.MAX_SIZE:
            if np.isinf(job.score_tol):
                _dual_screen.screen_rows(job, pairs)
            _pivoting.refit_rows(job, pairs)
        else:
            _shared_ascent.refit_rows(job, method)


def _checked_rows(rows: Any, num_rows: int) -> np.ndarray:
    if rows is None:
        return np.arange(num_rows)
    rows = np.atleast_1d(_inputs.as_numbers(rows, "rows"))
    if rows.dtype == bool:
        raise ValueError("rows must be indices: turn a boolean mask into them with np.flatnonzero")
    if rows.ndim != 1 or not rows.size:
        raise ValueError(f"rows must be a non-empty list of indices, but has shape {rows.shape}")
    return _inputs.as_indices(rows, "rows", num_rows).astype(int)
