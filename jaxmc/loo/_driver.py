"""The one driver: check the request, polish the full solution, and have the rows settled."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxmc import _inputs, _names
from jaxmc._numerics.blas import one_blas_thread
from jaxmc._numerics.compile import jit, optimizing
from jaxmc._numerics.rounding import is_double
from jaxmc.hessians import can_store
from jaxmc.loo._demotion import demoted
from jaxmc.loo._groups import are_in_groups, checked_groups, warn_of_lone_classes
from jaxmc.loo._journal import Journal, Record
from jaxmc.loo._lanes import on_cpu
from jaxmc.loo._refit import require_convexity, require_uniqueness, resolve, resolve_score_tol
from jaxmc.loo._result import LeaveOneOut, summarize
from jaxmc.loo._settling import settle_rows
from jaxmc.loo._stages._base import Options
from jaxmc.loo._stages._rehearsal import rehearsing
from jaxmc.losses import MaxEnt
from jaxmc.problems import Certificate, FlatProblem, Problem
from jaxmc.problems._promotion import densified, has_double, promoted
from jaxmc.solvers import Solution, Solver, Status, _loop
from jaxmc.solvers._default import Method, Relay
from jaxmc.solvers._stiff import _route, _units

# The share of the tolerance that the full solution's own error may use up.
_POLISH = 0.1
# The share of it that a promoted problem leaves for rounding its results to float32.
_ROUNDING = 0.01
# A row that falls short with a smaller `score_error` is a near tie, whatever the columns' units.
_NEAR_TIE = 1e-4
# The features' stored entries times the classes, from which leaving each row out is a long task.
_LONG, _LONG_HINGE = 2**23, 2**21
NEEDS = ("scores", "predictions", "estimates")


def leave_one_out(
    problem: Problem,
    solution: Solution | None = None,
    *,
    rows: Any = None,
    groups: Any = None,
    need: str = "scores",
    score_tol: ArrayLike | None = None,
    solver: Solver | None = None,
    max_steps: ArrayLike | None = None,
    max_seconds: float | None = None,
    progress: Callable[[int, int], Any] | None = None,
    journal: Journal | None = None,
) -> LeaveOneOut:
    """Solves, for each row k, the problem with that row's weight at zero and lam·n unchanged.

    This runs on the host and cannot be traced; `jaxmc.loo.refit` is the pure function for one row.
    With x64 on, a float32 problem is worked on in float64, and gets float32 results.

    Args:
        problem: from `make_problem`.
        solution: a start for the full solution, which is polished as far as screening needs.
        rows: the indices to leave out, one at a time; by default all.
        groups: a number or text for each row of the problem. Each of `rows` is then scored by the
            fit without its whole group. `jaxmc.loo.folds` makes groups for k folds.
        need: "scores" certifies each row's prediction, and each difference of its scores to
            within `score_tol`. "predictions" certifies the prediction alone, which is faster.
            "estimates" makes no refit: it estimates the scores, with true but wide bounds.
        score_tol: by default 1e-2, or 0.5 where the work is in float32.
        solver: a solver for the polish and for every refit. The default is far faster, because
            its refits share work.
        max_steps: the cap on the steps of the polish and of each attempt at a refit.
        max_seconds: refitting stops about this long after the call. The full fit and the estimates
            are always finished, so every row has scores and true bounds.
        progress: called with the number of finished rows and the total, as they finish.
        journal: a `jaxmc.loo.Journal`, to save finished rows, resume from them, or spread the
            work over devices.

    Warns:
        UserWarning: if rows stay uncertified in float32 with x64 off, if a column is too large
            for float64, or if a class lies in one group only.
    """
    loo = leave_out_quietly(
        problem,
        solution,
        rows=rows,
        groups=groups,
        need=need,
        score_tol=score_tol,
        solver=solver,
        max_steps=max_steps,
        max_seconds=max_seconds,
        progress=progress,
        journal=journal,
    )
    if groups is not None:
        warn_of_lone_classes(problem, checked_groups(problem, groups), loo.rows)
    left = np.count_nonzero(~loo.certified & ~loo.converged)
    if left and not (loo.timed_out or is_double(problem.dtype) or has_double()):
        _names.warn(f"{left} rows are not certified: {undecided(problem, loo)}")
    elif solver is None and max_steps is None and (cause := blamed_column(problem, loo)):
        short = f"{np.count_nonzero(~loo.converged)} rows did not meet their need."
        _names.warn(f"{short} {cause} {_units.remedy(promoted(problem))}", _units.UnitsWarning)
    return loo


def blamed_column(
    problem: Problem, loo: LeaveOneOut, names: Sequence[Any] | None = None
) -> str | None:
    """Which column is too large for float64, if that may be why rows fell short of their need."""
    if loo.timed_out or not (~loo.converged & (loo.score_error > _NEAR_TIE)).any():
        return None
    working = promoted(problem)
    return _units.blame(working, names) if is_double(working.dtype) else None


def undecided(problem: Problem, loo: LeaveOneOut) -> str:
    """Why rows fall short of their need, and the remedy."""
    causes = "they are exact ties, or stopped at max_steps or at the rounding floor."
    if cause := blamed_column(problem, loo):
        return f"{causes} {cause} {_units.remedy(promoted(problem))}"
    if has_double():
        return f"{causes} Raise max_steps, or use a lower C, scaled features or float64."
    remedy = 'jax.config.update("jax_enable_x64", True), which certifies float32 data in float64'
    return f"{causes} The likeliest remedy is {remedy}."


@one_blas_thread()
def leave_out_quietly(
    problem: Problem,
    solution: Solution | None = None,
    *,
    rows: Any = None,
    groups: Any = None,
    need: str = "scores",
    score_tol: ArrayLike | None = None,
    solver: Solver | None = None,
    max_steps: ArrayLike | None = None,
    max_seconds: float | None = None,
    progress: Callable[[int, int], Any] | None = None,
    journal: Journal | None = None,
) -> LeaveOneOut:
    """`leave_one_out`, for callers that report its shortfalls in their own way."""
    if _inputs.is_traced(jax.tree.leaves((problem, solution, rows, score_tol, max_steps))):
        raise ValueError(
            "leave_one_out cannot be traced: under jit or vmap use jaxmc.loo.refit, and for a "
            "gradient jaxmc.loo.estimated_loss"
        )
    deadline = time.monotonic() + checked_seconds(max_seconds)
    rows = _checked_rows(rows, problem.num_rows)
    groups = None if groups is None else checked_groups(problem, groups)
    in_groups = are_in_groups(groups, rows)
    require_need(need)
    given, problem = problem, promoted(problem)
    score_tol = np.asarray(resolve_score_tol(problem, score_tol))
    asked = float(score_tol)
    if problem is not given:
        score_tol = np.asarray((1 - _ROUNDING) * score_tol)
    journal, refits = journal or Journal(), need != "estimates"
    method, cap = resolve(problem, solver, max_steps, far=in_groups)
    options = Options(
        method=method,
        score_tol=np.full_like(score_tol, np.inf) if need == "predictions" else score_tol,
        max_steps=cap,
        share_work=solver is None or not refits,
        estimates=not refits or max_seconds is not None,
        refits=refits,
        deadline=deadline if refits else np.inf,
    )
    distinct, index = np.unique(rows, return_inverse=True)
    copies = np.bincount(index)
    records = _sound_records(problem, method, journal.records)
    with (
        optimizing(is_long(problem, len(distinct), need, in_groups)),
        contextlib.nullcontext() if in_groups else rehearsing(problem, options, distinct),
    ):
        if journal.solution is None:
            fitted = polish(problem, solution, score_tol, solver, max_steps, need, in_groups)
            solution, full = journal.begin(fitted[0]), fitted[1]
        else:
            solution = journal.solution
            full = polish(problem, solution, score_tol, solver, 0, in_groups=in_groups)[1]
        if not np.isfinite(solution.gap):
            options = options._replace(share_work=False)
        working, full = _framed(problem, full) if problem.free else (problem, full)
        if isinstance(working, FlatProblem) and (dense := densified(working)) is not working:
            working, full = dense, _recertified(dense, full)
        ledger = settle_rows(
            working, full, options, distinct, groups, copies, journal, records, progress
        )
    loo = summarize(problem, ledger, index, rows, solution, need)
    loo = dataclasses.replace(loo, score_tol=asked, groups=None if groups is None else groups[rows])
    if problem is given:
        return loo
    return demoted(loo, given, problem, asked if need == "scores" else np.inf)


def is_long(problem: Problem, questions: int, need: str, in_groups: bool) -> bool:
    """Whether that many held-out rows would keep optimised code busy for about a second."""
    entries = sum(map(np.size, jax.tree.leaves(problem.features))) * problem.num_classes
    pivots = not (problem.loss.smooth or in_groups or need == "estimates")
    return entries * questions / problem.num_rows >= (_LONG_HINGE if pivots else _LONG)


@jit
def _framed(problem: Problem, full: Certificate) -> tuple[Problem, Certificate]:
    """Scores and distances are the same in a frame, and its balls are far smaller."""
    framed, params = problem.framed(full.params)
    return framed, framed.certify(params, full.dual)


@jit
def _recertified(problem: Problem, full: Certificate) -> Certificate:
    """With this storage's rounding, and for a smooth loss with its maximiser as the dual."""
    return problem.certify(full.params, full.dual)


