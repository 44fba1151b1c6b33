"""The peer's fastest settings that solve a task: its solver, threads and loosest tolerance."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import peer
from benchmarks.objective import Task
from benchmarks.processes import messages_within, num_cores

_SMALLEST_TOL = 1e-13
_MAX_STRIDE = 4
# One timing is noisy, so settings this close to the fastest are timed again.
_CLOSE = 1.25


class Trial(NamedTuple):
    """A fit at the `rung`th tolerance of its solver's ladder."""

    setting: peer.Setting
    rung: int
    seconds: float
    excess: float


def finalists(task: Task) -> list[Trial]:
    """The fastest accurate trial, and any that are about as fast."""
    smooth = [*peer.batch_solvers(task.data.x, task.data.y), "sag", "saga"]
    if task.intercept:
        # On unscaled columns the first-order solvers are slow, and a fast rival cuts them short.
        smooth.sort(key="newton-cholesky".__ne__)
    found: list[Trial] = []
    best = math.inf
    for solver in smooth if task.loss == "max_ent" else ["liblinear"]:
        rung = _first_rung(task, solver)
        uses_blas = solver not in ("liblinear", "sag", "saga")
        for threads in sorted({1, num_cores()}) if uses_blas else [1]:
            trial = _climb(task, solver, threads, rung, best)
            if trial.excess <= task.tol:
                found.append(trial)
                best = min(best, trial.seconds)
            if trial.seconds > num_cores() * best:
                break
            rung = trial.rung  # Threads change the time, and not the iterates.
    if not found:
        raise RuntimeError(f"no setting of the peer comes within {task.tol:g} of the optimum")
    return [trial for trial in found if trial.seconds <= _CLOSE * best]


def within(seconds: float, task: Task) -> tuple[float, bool, str]:
    """The search on all threads, with that long for each of the likely solvers.

    Returns:
        The peer's seconds, whether they are only a lower bound, and what each solver reached.
    """
    best, bound, notes = math.inf, math.inf, []
    smooth = ["saga"] if task.l1_ratio else ["newton-cg", "lbfgs"]
    for solver in smooth if task.loss == "max_ent" else ["liblinear"]:
        messages, silence = messages_within(seconds, _report, task, solver, best)
        trials = [message for message in messages if isinstance(message, Trial)]
        if accurate := [trial for trial in trials if trial.excess <= task.tol]:
            shown = min(accurate, key=lambda trial: trial.seconds)
            best = min(best, shown.seconds)
        else:
            shown = trials[-1] if trials else None
            # An unfinished fit bounds the time only if no looser tolerance is left to try.
            needed = shown is None or messages[-1] == shown.rung + 1
            bound = min(bound, max(shown.seconds if shown else 0, silence if needed else 0))
        notes.append(
            f"{shown.setting}: {shown.excess:.1e} in {shown.seconds:.3g} s"
            if shown
            else f"{solver}: no fit in {silence:.3g} s"
        )
    return min(best, bound), bound < best, "; ".join(notes)


def _report(send: Callable[[Any], None], task: Task, solver: str, best: float) -> None:
    threads = 1 if solver in ("liblinear", "saga") else num_cores()
    _climb(task, solver, threads, _first_rung(task, solver), best, send)


def _climb(
    task: Task,
    solver: str,
    threads: int,
    rung: int,
    best: float,
    send: Callable[[Any], None] = lambda message: None,
) -> Trial:
    """The loosest accurate trial from `rung` on, or an inaccurate one that is slower than `best`.

    It sends each rung before its fit, and each trial after it.
    """

    def attempt(rung: int) -> Trial:
        send(rung)
        tol = 10 ** (-rung / _rungs_per_decade(solver))
        setting = peer.Setting(solver, tol, threads, task.l1_ratio, task.intercept)
        seconds, params = peer.fit(setting, task.data.x, task.data.y, task.C)
        trial = Trial(setting, rung, seconds, task.excess(params))
        send(trial)
        return trial

    too_loose, trial = rung - 1, attempt(rung)
    while not trial.excess <= task.tol:
        if trial.seconds > best or trial.setting.tol < _SMALLEST_TOL or np.isnan(trial.excess):
            return trial
        # The excess falls about as the square of the tolerance, or more slowly. A stochastic
        # solver's tolerance says little about its time, so it goes rung by rung.
        stride = _rungs_per_decade(solver) * math.log10(trial.excess / task.tol) / 2
        stride = 1 if solver in ("sag", "saga") else int(np.clip(stride, 1, _MAX_STRIDE))
        too_loose, trial = trial.rung, attempt(trial.rung + stride)
    while trial.rung - too_loose > 1:
        middle = attempt((too_loose + trial.rung) // 2)
        if middle.excess <= task.tol:
            trial = middle
        else:
            too_loose = middle.rung
    return trial


def _rungs_per_decade(solver: str) -> int:
    return 4 if solver == "liblinear" else 2


def _first_rung(task: Task, solver: str) -> int:
    """A tolerance of 1, or for a test of the gradient the loosest that fails at W = 0."""
    if solver in ("liblinear", "sag", "saga"):
        return 0
    x, y = task.data.x, task.data.y
    share = x.sum(axis=0) / (y.max() + 1)
    largest = max(np.abs(x[y == label].sum(axis=0) - share).max() for label in range(y.max() + 1))
    return math.ceil(-_rungs_per_decade(solver) * math.log10(largest / len(y)))
