"""Choosing C for maxent by exact leave-one-out, against scikit-learn's `LogisticRegressionCV`.

The two hold out different rows, so equal accuracy is each against its own exact answer: every
held-out prediction must be that of the exact fit.
"""

import functools
from typing import NamedTuple

import numpy as np
from joblib.externals.loky import get_reusable_executor
from sklearn.model_selection import StratifiedKFold

import jaxmc.selection
from benchmarks import memory, peer
from benchmarks.datasets import Data
from benchmarks.peer_refits import Loop
from benchmarks.processes import num_cores
from benchmarks.table import INVALID, Row
from benchmarks.timing import Effort, Timed, in_turns, timed

GRID = np.logspace(-2, 2, 10)
FOLDS = 10
_CHECKED_ROWS = 5


class Setting(NamedTuple):
    """The peer's. Its cores go either to BLAS or to processes that each take whole folds."""

    solver: str
    tol: float
    threads: int = 1
    jobs: int = 1

    def __str__(self) -> str:
        return f"{self.solver}, tol {self.tol:.2g}, {self.threads} thread(s), {self.jobs} job(s)"


def against_cross_validation(data: Data, effort: Effort) -> Row:
    """Both sides' times include the final fit."""
    run = functools.partial(_select, data)
    first, found = run()
    peak = memory.peak_bytes()
    _check(data, found)
    try:
        setting = _fastest(data)
        later, other = in_turns(effort, run, functools.partial(_cross_validate, data, setting))
    finally:
        # The peer's idle workers would keep this process from ending for minutes.
        get_reusable_executor(reuse=True).shutdown(kill_workers=True)
    table = found.table
    exact = found.converged and np.array_equal(table["error_low"], table["error_high"])
    notes = f"C = {found.C:.3g} at an error of {table['error'][found.best]:.2%}; {setting}"
    return Row(first, later, other, later / other if exact else INVALID, peak, notes)


def _select(data: Data) -> Timed:
    loss = jaxmc.MaxEnt()
    return timed(lambda: jaxmc.selection.select(data.x, data.y, loss=loss, C=GRID))


def _check(data: Data, found: jaxmc.selection.Selection) -> None:
    """Refits the closest calls at the chosen C with the peer. Scaling x by √C stands for C."""
    assert found.loo is not None
    loop = Loop(Data(data.x * found.C**0.5, data.y), smooth=True)
    for row in np.argsort(abs(found.loo.margin))[:_CHECKED_ROWS]:
        right = loop.refit(loop.tight, row).result.argmax() == data.y[row]
        if right != (found.predictions[found.best, row] == data.y[row]):
            raise RuntimeError(f"jaxmc's held-out prediction of row {row} is not the exact one")


def _fastest(data: Data) -> Setting:
    """Each solver at its loosest accurate tolerance, and the best of them on more cores."""
    exact = _cross_validate(data, Setting("newton-cg", 1e-10)).result
    seconds: dict[Setting, float] = {}
    for solver in peer.batch_solvers(data.x, data.y):
        for tol in peer.LADDER:
            taken, predictions = _cross_validate(data, Setting(solver, tol))
            if np.array_equal(predictions, exact):
                seconds[Setting(solver, tol)] = taken
                break
            # A tighter tolerance would only be slower still.
            if taken > 1.5 * min(seconds.values(), default=np.inf):
                break
    if not seconds:
        raise RuntimeError("no setting of the peer is accurate")
    best = min(seconds, key=seconds.__getitem__)
    for setting in {best._replace(threads=num_cores()), best._replace(jobs=num_cores())} - {best}:
        # The first call starts the processes.
        seconds[setting] = min(_cross_validate(data, setting).seconds for _ in range(2))
    return min(seconds, key=seconds.__getitem__)


def _cross_validate(data: Data, setting: Setting) -> Timed:
    """The (rows, values of C) held-out predictions."""
    folds = list(StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(data.x, data.y))
    options = {"solver": setting.solver, "tol": setting.tol, "n_jobs": setting.jobs}
    model = peer.make_path_model(GRID, folds, **options)
    with peer.running(setting):
        seconds, _ = timed(lambda: model.fit(data.x, data.y))
    paths = np.stack([model.coefs_paths_[label] for label in model.classes_], -1)
    predictions = np.zeros((len(data.y), len(GRID)), int)
    for path, (_, held) in zip(paths, folds, strict=True):
        predictions[held] = np.einsum("nd,gdc->ngc", data.x[held], path).argmax(-1)
    return Timed(seconds, predictions)
