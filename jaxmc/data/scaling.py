"""Fitting the scaling of features to a training set."""

from typing import Literal

import numpy as np

from jaxmc.model import Scaling

Method = Literal["none", "standard", "max_abs", "unit_norm"]


def fit_scaling(x: np.ndarray, method: Method, intercept: bool) -> Scaling:
    """The scaling of the (n, d) training features `x`. No column is divided by zero.

    >>> x = np.array([[1.0, 0.0], [-4.0, 0.0]])
    >>> fit_scaling(x, "max_abs", intercept=True)(x).tolist()
    [[0.25, 0.0, 1.0], [-1.0, 0.0, 1.0]]
    """
    shift, divisor = np.zeros(x.shape[1]), np.ones(x.shape[1])
    if method in ("max_abs", "standard"):
        largest = np.abs(x).max(axis=0)
        divisor = np.where(largest > 0, largest, 1.0)
    if method == "standard":
        # In these units no square overflows, and a constant column has a deviation of exactly 0.
        relative = x / divisor
        deviation = relative.std(axis=0)
        shift = relative.mean(axis=0) * divisor
        divisor = np.where(deviation > 0, deviation * divisor, 1.0)
    return Scaling(shift, divisor, unit_norm=method == "unit_norm", intercept=intercept)
