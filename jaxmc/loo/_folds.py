"""Group numbers for `leave_one_out(..., groups=)`."""

from typing import Any

import numpy as np

from jaxmc import _inputs, _names


def folds(
    y: Any, k: int, *, groups: Any = None, stratify: bool = True, seed: int = 0
) -> np.ndarray:
    """Each row's fold, from 0 to k - 1.

    Args:
        y: each row's label, a number or text.
        k: the number of folds.
        groups: a number or text for each row. Each group then stays within one fold.
        stratify: whether to give every fold the same share of each class, as nearly as can be.
            Without it only the length of `y` counts, so it may hold label sequences.
        seed: of the random order in which rows or groups are dealt out.

    >>> np.bincount(folds(["a", "a", "a", "b", "b", "b"], 3)).tolist()
    [2, 2, 2]
    """
    if not isinstance(stratify, bool | np.bool_):
        raise ValueError(f"stratify must be True or False, but got {stratify!r}")
    if stratify and np.asarray(y, object).shape[1:] not in ((), (1,)):
        raise ValueError("y must have one label for each row: for sequences pass stratify=False")
    labels = as_numbered(y, "y") if stratify else np.zeros(len(y), int)
    _names.warn_of_row_order(y=y, groups=groups)
    numbers = None if groups is None else as_numbered(groups, "groups", len(labels))
    most, noun = (len(labels), "rows") if numbers is None else (numbers.max() + 1, "groups")
    if not _inputs.is_integer(k) or not 2 <= k <= most:
        raise ValueError(f"k must be an integer from 2 to the number of {noun}, {most}, not {k!r}")
    if numbers is None:
        return deal_rows(labels, int(k), seed)
    return _deal_groups(labels, numbers, int(k), seed)[numbers]


def one_of_each_class(y: Any, *, seed: int = 0) -> np.ndarray:
    """Numbers of random groups, each of which takes one row of every class that has any left.

    Leaving out one row lowers the share of its own class, which biases the fit against it. With
    classes of equal size, these groups leave the shares as they were.

    >>> np.bincount(one_of_each_class(["a", "a", "a", "b", "b"])).tolist()
    [2, 2, 1]
    """
    labels = as_numbered(y, "y")
    order = np.lexsort((_shuffle(len(labels), seed), labels))
    numbers = np.empty(len(labels), int)
    numbers[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return numbers


def deal_rows(labels: np.ndarray, k: int, seed: int, last: Any = False) -> np.ndarray:
    """Deals out each class in a random order. The rows marked `last` come after all others."""
    keys = _shuffle(len(labels), seed), labels, np.broadcast_to(last, labels.shape)
    assigned = np.empty(len(labels), int)
    assigned[np.lexsort(keys)] = np.arange(len(labels)) % k
    return assigned


def _deal_groups(labels: np.ndarray, groups: np.ndarray, k: int, seed: int) -> np.ndarray:
    """From the largest down, each joins the fold where it adds least to Σ count²/total over the
    classes, and in a tie the smallest fold."""
    sizes, totals = np.bincount(groups), np.bincount(labels)
    members = np.split(labels[np.argsort(groups, kind="stable")], np.cumsum(sizes)[:-1])
    counts, assigned = np.zeros((k, len(totals))), np.empty(len(sizes), int)
    for group in np.lexsort((_shuffle(len(sizes), seed), -sizes)):
        added = np.bincount(members[group], minlength=len(totals))
        assigned[group] = np.lexsort((counts.sum(1), (counts * (added / totals)).sum(1)))[0]
        counts[assigned[group]] += added
    return assigned


def _shuffle(count: int, seed: Any) -> np.ndarray:
    if not _inputs.is_integer(seed) or seed < 0:
        raise ValueError(f"seed must be a non-negative integer, but got {seed!r}")
    return np.random.default_rng(int(seed)).permutation(count)


def as_numbered(values: Any, name: str, num_rows: int | None = None) -> np.ndarray:
    """A number or text for each row, as its position among the sorted distinct values."""
    # NumPy would turn the numbers and NaNs of a list into text, if it held any.
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    expected = len(array) if num_rows is None and array.ndim else num_rows
    if not array.size or array.shape not in ((expected,), (expected, 1)):
        count = "row" if num_rows is None else f"of the {num_rows} rows"
        raise ValueError(
            f"{name} must have one number or text for each {count}, but has shape {array.shape}"
        )
    array = array.ravel()
    if array.dtype == object and any(np.ndim(value) for value in array):
        raise ValueError(f"{name} must have one number or text for each row, but holds lists")
    known = [_is_known(value) for value in array] if array.dtype == object else array == array
    if np.ma.is_masked(values):
        known = known & ~np.ma.getmaskarray(values).ravel()
    if not np.all(known):
        raise ValueError(f"{name} has a missing value in row {np.argmin(known)}")
    try:
        return np.unique(array, return_inverse=True)[1]
    except TypeError:
        raise ValueError(f"{name} mixes kinds of value, such as text and numbers") from None


def _is_known(value: Any) -> bool:
    """False for None, NaN, NaT and pandas' NA, which has no truth value."""
    try:
        return value is not None and bool(value == value)
    except TypeError:
        return False