def _needs_maximizer(problem: Problem, method: Method) -> bool:
    """Newton screens read the loss's derivatives from the dual, so a solver's own will not do."""
    solvers = (method.first, method.second) if isinstance(method, Relay) else (method,)
    if not (isinstance(problem, FlatProblem) and any(solver.paired for solver in solvers)):
        return False
    plain = type(problem.loss) is MaxEnt and problem.euclidean and not problem.free
    return plain and (can_store(problem) or not on_cpu(problem))


def _sound_records(problem: Problem, method: Method, records: Sequence[Record]) -> Sequence[Record]:
    """Without those that a screen may have made from the solver's dual: docs/upgrading.md."""
    sound = [record for record in records if "revision" in record or "stage" not in record]
    if len(sound) == len(records) or not _needs_maximizer(problem, method):
        return records
    _names.warn(
        "Some saved rows are from an earlier jaxmc, whose bounds could be wrong for this problem "
        "and solver. They are computed again."
    )
    return sound


def require_need(need: str) -> None:
    """Refuses an unknown one."""
    if need not in NEEDS:
        raise ValueError(f'need must be "scores", "predictions" or "estimates", but got {need!r}')


def polish(
    problem: Problem,
    solution: Solution | None,
    score_tol: ArrayLike | None,
    solver: Solver | None,
    max_steps: ArrayLike | None,
    need: str = "scores",
    in_groups: bool = False,
) -> tuple[Solution, Certificate]:
    """The full solution, as precise as screening for this tolerance needs it. An ordinary fit
    is enough for estimates, and for the groups of a smooth loss, which screening seldom settles."""
    require_uniqueness(problem)
    method, max_steps = resolve(problem, solver, max_steps, far=True)
    start = _loop.starting_point(problem, solution)
    require_convexity(solution is None or solution.status != int(Status.NOT_CONVEX))
    tol = np.array(_loop.default_tol(problem), problem.dtype)
    score_tol = np.array(_POLISH * resolve_score_tol(problem, score_tol), problem.dtype)
    if need == "estimates" or (in_groups and problem.loss.smooth):
        score_tol = np.full_like(score_tol, np.inf)
    with one_blas_thread():
        solution, full = _route.solve_to(problem, method, *start, tol, score_tol, max_steps)
        require_convexity(full.convex)
        if _needs_maximizer(problem, method):
            full = _recertified(problem, full)
    return solution, full


def checked_seconds(max_seconds: Any) -> float:
    if max_seconds is None:
        return np.inf
    seconds = _inputs.as_numbers(max_seconds, "max_seconds")
    if seconds.ndim or seconds.dtype == bool or not seconds >= 0:
        raise ValueError(f"max_seconds must be a number, 0 or more, but got {max_seconds!r}")
    return float(seconds)


def _checked_rows(rows: Any, num_rows: int) -> np.ndarray:
    if rows is None:
        return np.arange(num_rows)
    rows = np.atleast_1d(_inputs.as_numbers(rows, "rows"))
    if rows.dtype == bool:
        raise ValueError("rows must be indices: turn a boolean mask into them with np.flatnonzero")
    if rows.ndim != 1 or not rows.size:
        raise ValueError(f"rows must be a non-empty list of indices, but has shape {rows.shape}")
    return _inputs.as_indices(rows, "rows", num_rows).astype(int)
