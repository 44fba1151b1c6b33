"""Holding out each row in turn."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxmc.hessians import _dense
from jaxmc.loo import LeaveOneOut
from jaxmc.loo._driver import leave_out_quietly, polish, undecided
from jaxmc.loo._lanes import count_threads, on_cpu, on_threads
from jaxmc.losses import MaxEnt
from jaxmc.problems import FlatProblem
from jaxmc.selection._grid import Point
from jaxmc.selection._path import Settings, shortfall
from jaxmc.selection._verdict import Trial, Verdict
from jaxmc.solvers import Solution
from jaxmc.solvers._record import record

# The entries of the Hessians, or of the scores, of the points that are worked on at once.
_SHARED_ENTRIES = 2**22


def leave_each_out(
    problem: FlatProblem,
    counted: np.ndarray,
    path: list[Point],
    settings: Settings,
    progress: Callable[[int, int], Any],
) -> Iterator[Trial]:
    """The trial of each point."""
    num_rows, threads = problem.num_rows, _count_points(problem, settings)

    def run(job: tuple[int, Solution]) -> LeaveOneOut:
        index, solution = job

        def report(done: int, _: int) -> None:
            progress(index * num_rows + done, len(path) * num_rows)

        return leave_out_quietly(
            path[index].of(problem),
            solution,
            need=settings.need,
            solver=settings.solver,
            max_steps=settings.max_steps,
            progress=report if threads == 1 else None,
        )

    jobs = enumerate(_full_fits(problem, path, settings))
    for done, loo in enumerate(
        map(run, jobs) if threads == 1 else on_threads(run, jobs, threads), 1
    ):
        progress(done * num_rows, len(path) * num_rows)
        # A certified prediction is decided, however far off the estimate of its margin may be.
        verdict = Verdict(loo.prediction, loo.margin, np.where(loo.certified, 0, loo.score_error))
        cause = shortfall(loo.solution)
        met = loo.converged if settings.need == "estimates" else verdict.decided
        if cause is None and (left := np.count_nonzero(counted & ~met)):
            cause = f"{left} held-out rows are undecided: {undecided()}"
        yield Trial(verdict, cause, [record(loo.solution)], loo.solution, loo)


def _full_fits(base: FlatProblem, path: list[Point], settings: Settings) -> Iterator[Solution]:
    """Each from its neighbour's, by the method and to the precision that `leave_one_out` wants."""
    solution: Solution | None = None
    corner = solution
    for point in path:
        problem, first = point.of(base), point.C == path[0].C
        start = corner if first else solution
        solution = polish(problem, start, None, settings.solver, settings.max_steps, settings.need)[
            0
        ]
        corner = solution if first else corner
        yield solution


def _count_points(problem: FlatProblem, settings: Settings) -> int:
    """The points to work on at once. Small dense maxent spends most of its time on its Hessian,
    where it keeps one core busy. Other refits spread over the cores by themselves."""
    fast = type(problem.loss) is MaxEnt and problem.euclidean and settings.solver is None
    if not (fast and _dense.can_store(problem) and on_cpu(problem)):
        return 1
    width, classes = problem.params_shape
    entries = (width * classes) ** 2 + problem.num_rows * classes
    return max(min(count_threads(problem), _SHARED_ENTRIES // entries), 1)
