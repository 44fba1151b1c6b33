"""Labelled rows as they come from a file, and the user's labels."""

import dataclasses
import decimal
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
import scipy.sparse

from jaxmc.model import Label

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Unscaled rows in input order.

    Attributes:
        x: (n, d) float64.
        labels: each row's label.
        index_base: the LIBSVM index of column 0; None for other sources.
    """

    x: scipy.sparse.csr_array
    labels: list[Label]
    index_base: int | None = None


def parse_label(text: str) -> Label:
    """A number where the text spells one, so that all its spellings are one class.

    >>> [parse_label(text) for text in ["+1", "1.0", "-1", "2.5", "cat"]]
    [1, 1, -1, 2.5, 'cat']
    """
    spelling = text.replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(spelling) or not math.isfinite(number := float(spelling)):
        return text
    # Through Decimal, integers above 2⁵³ stay distinct.
    return int(decimal.Decimal(spelling)) if number.is_integer() else number


def find_classes(labels: Iterable[Label]) -> tuple[Label, ...]:
    """The distinct labels in class order: numbers ascending, then text by code point."""
    return tuple(sorted(set(labels), key=lambda label: (isinstance(label, str), label)))


def class_indices(labels: Sequence[Label], classes: Sequence[Label]) -> np.ndarray:
    """Each label's position in `classes`, or −1."""
    position = {label: index for index, label in enumerate(classes)}
    return np.array([position.get(label, -1) for label in labels])
