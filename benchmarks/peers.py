"""scikit-learn's loop of refits, at its fastest settings that are accurate enough."""

import dataclasses
import os
import time
import warnings
from collections.abc import Callable

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits


@dataclasses.dataclass(frozen=True)
class Setting:
    """A solver, its tolerance and its BLAS threads."""

    solver: str
    tol: float
    threads: int = 1

    def __str__(self) -> str:
        return f"{self.solver}, tol {self.tol:g}, {self.threads} thread(s)"


class Peer:
    """LIBLINEAR's Crammer-Singer solver for hinges, and warm-started logistic regression."""

    def __init__(self, x: np.ndarray, y: np.ndarray, smooth: bool) -> None:
        self.x, self.y, self.smooth = x, y, smooth
        self.tight = Setting("newton-cg", 1e-10) if smooth else Setting("liblinear", 1e-6)
        self._start: np.ndarray | None = None
        if smooth:
            self._start = self._fit(self.tight, x, y)

    def _fit(self, setting: Setting, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        options = {"C": 1.0, "fit_intercept": False, "tol": setting.tol, "max_iter": 100_000}
        if self.smooth:
            model = LogisticRegression(solver=setting.solver, warm_start=True, **options)
            if self._start is not None:
                model.coef_ = self._start.copy()
        else:
            model = LinearSVC(multi_class="crammer_singer", random_state=0, **options)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            return model.fit(x, y).coef_

    def refit(self, setting: Setting, rows: np.ndarray) -> tuple[np.ndarray, float]:
        """The held-out scores of these rows, and the mean seconds of a refit."""
        scores, seconds = [], 0.0
        with threadpool_limits(setting.threads):
            for row in rows:
                x, y = np.delete(self.x, row, 0), np.delete(self.y, row)
                start = time.perf_counter()
                coef = self._fit(setting, x, y)
                seconds += time.perf_counter() - start
                scores.append(coef @ self.x[row])
        return np.array(scores), seconds / len(rows)

    def fastest(
        self, rows: np.ndarray, accurate: Callable[[np.ndarray], bool], timed: np.ndarray
    ) -> tuple[float, Setting]:
        """Of the settings that are accurate on `rows`, the fastest on `timed`, with its seconds."""
        solvers = ["lbfgs", "newton-cg", "newton-cholesky"] if self.smooth else ["liblinear"]
        threads = {1, os.cpu_count() or 1} if self.smooth else {1}
        ladder = [m * 10.0**-k for k in range(1, 10) for m in (3, 1)]
        found = {}
        for solver in solvers:
            for tol in ladder:
                if accurate(self.refit(Setting(solver, tol), rows)[0]):
                    for setting in (Setting(solver, tol, n) for n in threads):
                        found[setting] = self.refit(setting, rows[:10])[1]
                    break
        close = [setting for setting in found if found[setting] < 3 * min(found.values())]
        return min(
            ((self.refit(setting, timed)[1], setting) for setting in close), key=lambda r: r[0]
        )
