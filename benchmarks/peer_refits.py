"""scikit-learn's loop of refits, at its fastest settings that are accurate enough."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import peer
from benchmarks.datasets import Data
from benchmarks.peer import LADDER, Setting
from benchmarks.processes import num_cores
from benchmarks.timing import Timed

_MIN_TIMED = 3


class Loop:
    """LIBLINEAR's Crammer-Singer solver for hinges, and warm-started logistic regression."""

    def __init__(self, data: Data, smooth: bool, C: float = 1.0, start: Any = None) -> None:
        """`start` is the full solution, if it is known."""
        self.x, self.y, self.smooth, self._C = data.x, data.y, smooth, C
        self.tight = Setting("newton-cg", 1e-10) if smooth else Setting("liblinear", 1e-6)
        if smooth and start is None:
            start = peer.fit(self.tight, self.x, self.y, C).result
        self._start = start if smooth else None

    def refit(self, setting: Setting, row: int) -> Timed:
        """The held-out scores of a row."""
        rest = np.delete(np.arange(len(self.y)), row)
        seconds, params = peer.fit(setting, self.x[rest], self.y[rest], self._C, self._start)
        return Timed(seconds, (self.x[[row]] @ params)[0])

    def fastest(
        self,
        rows: np.ndarray,
        accurate: Callable[[int, np.ndarray], bool],
        sample: np.ndarray,
        budget: float,
    ) -> tuple[float, Setting]:
        """Of the settings accurate on `rows`, the fastest on `sample`, with its seconds."""
        found = {}
        for solver in peer.batch_solvers(self.x, self.y) if self.smooth else ["liblinear"]:
            for tol in LADDER:
                if all(accurate(row, self.refit(Setting(solver, tol), row).result) for row in rows):
                    for threads in {1, num_cores()} if self.smooth else {1}:
                        setting = Setting(solver, tol, threads)
                        found[setting] = self.mean_seconds(setting, sample[:10], budget / 4)
                    break
        if not found:
            raise RuntimeError("no setting of the peer is accurate")
        close = [setting for setting in found if found[setting] < 3 * min(found.values())]
        share = 2 * budget / len(close)
        return min((self.mean_seconds(setting, sample, share), setting) for setting in close)

    def tightened(self, setting: Setting, exact: dict[int, int], allowed: int) -> Setting:
        """The loosest from `setting` on that misses at most `allowed` of these predictions."""
        for tol in LADDER[LADDER.index(setting.tol) :]:
            tried = setting._replace(tol=tol)
            misses = (row for row in exact if self.refit(tried, row).result.argmax() != exact[row])
            if next(itertools.islice(misses, allowed, None), None) is None:
                return tried
        raise RuntimeError("no tolerance of the peer gives jaxmc's certified predictions")

    def mean_seconds(self, setting: Setting, rows: np.ndarray, budget: float) -> float:
        seconds: list[float] = []
        for row in rows:
            if len(seconds) >= _MIN_TIMED and sum(seconds) > budget:
                break
            seconds.append(self.refit(setting, row).seconds)
        return float(np.mean(seconds))
