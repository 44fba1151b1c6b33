"""Influence and jackknife+ sets of maxent, for rows that are held out of the data at random."""

import functools
import math

import numpy as np
from scipy.special import softmax

import jaxmc
from benchmarks import memory, ours
from benchmarks.datasets import Data
from benchmarks.suites.leave_one_out import SCORE_TOL
from benchmarks.table import INVALID, Row
from benchmarks.timing import Effort, Timed, first_and_later, timed

_ALPHA = 0.1
# The least correlation with exact refits, and the least share of certified sets.
_LEAST = 0.99
# Exact refits are made for this many random rows, and for the rows of most influence.
_RANDOM, _STRONGEST = 32, 6
# The peer's setting is chosen on this many rows, and timed on at least as many.
_CHECKED = 4
# The references' relative gap, and how far off that may leave a loss.
_TIGHT, _SLACK = 1e-10, 1e-3


def influence_against_fit(data: Data, effort: Effort, C: float, count: int) -> Row:
    """Our time starts from a solution. It is compared with the time of the fit that gave it."""
    data = _held_out(data, count)
    fit = functools.partial(ours.fit, data, "max_ent", ours.TOL["max_ent"], C=C)
    _, fit_seconds, solution = first_and_later(effort, fit)
    problem = ours.make_problem(data, "max_ent", C)
    run = functools.partial(jaxmc.influence, problem, solution, data.x_test, data.y_test)
    first, later, result = first_and_later(effort, functools.partial(timed, run))
    peak, solution = memory.peak_bytes(), jaxmc.solve(problem, init=solution, tol=_TIGHT)

    def losses(params: np.ndarray) -> np.ndarray:
        return np.asarray(problem.loss(data.x_test @ params, data.y_test))

    def correlation(rows: np.ndarray) -> float:
        exact = np.array([losses(_without(problem, solution, row)) for row in rows]).T
        exact -= losses(np.asarray(solution.params))[:, None]
        if np.any(abs(exact - result.loss_change[:, rows]) > result.error[:, rows] + _SLACK):
            raise RuntimeError("jaxmc's influences are outside their certified bounds")
        return np.corrcoef(exact.ravel(), result.loss_change[:, rows].ravel())[0, 1]

    random = correlation(np.random.default_rng(0).choice(len(data.y), _RANDOM, replace=False))
    strongest = correlation(np.argsort(abs(result.loss_change).max(0))[-_STRONGEST:])
    notes = f"correlation with exact refits {random:.4f} on {_RANDOM} random rows, and "
    notes += f"{strongest:.4f} on the {_STRONGEST} of most influence; median error bound "
    notes += f"{np.median(result.error):.1e}"
    ratio = f"{later / fit_seconds:.1f} fits" if random >= _LEAST else INVALID
    return Row(first, later, fit_seconds, ratio, peak, notes)


def jackknife_against_loop(data: Data, effort: Effort, C: float, count: int) -> Row:
    """Our time includes the full fit. The peer's does not: it is handed the warm start."""
    data = _held_out(data, count)

    def run() -> jaxmc.conformal.PredictionSets:
        problem = ours.make_problem(data, "max_ent", C)
        return jaxmc.conformal.jackknife_plus(problem, None, data.x_test, alpha=_ALPHA)

    first, later, result = first_and_later(effort, functools.partial(timed, run))
    peak, certified = memory.peak_bytes(), result.certified.mean()
    other, setting = _peer_loop(data, effort, C)
    notes = f"{certified:.1%} certified; at α = {_ALPHA}, {_describe(result.sets, data)}; split "
    notes += f"conformal on halves, {_describe(_split_conformal(data, C), data)}; {setting}"
    ratio = f"{other / later:.0f}x faster" if certified >= _LEAST else INVALID
    return Row(first, later, other, ratio, peak, notes)


def _held_out(data: Data, count: int) -> Data:
    """In a random order."""
    new, rest = np.split(np.random.default_rng(0).permutation(len(data.y)), [count])
    return Data(data.x[rest], data.y[rest], data.x[new], data.y[new])


def _without(problem: jaxmc.Problem, solution: jaxmc.Solution, row: int) -> np.ndarray:
    """The parameters of an ordinary fit, which shares nothing with the screens and their refits."""
    return np.asarray(jaxmc.solve(problem.without(np.int32(row)), init=solution, tol=_TIGHT).params)


def _describe(sets: np.ndarray, data: Data) -> str:
    covered = sets[np.arange(len(sets)), data.y_test].mean()
    return f"coverage {covered:.1%} and mean size {sets.sum(1).mean():.3f}"


def _split_conformal(data: Data, C: float) -> np.ndarray:
    """Fits on half of the rows, and takes the threshold of 1 - Pr(label) from the other half."""
    half = len(data.y) // 2
    options = {"C": C, "num_classes": int(data.y.max()) + 1}
    fit = ours.fit(Data(data.x[:half], data.y[:half]), "max_ent", ours.TOL["max_ent"], **options)
    held, new = (1 - softmax(x @ np.asarray(fit.result.params), 1) for x in (data.x, data.x_test))
    ranked = np.sort(held[np.arange(len(held)), data.y][half:])
    return new <= ranked[math.ceil((1 - _ALPHA) * (len(ranked) + 1)) - 1]


def _peer_loop(data: Data, effort: Effort, C: float) -> tuple[float, str]:
    """The seconds of all refits, at a setting that gets every score right to `SCORE_TOL`."""
    from benchmarks import peer

    problem = ours.make_problem(data, "max_ent", C)
    solution = jaxmc.solve(problem, tol=_TIGHT)
    start = np.asarray(solution.params)

    def refit(setting: peer.Setting, row: int) -> Timed:
        rest = np.arange(len(data.y)) != row
        return peer.fit(setting, data.x[rest], data.y[rest], C, start)

    def search() -> peer.Setting:
        # The votes that decide a set are those of the rows near the threshold.
        place = int((1 - _ALPHA) * len(data.y))
        rows = np.argsort(np.asarray(solution.dual).sum(1))[place : place + _CHECKED]
        exact = {row: _without(problem, solution, row) for row in rows}

        def trial(setting: peer.Setting) -> tuple[float, bool]:
            times = []
            for row in rows:
                seconds, params = refit(setting, row)
                times.append(seconds)
                errors = np.vstack([data.x_test, data.x[row]]) @ (params - exact[row])
                if np.ptp(errors, axis=1).max() > SCORE_TOL:
                    return np.mean(times), False
            return np.mean(times), True

        return peer.quick_search(True, trial)

    setting, times = peer.remembered(effort, search), []
    while len(times) < min(effort.sample, len(data.y)):
        times.append(refit(setting, len(times)).seconds)
        if len(times) >= _CHECKED and sum(times) > 2 * effort.budget:
            break
    return len(data.y) * float(np.mean(times)), f"{setting}, on {len(times)} rows"
