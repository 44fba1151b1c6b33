"""Labels of any kind, as the indices of classes."""

from typing import Any

import numpy as np

from jaxmc import _inputs, _names

Labels = tuple[Any, ...]


def _as_numbers(y: Any) -> Any:
    try:
        return _inputs.as_numbers(y, "y")
    except ValueError:
        return None


def text_labels(y: Any, num_classes: int | None) -> Labels | None:
    """`find_labels`, but only if they are no numbers: a negative one may stand for no label."""
    return find_labels(y, num_classes) if _as_numbers(y) is None else None


def find_labels(y: Any, num_classes: int | None) -> Labels | None:
    """The sorted labels. None if `y` is to hold the classes' indices themselves."""
    values = np.asarray(y)
    numbers = _as_numbers(values)
    entries = np.asarray(y, object).ravel()
    if numbers is not None:
        with np.errstate(invalid="ignore"):
            are_indices = np.all((numbers >= 0) & (numbers % 1 == 0))
        is_text = any(isinstance(entry, str) for entry in entries)
        if num_classes is not None or (are_indices and not is_text):
            return None
    _inputs.require(list(map(_is_known, entries)), "y", "a label", values.ravel())
    try:
        classes = np.unique(values)
    except TypeError:
        raise ValueError("y mixes kinds of label, such as text and numbers: use one") from None
    if numbers is not None:
        # "10" comes after "9".
        classes = classes[np.argsort(classes.astype(float), kind="stable")]
    if len(classes) < 2 or num_classes not in (None, len(classes)):
        raise ValueError(
            f"y must hold {num_classes or 'at least 2'} classes, but holds "
            f"{_names.some(classes.tolist())}"
        )
    # As Python's values, times in nanoseconds would be integers.
    return tuple(classes if classes.dtype.kind in "mM" else classes.tolist())


def _is_known(label: Any) -> bool:
    """False for None, NaN, NaT and pandas' NA."""
    same = label == label
    return label is not None and (same is True or same is np.True_)


def as_classes(y: Any, labels: Labels | None) -> Any:
    """The index of each entry of `y` among the labels."""
    if labels is None:
        return y
    values, places = np.asarray(y), {label: place for place, label in enumerate(labels)}
    indices = np.array([places.get(value, -1) for value in values.flat], int).reshape(values.shape)
    _inputs.require(indices >= 0, "y", f"among the labels {_names.some(labels)}", values)
    return indices
