"""Leave-one-out estimates against 5-fold cross-validation, and their memory as the rows grow.

scikit-learn is imported only once our peak memory is recorded.
"""

import functools
from typing import Any

import numpy as np

import jaxmc
import jaxmc.selection
from benchmarks import memory, ours
from benchmarks.datasets import Data, synthetic_embeddings
from benchmarks.processes import in_fresh_process
from benchmarks.suites.leave_one_out import SCORE_TOL, describe_stages
from benchmarks.suites.long_runs import sample_rows
from benchmarks.table import INVALID, Row
from benchmarks.timing import Effort, first_and_later, timed

GRID = np.logspace(-1, 3, 10)
_FOLDS = 5
# The agreement with exact predictions that a side must have, and the most asked of the peer.
_LEAST, _MOST = 0.99, 0.999
_REFITTED_ROWS, _CHECKED_ROWS = 64, 400


def against_folds(data: Data, effort: Effort, loss: str, C: float) -> Row:
    """The peer must be as faithful to its exact held-out predictions as we are to ours."""
    run = functools.partial(ours.leave_one_out, data, loss, "estimates", SCORE_TOL, C=C)
    first, later, loo = first_and_later(effort, run)
    peak = memory.peak_bytes()
    problem, rows = ours.make_problem(data, loss, C), sample_rows(data, effort)
    exact = jaxmc.leave_one_out(problem, loo.solution, rows=rows, need="predictions")
    same = exact.certified & (loo.prediction[exact.rows] == exact.prediction)
    if (loo.certified[exact.rows] & exact.certified & ~same).any():
        raise RuntimeError("two certified predictions of one row differ")
    from sklearn.model_selection import cross_val_predict

    from benchmarks import peer

    setting = _peer_setting(data, effort, loss, C, float(np.clip(same.mean(), _LEAST, _MOST)))
    with peer.running(setting):
        model = peer.make_model(setting, C)
        other, _ = timed(lambda: cross_val_predict(model, data.x, data.y, cv=_folds(data)))
    notes = f"{same.mean():.2%} of {len(same):,} predictions are the exact ones, and "
    notes += f"{loo.certified.mean():.1%} are certified; {describe_stages(loo)}; {setting}"
    return Row(
        first, later, other, later / other if same.mean() >= _LEAST else INVALID, peak, notes
    )


def against_path(data: Data, effort: Effort) -> Row:
    """Choosing C for maxent. Both sides' times include the final fit, and both must give 99% of
    their exact held-out predictions at every C. Ours are checked at the largest, the hardest."""
    options: dict[str, Any] = {"loss": jaxmc.MaxEnt(), "C": GRID, "need": "estimates"}
    run = functools.partial(timed, lambda: jaxmc.selection.select(data.x, data.y, **options))
    first, later, chosen = first_and_later(effort, run)
    peak = memory.peak_bytes()
    from benchmarks import peer

    problem = ours.make_problem(data, "max_ent", GRID[-1])
    rows = np.random.default_rng(0).choice(len(data.y), min(len(data.y), _CHECKED_ROWS), False)
    exact = jaxmc.leave_one_out(problem, rows=rows, need="predictions")
    same = np.mean(exact.certified & (exact.prediction == chosen.predictions[-1][rows]))
    setting = peer.remembered(effort, lambda: _path_setting(data))
    model = peer.make_path_model(GRID, _folds(data), solver=setting.solver, tol=setting.tol)
    with peer.running(setting):
        other, _ = timed(lambda: model.fit(data.x, data.y))
    notes = f"C = {chosen.C:.3g} at an error of {chosen.table['error'][chosen.best]:.2%}; "
    notes += f"{same:.1%} of {len(rows)} predictions at C = {GRID[-1]:g} are the exact ones; "
    notes += f"{setting}: C = {model.C_[0]:.3g}"
    return Row(first, later, other, later / other if same >= _LEAST else INVALID, peak, notes)


def _path_setting(data: Data) -> Any:
    """The fastest whose warm-started fits are faithful all along the grid, on the first fold."""
    from benchmarks import peer

    train, held = _folds(data)[0]
    part = Data(data.x[train], data.y[train])

    @functools.cache
    def exact(C: float) -> np.ndarray:
        tight = ours.fit(part, "max_ent", ours.TOL["max_ent"] / 100, C=C).result
        return (data.x[held] @ np.asarray(tight.params)).argmax(1)

    def trial(setting: peer.Setting) -> tuple[float, bool]:
        total, params = 0.0, None
        for C in GRID:
            seconds, params = peer.fit(setting, part.x, part.y, C, params)
            total += seconds
            if np.mean((data.x[held] @ params).argmax(1) == exact(C)) < _LEAST:
                return total, False
        return total, True

    return peer.quick_search(True, trial)


def at_ten_times_the_rows(_: None, effort: Effort, loss: str, C: float, num_rows: int) -> Row:
    """Estimates for all rows, and then certified predictions for a few."""
    base_seconds, base, _ = in_fresh_process(_footprint, num_rows, loss, C)
    seconds, growth, peak = _footprint(10 * num_rows, loss, C)
    notes = f"{10 * num_rows:,} rows add {growth / 1e6:,.0f} MB, and {num_rows:,} add "
    notes += f"{base / 1e6:,.0f} MB, both with compilation"
    return Row(seconds, seconds, base_seconds, f"{growth / base:.1f}x the memory", peak, notes)


def _footprint(num_rows: int, loss: str, C: float) -> tuple[float, int, int]:
    """The seconds, how far the peak memory rose, and the peak."""
    before, data = memory.peak_bytes(), synthetic_embeddings(num_rows)
    seconds, loo = ours.leave_one_out(data, loss, "estimates", SCORE_TOL, C=C)
    rows = np.argsort(loo.certified, kind="stable")[:_REFITTED_ROWS]
    problem = ours.make_problem(data, loss, C)
    more, _ = timed(
        lambda: jaxmc.leave_one_out(problem, loo.solution, rows=rows, need="predictions")
    )
    return seconds + more, memory.peak_bytes() - before, memory.peak_bytes()


def _folds(data: Data) -> list[tuple[np.ndarray, np.ndarray]]:
    from sklearn.model_selection import StratifiedKFold

    return list(StratifiedKFold(_FOLDS, shuffle=True, random_state=0).split(data.x, data.y))


def _peer_setting(data: Data, effort: Effort, loss: str, C: float, agreement: float) -> Any:
    """The fastest that gives this share of the exact predictions of the first fold."""
    from benchmarks import peer

    def search() -> peer.Setting:
        train, held = _folds(data)[0]
        part = Data(data.x[train], data.y[train])
        tight = ours.fit(part, loss, ours.TOL[loss] / 100, C=C).result
        exact = (data.x[held] @ np.asarray(tight.params)).argmax(1)

        def trial(setting: peer.Setting) -> tuple[float, bool]:
            seconds, params = peer.fit(setting, part.x, part.y, C)
            return seconds, np.mean((data.x[held] @ params).argmax(1) == exact) >= agreement

        return peer.quick_search(loss == "max_ent", trial)

    return peer.remembered(effort, search)
