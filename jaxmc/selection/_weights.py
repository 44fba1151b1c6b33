"""The weights of rows and of classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxmc import _inputs, _names


def checked_weights(weights: Any, name: str, num_rows: int) -> np.ndarray:
    """(n,) non-negative weights in float64, not all zero; by default 1."""
    if weights is None:
        return np.ones(num_rows)
    weights = _inputs.non_negative(_inputs.per_row(weights, name, num_rows), name, np.dtype(float))
    if not weights.any():
        raise ValueError(f"{name} must not be zero for every row")
    return weights


def balanced(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weights of the same total, which the classes that have any share equally."""
    totals = np.bincount(labels, weights)
    share = weights.sum() / np.count_nonzero(totals)
    return weights / np.where(totals > 0, totals, 1)[labels] * share


def by_index(class_weight: Any, labels: Sequence[Any]) -> Any:
    """Class weights that are keyed by label, in a dictionary or a Series, as a list."""
    if hasattr(class_weight, "iloc") and class_weight.ndim == 1:
        keys = list(class_weight.index)
        if len(set(keys)) < len(keys):
            raise ValueError(f"class_weight has a label twice in its index: {_names.some(keys)}")
        # A Series that was given no index is a list, unless it could be read both ways.
        if keys == list(range(len(keys))) and not set(keys) & set(labels):
            return class_weight.to_numpy()
        class_weight = class_weight.to_dict()
    if not isinstance(class_weight, Mapping):
        return class_weight
    unknown = [key for key in class_weight if key not in labels]
    # A fold may lack a class, so a spare key is a mistake only where a class has none.
    if unknown and not all(label in class_weight for label in labels):
        raise ValueError(
            f"class_weight has the key {unknown[0]!r}, but the classes are {_names.some(labels)}"
        )
    return [class_weight.get(label, 1.0) for label in labels]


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
    factors = _inputs.as_floats(by_index(class_weight, range(num_classes)), "class_weight", float)
    if factors.shape != (num_classes,):
        raise ValueError(
            f"class_weight must have one entry for each of the {num_classes} classes, but has "
            f"shape {factors.shape}"
        )
    _inputs.require(factors >= 0, "class_weight", "non-negative", factors)
    if not (weights := weights * factors[labels]).any():
        raise ValueError("class_weight must not be zero for every class that is trained on")
    return weights
