"""The max hinge with an RBF kernel, against scikit-learn's SVC."""

import functools
from typing import Any

import numpy as np

import jaxmc
from benchmarks import memory, ours
from benchmarks.datasets import Data
from benchmarks.suites.leave_one_out import SCORE_TOL, speedup
from benchmarks.table import Row
from benchmarks.timing import Effort, Timed, in_turns, timed

_SAMPLE = 40


def against_svc(data: Data, effort: Effort, tol: float) -> Row:
    kernel = jaxmc.kernels.RBF(gamma := _gamma(data))
    fit = functools.partial(ours.fit, data, "max_hinge", tol, kernel=kernel)
    first, solution = fit()
    peak = memory.peak_bytes()
    svc = _svc(gamma, data.x, data.y).result
    later, other = in_turns(effort, fit, lambda: _svc(gamma, data.x, data.y))
    notes = "no test rows"
    if data.x_test is not None:
        model = jaxmc.make_model(ours.make_problem(data, "max_hinge", kernel=kernel), solution)
        found = jaxmc.predict(model, data.x_test), svc.predict(data.x_test)
        errors = (np.mean(prediction != data.y_test) for prediction in found)
        notes = "test error {:.2%} against {:.2%}".format(*errors)
    return Row(first, later, other, later / other, peak, notes)


def against_svc_loop(data: Data, effort: Effort) -> Row:
    kernel, num_rows = jaxmc.kernels.RBF(gamma := _gamma(data)), len(data.y)
    run = functools.partial(
        ours.leave_one_out, data, "max_hinge", "predictions", SCORE_TOL, kernel=kernel
    )
    first, loo = run()
    peak = memory.peak_bytes()
    rows = np.random.default_rng(0).choice(num_rows, _SAMPLE, replace=False)

    def refits() -> Timed:
        rests = ((np.delete(data.x, row, 0), np.delete(data.y, row)) for row in rows)
        return Timed(sum(_svc(gamma, *rest).seconds for rest in rests), None)

    later, sampled = in_turns(effort, run, refits)
    for row in np.argsort(loo.margin)[:_SAMPLE:4]:
        options = {"kernel": kernel, "weights": np.arange(num_rows) != row}
        problem = ours.make_problem(data, "max_hinge", **options)
        solution = ours.fit(data, "max_hinge", 1e-8, **options).result
        scores = jaxmc.scores(jaxmc.make_model(problem, solution), data.x[row])
        slack = 2 * np.sqrt(solution.gap / problem.lam)
        if np.ptp(loo.scores[row] - scores) > loo.score_error[row] + slack:
            raise RuntimeError("jaxmc's scores are outside their certified bounds")
    other, met = sampled / _SAMPLE * num_rows, loo.converged.mean()
    notes = f"{met:.2%} certified, {loo.refitted.sum()} refits"
    return Row(first, later, other, speedup(later, other, met), peak, notes)


def _gamma(data: Data) -> float:
    """scikit-learn's default."""
    return 1 / (data.x.shape[1] * data.x.var())


def _svc(gamma: float, x: Any, y: np.ndarray) -> Timed:
    from sklearn.svm import SVC

    return timed(lambda: SVC(C=1.0, gamma=gamma).fit(x, y))
