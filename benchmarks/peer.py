"""One fit by scikit-learn: LIBLINEAR's Crammer-Singer solver, or logistic regression."""

import contextlib
import inspect
import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.svm import LinearSVC
from threadpoolctl import ThreadpoolController

from benchmarks.processes import num_cores
from benchmarks.timing import Effort, Timed, timed

LADDER = [m * 10.0**-k for k in range(1, 10) for m in (3, 1)]
_THREADS = ThreadpoolController()
_MAX_CHOLESKY_SIZE = 3000


class Setting(NamedTuple):
    """A solver, its tolerance, its BLAS threads, its penalty and whether it has an intercept."""

    solver: str
    tol: float
    threads: int = 1
    l1_ratio: float = 0
    intercept: bool = False

    def __str__(self) -> str:
        return f"{self.solver}, tol {self.tol:.2g}, {self.threads} thread(s)"


def batch_solvers(x: Any, y: np.ndarray) -> list[str]:
    """Those of logistic regression that use all rows in a step, likely winners first."""
    small = x.shape[1] * (y.max() + 1) <= _MAX_CHOLESKY_SIZE
    return ["newton-cg", "lbfgs", *(["newton-cholesky"] if small else [])]


def fit(
    setting: Setting, x: Any, y: np.ndarray, C: float = 1.0, start: np.ndarray | None = None
) -> Timed:
    """The (d, c) parameters, and then any intercept. Logistic regression starts from `start`."""
    model = make_model(setting, C)
    if start is not None:
        model.warm_start, model.coef_ = True, start.T.copy()
    with running(setting):
        seconds, params = timed(lambda: model.fit(x, y).coef_.T)
    return Timed(seconds, np.vstack([params, model.intercept_]) if setting.intercept else params)


def make_model(setting: Setting, C: float) -> Any:
    options = {"C": C, "fit_intercept": setting.intercept, "tol": setting.tol, "max_iter": 100_000}
    if setting.solver == "liblinear":
        return LinearSVC(multi_class="crammer_singer", random_state=0, **options)
    options |= {"l1_ratio": setting.l1_ratio} if setting.l1_ratio else {}
    return LogisticRegression(solver=setting.solver, random_state=0, **options)


def make_path_model(grid: np.ndarray, folds: Any, **options: Any) -> LogisticRegressionCV:
    if "use_legacy_attributes" in inspect.signature(LogisticRegressionCV).parameters:
        options |= {"use_legacy_attributes": True, "l1_ratios": None}
    return LogisticRegressionCV(Cs=grid, cv=folds, fit_intercept=False, max_iter=100_000, **options)


@contextlib.contextmanager
def running(setting: Any) -> Iterator[None]:
    """On the setting's threads, and without warnings."""
    with _THREADS.limit(limits=setting.threads), warnings.catch_warnings():
        for category in (ConvergenceWarning, FutureWarning):
            warnings.simplefilter("ignore", category)
        yield


def quick_search(smooth: bool, trial: Callable[[Setting], tuple[float, bool]]) -> Setting:
    """The fastest accurate setting of the likely solvers, from few trials, each of which gives its
    seconds and whether it was accurate."""
    accurate: dict[Setting, float] = {}
    for solver in ["newton-cg", "lbfgs"] if smooth else ["liblinear"]:
        for tol in LADDER:
            setting = Setting(solver, tol, num_cores() if smooth else 1)
            seconds, passed = trial(setting)
            if passed:
                accurate[setting] = seconds
            # A tighter tolerance would only be slower still.
            if passed or seconds > min(accurate.values(), default=np.inf):
                break
    if not accurate:
        raise RuntimeError("no setting of the peer is accurate")
    best = min(accurate, key=accurate.__getitem__)
    if best.threads > 1 and trial(best._replace(threads=1))[0] < accurate[best]:
        return best._replace(threads=1)
    return best


def remembered(effort: Effort, search: Callable[[], Setting]) -> Setting:
    """This case's setting in `--peer-settings`, or else the search's, which is added there."""
    if (path := effort.peer_settings) is None:
        return search()
    saved = json.loads(path.read_text()) if path.exists() else {}
    if effort.case not in saved:
        saved[effort.case] = search()._asdict()
        path.write_text(json.dumps(saved, indent=2) + "\n")
    return Setting(**saved[effort.case])
