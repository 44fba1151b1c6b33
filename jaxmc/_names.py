"""The names on users' data: a frame's columns and index, and the labels of classes.

Frames are known by their attributes, so that pandas is never imported.
"""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

Names = tuple[str, ...]


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """A warning that points at the line that called jaxmc."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] == "jaxmc":
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def some(values: Sequence[Any]) -> str:
    """The first few values, for a message."""
    more = f" and {len(values) - 5:,} more" * (len(values) > 5)
    return ", ".join(map(repr, values[:5])) + more


def _is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def _is_numbering(names: Sequence[Any]) -> bool:
    """Whether these are 0, 1, 2 and so on, which pandas gives to what has no names."""
    return all(str(name) == str(place) for place, name in enumerate(names))


def column_names(x: Any) -> Names | None:
    """Those of a pandas, Polars or Arrow table, of one row of it, or of the first in a list."""
    if isinstance(x, list | tuple):
        return column_names(x[0]) if x else None
    if _is_pandas(x):
        return tuple(map(str, x.axes[-1]))
    names = getattr(x, "column_names", None) or getattr(x, "columns", None)
    return None if names is None else tuple(map(str, names))


def by_name(x: Any, names: Names | None = None) -> Any:
    """The columns of a frame that have these names, in this order. An array stays as it is.

    Each frame of a list is matched, by default to the first.
    """
    if (given := column_names(x)) is None:
        return x
    if isinstance(x, list | tuple):
        return [by_name(part, names or given) for part in x]
    if names is None or given == names or (_is_numbering(given) and _is_numbering(names)):
        return x
    places = {name: place for place, name in enumerate(given)}
    if missing := [name for name in names if name not in places]:
        if _is_numbering(given) or _is_numbering(names):
            return x
        raise ValueError(
            f"x lacks columns that were trained on: {some(missing)}. It has {some(given)}. Rename "
            "them, or pass an array to match columns by position."
        )
    wanted = set(names)
    if not len(names) == len(wanted) == sum(name in wanted for name in given):
        twice = next(name for name in names if names.count(name) + given.count(name) > 2)
        raise ValueError(
            f"several columns are called {twice!r}, so they cannot be matched by name. Rename "
            "them, or pass an array to match columns by position."
        )
    order = [places[name] for name in names]
    if _is_pandas(x):
        return x.take(order, axis=x.ndim - 1)
    return np.column_stack([x[name] for name in names])


def warn_of_row_order(**arguments: Any) -> None:
    """Warns if pandas objects list the same rows in different orders.

    Pairing them by their index would be a guess, since that of a new Series means nothing.
    """
    indices = [(name, value.index) for name, value in arguments.items() if _is_pandas(value)]
    for name, index in indices[1:]:
        first, order = indices[0]
        if len(index) == len(order) and not index.equals(order) and index.isin(order).all():
            warn(
                f"{name} has the index of {first} in another order, and rows are paired by "
                f"position. To pair them by index pass {name}.loc[{first}.index], and otherwise "
                f"{name}.to_numpy()."
            )


def frames(**tables: Any) -> dict[str, Any]:
    """The tables that have a row for each example. A Series has an entry for each class."""
    return {name: table for name, table in tables.items() if getattr(table, "ndim", 0) == 2}


def by_class(table: Any, name: str, labels: Sequence[Any] | None = None) -> Any:
    """A frame's columns, or a Series, in the order of the classes. Both axes of `class_cost`.

    `labels` are by default the classes' indices. An axis that does not list the classes is read
    by position, if it or the classes are merely numbered.
    """
    if not _is_pandas(table) or table.shape[-1] == 1:
        return table
    square = name == "class_cost" and table.ndim == 2
    if square and (order := _places(table.columns, list(table.index))):
        table = table.take(order, axis=1) if len(order) == table.shape[1] else table
    for axis in (0, 1) if square else (table.ndim - 1,):
        keys = table.axes[axis]
        classes = range(len(keys)) if labels is None else labels
        if order := _places(keys, classes):
            table = table.take(order, axis=axis)
        elif not _is_numbering(keys) and not _is_numbering(classes):
            raise ValueError(
                f"{name} is labelled {some(list(keys))}, but the classes are {some(classes)}. "
                "Label it with the classes, or pass an array in their order."
            )
    return np.asarray(table)


def _places(keys: Any, labels: Sequence[Any]) -> list[int] | None:
    """Where each label is among the keys, which a CSV file's header may have turned into text."""
    places = {form: place for place, key in enumerate(keys) for form in (key, str(key))}
    order = [places.get(label, places.get(str(label), -1)) for label in labels]
    return None if -1 in order else order
