"""The weights of rows and of classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmc import _inputs
from jaxmc.problems._make_problem import _non_negative, _per_row


def checked_weights(weights: Any, name: str, num_rows: int) -> np.ndarray:
    """(n,) non-negative weights in float64, not all zero; by default 1."""
    if weights is None:
        return np.ones(num_rows)
    weights = _non_negative(_per_row(weights, name, num_rows), name, np.dtype(float))
    if not weights.any():
        raise ValueError(f"{name} must not be zero for every row")
    return weights


def balanced(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weights of the same total, which the classes that have any share equally."""
    totals = np.bincount(labels, weights)
    share = weights.sum() / np.count_nonzero(totals)
    return weights / np.where(totals > 0, totals, 1)[labels] * share


def with_class_weight(
    class_weight: Any, labels: np.ndarray, weights: np.ndarray, num_classes: int
) -> np.ndarray:
    """Each row's weight times that of its class."""
    if class_weight is None:
        return weights
    if isinstance(class_weight, str):
        if class_weight != "balanced":
            raise ValueError(f'class_weight must be "balanced" or numbers, not {class_weight!r}')
        return balanced(labels, weights)
    if isinstance(class_weight, Mapping):
        if unknown := [key for key in class_weight if key not in range(num_classes)]:
            raise ValueError(
                f"class_weight has the key {unknown[0]!r}, but the classes are 0 to "
                f"{num_classes - 1}"
            )
        class_weight = [class_weight.get(index, 1.0) for index in range(num_classes)]
    factors = _inputs.as_floats(class_weight, "class_weight", float)
    if factors.shape != (num_classes,):
        raise ValueError(
            f"class_weight must have one entry for each of the {num_classes} classes, but has "
            f"shape {factors.shape}"
        )
    _inputs.require(factors >= 0, "class_weight", "non-negative", factors)
    if not (weights := weights * factors[labels]).any():
        raise ValueError("class_weight must not be zero for every class that is trained on")
    return weights
