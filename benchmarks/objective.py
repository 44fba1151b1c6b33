"""The primal objective in NumPy, by which both sides are judged."""

from typing import NamedTuple

import numpy as np
import scipy.special

from benchmarks.datasets import Data

_BLOCK_ROWS = 2048


def primal_value(data: Data, loss: str, C: float, params: np.ndarray, l1_ratio: float = 0) -> float:
    """(1/n) Σ loss + R(W)/(Cn), for the max hinge or maxent, and the elastic net. A further row
    of `params` is a free intercept."""
    params, intercept = np.split(np.ascontiguousarray(params), [data.x.shape[1]])
    total = ((1 - l1_ratio) * np.vdot(params, params) / 2 + l1_ratio * abs(params).sum()) / C
    for start in range(0, len(data.y), _BLOCK_ROWS):
        scores = data.x[start : start + _BLOCK_ROWS] @ params + intercept.sum(0)
        is_label = np.arange(params.shape[1]) == data.y[start : start + _BLOCK_ROWS, None]
        scores -= scores[is_label][:, None]
        if loss == "max_ent":
            total += scipy.special.logsumexp(scores, axis=1).sum()
        else:
            total += (scores + ~is_label).max(axis=1).sum()
    return float(total / len(data.y))


class Task(NamedTuple):
    """To come within a relative `tol` of an optimum that is at least `lower_bound`."""

    data: Data
    loss: str
    C: float
    tol: float
    lower_bound: float
    l1_ratio: float = 0
    intercept: bool = False

    def excess(self, params: np.ndarray) -> float:
        """How far the objective is above the optimum at most, relative to it."""
        value = primal_value(self.data, self.loss, self.C, params, self.l1_ratio)
        return value / self.lower_bound - 1
