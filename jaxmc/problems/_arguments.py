"""The checks of arguments that rows and sequences share."""

from typing import Any

import numpy as np

from jaxmc import _inputs, _names
from jaxmc.regularizers import BlockNorm, Regularizer
from jaxmc.regularizers._block_norm import has_beta_form


def chosen_regularizer(norm_order: Any, regularizer: Any) -> Regularizer:
    """The one that these two arguments stand for, with its values not yet validated."""
    if regularizer is None:
        return BlockNorm(norm_order)
    if _inputs.is_traced(norm_order) or np.ravel(norm_order).tolist() != [2]:
        raise ValueError("give norm_order or regularizer, not both: norm_order p is BlockNorm(p)")
    if not isinstance(regularizer, Regularizer):
        raise ValueError(
            "regularizer must be an object such as jaxmc.regularizers.ElasticNet(0.5), but got "
            f"{regularizer!r}"
        )
    return regularizer


def checked_intercept(value: Any, name: str) -> bool | str:
    """True, False or "free"."""
    if isinstance(value, str) and value == "free":
        return value
    if isinstance(value, str) or np.ndim(value) or value not in (True, False, None):
        raise ValueError(f'{name} must be True, False or "free", but got {value!r}')
    return bool(value)


def is_euclidean(regularizer: Regularizer) -> bool:
    """Whether one that is not yet validated is known to be ½‖W‖²."""
    if not has_beta_form(regularizer):
        return False
    order = _inputs.as_scalar(regularizer.norm_order, "norm_order", float, positive=False)
    return not _inputs.is_traced(order) and order == 2


def count_classes(y: Any, given: int | None, tables: dict[str, Any]) -> int:
    if given is not None:
        if not _inputs.is_integer(given) or given < 2:
            raise ValueError(f"num_classes must be an integer of at least 2, but got {given!r}")
        return int(given)
    for table in tables.values():
        if table.ndim and table.shape[-1] > 1:
            return int(table.shape[-1])
    if _inputs.is_traced(y):
        raise ValueError("num_classes is required when y is traced")
    with np.errstate(invalid="ignore"):
        _inputs.require((y >= 0) & (y % 1 == 0), "y", "integers from 0", y)
    count = int(y.max()) + 1
    if count < 2:
        raise ValueError("y holds class 0 alone: give num_classes, which must be at least 2")
    advice = f"y has the label {count - 1} in row {y.argmax()}; number the classes from 0"
    _inputs.require_memory("scores", (len(y), count), 4, advice)
    return count


def warn_of_empty_classes(labels: Any, num_classes: int) -> None:
    """For a number of classes that was inferred: labels from 1 are the usual cause."""
    if not _inputs.is_traced(labels) and (empty := np.setdiff1d(range(num_classes), labels)).size:
        listed = _names.some(empty.tolist())
        subject = f"class {listed} has" if len(empty) == 1 else f"classes {listed} have"
        _names.warn(
            f"y numbers {num_classes} classes from 0, and {subject} no rows but can be predicted. "
            "Number the classes without gaps, as "
            f"np.unique(y, return_inverse=True)[1] does, or give num_classes={num_classes}."
        )


def lam_of(lam: Any, C: Any, num_rows: int, dtype: np.dtype) -> Any:
    """The checked lam, from whichever of the two was given."""
    if (lam is None) == (C is None):
        raise ValueError("give exactly one of lam and C = 1/(lam·n)")
    if C is None:
        return _inputs.as_scalar(lam, "lam", dtype)
    C = _inputs.as_scalar(C, "C", dtype if _inputs.is_traced(C) else np.float64)
    return _inputs.as_scalar(1 / (C * num_rows), "lam = 1/(C·n)", dtype)
