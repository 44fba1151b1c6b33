"""Recognising the columns that only name the rows.

Such a column gives the label away when the rows were numbered class by class, and a held-out
error then looks far better than it is.
"""

import re
from typing import Any

import numpy as np
import scipy.sparse

from jaxmc.data.tables import cells
from jaxmc.data.tables.table import Table
from jaxmc.data.text import simplify

_THINGS = "row|sample|record|obs|observation|case|serial|line|item|entry|instance|subject|patient"
_NUMBERS = "index|idx|id|no|nr|num|number|names?|key|#|n°|nº|№"
_ROW_NAME = re.compile(rf"({_THINGS})({_NUMBERS})?|(s|sl|sr)?({_NUMBERS})|level\d|indexlevel\d")
_ID_WORD = re.compile(r"(?i:(^|[\W_])(uu|gu)?id($|[\W_\d]))|[a-z]I[dD]$")
# These may well count up from row to row, and still be what a model should use.
_MEASURE = re.compile(r"(?i)(^|[\W_])(year|month|week|day|hour|date|time|age|rank)s?($|[\W_])")


def is_index(table: Table, column: int) -> bool:
    """Whether a column is named `id`, or is a data frame's unnamed index."""
    if table.names is None:
        return False
    if name := table.names[column]:
        return simplify(name) == "id"
    return column == 0 or len(set(table.sample(column))) in (1, len(table.head))


def has_id_name(table: Table, column: int) -> bool:
    """Whether it is named as ids are, and holds no fractions, as a refractive index would."""
    name = table.names[column] if table.names else ""
    if not (_ID_WORD.search(name) or _ROW_NAME.fullmatch(simplify(name))):
        return False
    return not any(cells.parse_number(cell, table.decimal) % 1 > 0 for cell in table.sample(column))


def is_named_id(table: Table, column: int, may_be_label: bool = False) -> bool:
    """Whether both a column's name and its first values are those of ids."""
    if not table.names or not has_id_name(table, column):
        return False
    values = table.sample(column)
    distinct = len(set(values))
    if may_be_label:
        return distinct == len(values) >= 8
    # Frames that were joined end to end count from 0 again, and a sample may have a few rows.
    steps = np.diff(np.nan_to_num(cells.parse_numbers(values, table.decimal), posinf=0, neginf=0))
    has_repeats = _ID_WORD.search(table.names[column]) and distinct > max(20, len(values) / 5)
    return bool(has_repeats) or max(distinct, np.sum(steps == 1)) >= 0.9 * len(values)


def are_distinct_integers(values: np.ndarray) -> np.ndarray:
    """For each column of (n, d) values."""
    with np.errstate(invalid="ignore"):
        return (values % 1 == 0).all(axis=0) & np.diff(np.sort(values, axis=0), axis=0).all(axis=0)


def find_counters(x: Any) -> tuple[list[int], list[int]]:
    """The columns of a matrix that number its rows, and those that may, by their values alone.

    n measurements within a span of s whole numbers would have about n²/2s equal pairs. Where ten
    are due and there is none, the numbers were handed out, whatever their order and their gaps.
    """
    count, columns = x.shape[0], np.arange(0)
    if count < 8 or x.shape[1] > x.size:
        return [], []
    if is_sparse := scipy.sparse.issparse(x):
        columns = np.flatnonzero(np.bincount(x.indices) >= count - 1)
        columns = columns[are_distinct_integers(x[:64][:, columns].toarray())]
        x = x[:, columns].toarray()
    certain, likely = [], []
    for place in np.flatnonzero(are_distinct_integers(x[:64])).tolist():
        values, column = x[:, place], int(columns[place]) if is_sparse else place
        if are_distinct_integers(values):
            steps = np.diff(values)
            if count**2 >= 20 * (np.ptp(values) + 1) or (steps == 1).all():
                certain.append(column)
            elif count >= 20 and abs(np.sign(steps).sum()) == count - 1:
                likely.append(column)
    return certain, likely


def is_measure(name: str) -> bool:
    return bool(_MEASURE.search(name))
