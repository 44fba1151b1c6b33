"""Single fits, against scikit-learn at equal accuracy or against another fit of our own.

scikit-learn is imported only once our peak memory is recorded.
"""

import functools
import math
from typing import Any

import numpy as np

import jaxmc
from benchmarks import memory, ours
from benchmarks.datasets import Data
from benchmarks.objective import Task, primal_value
from benchmarks.table import Row
from benchmarks.timing import Effort, in_turns, later_calls


def against_peer(data: Data, effort: Effort, loss: str, C: float, intercept: Any = False) -> Row:
    fit = functools.partial(ours.fit, data, loss, ours.TOL[loss], C=C, intercept=intercept)
    first, solution = fit()
    peak = memory.peak_bytes()
    task, notes = _judge(data, loss, C, solution, tighter=100)
    from benchmarks import peer, peer_search

    trials = peer_search.finalists(task)
    peers = [functools.partial(peer.fit, trial.setting, data.x, data.y, C) for trial in trials]
    later, *others = in_turns(effort, fit, *peers)
    other, trial = min(zip(others, trials, strict=True))
    notes += f"; {trial.setting}: {trial.excess:.1e}"
    return Row(first, later, other, later / other, peak, notes)


def against_peer_once(data: Data, effort: Effort, loss: str, C: float) -> Row:
    """For fits of many seconds: the search is short, and the peer is timed once."""
    fit = functools.partial(ours.fit, data, loss, ours.TOL[loss], C=C)
    first, solution = fit()
    later, peak = later_calls(effort, first, fit), memory.peak_bytes()
    task, notes = _judge(data, loss, C, solution, tighter=10)
    from benchmarks import peer

    def trial(setting: peer.Setting) -> tuple[float, bool]:
        seconds, params = peer.fit(setting, data.x, data.y, C)
        return seconds, task.excess(params) <= task.tol

    setting = peer.remembered(effort, lambda: peer.quick_search(loss == "max_ent", trial))
    other, accurate = trial(setting)
    notes += f"; {setting}" + ("" if accurate else ", which is not accurate")
    return Row(first, later, other, later / other, peak, notes)


def against_slow_peer(data: Data, effort: Effort, loss: str, l1_ratio: float = 0) -> Row:
    """The peer is timed once, under a time limit."""
    fit = functools.partial(ours.fit, data, loss, ours.TOL[loss], **_penalty(l1_ratio))
    first, solution = fit()
    peak = memory.peak_bytes()
    later = later_calls(effort, first, fit)
    task, notes = _judge(data, loss, 1.0, solution, tighter=10, l1_ratio=l1_ratio)
    from benchmarks import peer_search

    other, is_bound, reached = peer_search.within(effort.peer_seconds, task)
    ratio = f"< {math.ceil(100 * later / other) / 100:.2f} of the time" if is_bound else None
    return Row(first, later, other, ratio or later / other, peak, f"converged, {notes}; {reached}")


def against_itself(data: Data, effort: Effort, tol: float, loss: str, change: dict) -> Row:
    """A fit with changed options, against the plain one."""
    options: dict[str, Any] = {"loss": loss, "tol": tol}
    fit = functools.partial(ours.fit, data, **options | change)
    plain = functools.partial(ours.fit, data, **options)
    first, solution = fit()
    peak = memory.peak_bytes()
    notes = f"{solution.steps} steps against {plain().result.steps}, to a gap of {tol:.0e}"
    later, other = in_turns(effort, fit, plain)
    return Row(first, later, other, later / other, peak, notes)


def _penalty(l1_ratio: float) -> dict[str, Any]:
    return {"regularizer": jaxmc.regularizers.ElasticNet(l1_ratio)} if l1_ratio else {}


def _judge(
    data: Data, loss: str, C: float, solution: jaxmc.Solution, tighter: float, l1_ratio: float = 0
) -> tuple[Task, str]:
    """Brackets the optimum by a tighter fit, and checks `solution` as the peer will be checked."""
    tol = ours.TOL[loss]
    intercept = len(solution.params) > data.x.shape[1]
    problem = ours.make_problem(data, loss, C, intercept=intercept and "free", **_penalty(l1_ratio))
    tight = jaxmc.solve(problem, tol=tol / tighter, init=solution)
    task = Task(data, loss, C, tol, float(tight.dual_value), l1_ratio, intercept)
    if not 0 <= (width := task.excess(np.asarray(tight.params))) <= 1.01 * tol / 10:
        raise RuntimeError(f"the tighter fit brackets the optimum only to {width:.1e}")
    params = np.asarray(solution.params)
    value = primal_value(data, loss, C, params, l1_ratio)
    if not math.isclose(value, solution.primal_value, rel_tol=1e-9):
        raise RuntimeError("jaxmc's objective is not that of NumPy")
    if not (excess := task.excess(params)) <= tol:
        raise RuntimeError(f"jaxmc is {excess:.1e} above the optimum")
    return task, f"{solution.steps} steps, {excess:.1e} above the optimum"
