"""Leaving out random groups of equal size, against scikit-learn's loop of refits."""

import functools

import numpy as np

import jaxmc
from benchmarks import memory, ours, peer
from benchmarks.datasets import Data
from benchmarks.peer import Setting
from benchmarks.suites.leave_one_out import SCORE_TOL, describe_stages
from benchmarks.table import INVALID, Row
from benchmarks.timing import Effort, Timed, first_and_later, timed

# The peer's setting is chosen on this many groups, and timed on at least as many.
_CHECKED = 5
_REFERENCE_TOL = 1e-3


def against_loop(data: Data, effort: Effort, count: int, loss: str, C: float) -> Row:
    """Our time includes the full fit. The peer's does not: it is handed the warm start."""
    groups = jaxmc.loo.folds(data.y, count, stratify=False)

    def run() -> jaxmc.LeaveOneOut:
        problem = ours.make_problem(data, loss, C)
        return jaxmc.leave_one_out(problem, groups=groups, score_tol=SCORE_TOL)

    first, later, loo = first_and_later(effort, functools.partial(timed, run))
    peak, met, smooth = memory.peak_bytes(), loo.converged.mean(), loss == "max_ent"
    start = np.asarray(loo.solution.params) if smooth else None

    def refit(setting: Setting, group: int) -> Timed:
        rest = groups != group
        seconds, params = peer.fit(setting, data.x[rest], data.y[rest], C, start)
        return Timed(seconds, data.x[~rest] @ params)

    # That the peer comes near these scores at all is a check of ours.
    checked = np.flatnonzero(groups < _CHECKED)
    options = {"groups": groups, "rows": checked, "score_tol": _REFERENCE_TOL}
    exact = jaxmc.leave_one_out(ours.make_problem(data, loss, C), loo.solution, **options)
    errors = np.ptp(loo.scores[checked] - exact.scores, axis=1)
    if np.any(errors > loo.score_error[checked] + exact.score_error):
        raise RuntimeError("jaxmc's scores are outside their certified bounds")

    def trial(setting: Setting) -> tuple[float, bool]:
        times = []
        for group in range(_CHECKED):
            seconds, scores = refit(setting, group)
            times.append(seconds)
            if np.ptp(scores - exact.scores[groups[checked] == group], axis=1).max() > SCORE_TOL:
                return np.mean(times), False
        return np.mean(times), True

    setting, times = peer.remembered(effort, lambda: peer.quick_search(smooth, trial)), []
    while len(times) < count and (len(times) < _CHECKED or sum(times) < 2 * effort.budget):
        times.append(refit(setting, len(times)).seconds)
    other = count * float(np.mean(times))
    notes = f"{met:.2%} met their need; {describe_stages(loo)}; {setting}, on {len(times)} groups"
    ratio = f"{other / later:.1f}x faster" if met >= 0.999 else INVALID
    return Row(first, later, other, ratio, peak, notes)
