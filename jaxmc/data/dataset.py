"""Examples as they come from a file, and the user's labels."""

import dataclasses
import decimal
import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import numpy as np

from jaxmc.models import Label

# No digit can match in two ways, so a long cell takes linear time.
NUMBER = r"[+-]?(\d++\.?\d*+|\.\d++)([eE][+-]?\d++)?"
_NUMBER = re.compile(NUMBER, re.ASCII)
# A note starts with this where the result may be wrong unless the user acts.
WARNING = "warning: "

Format = Literal["built in", "LIBSVM", "npz", "CSV", "Excel", "Parquet"]
Kind = Literal["rows", "lists", "sequences"]


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """The m unscaled lines of a file.

    An example is one line, or a run of lines: a list of candidates, or a sequence of tokens.

    Attributes:
        x: (m, d) float64, dense or CSR.
        labels: each line's label, or None where it has none. A chosen candidate's is 1, and the
            others' 0. None for a file without labels.
        index_base: the LIBSVM index of column 0; None for other sources.
        feature_names: the name of each column of `x`, if the file has any.
        kind: what an example is.
        columns: (m,) arrays by role: "id", "weight", "fold", "subject", "group", "alternative" and
            "cost", and "incomplete" for lines that lack a value. Once lines are grouped or left
            out, "line" is each one's position in the file, and "row" that of its example.
        header: the name of each column of a table.
        label_name: that of the labels' column or array.
        notes: what the reader decided or left out, for the log.
        form: the file's format.
        examples_in_file: their number, if the reader left some out.
    """

    x: Any
    labels: list[Any] | None
    index_base: int | None = None
    feature_names: tuple[str, ...] | None = None
    kind: Kind = "rows"
    columns: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    header: tuple[str, ...] = ()
    label_name: str | None = None
    notes: tuple[str, ...] = ()
    form: Format = "built in"
    examples_in_file: int | None = None

    def positions(self, name: Literal["row", "line"]) -> np.ndarray:
        """The column "row" or "line", which counts from 0 unless it is stored."""
        return self.columns[name] if name in self.columns else np.arange(self.x.shape[0])

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """Example i is the lines from `offsets[i]` up to `offsets[i + 1]`."""
        return np.flatnonzero(np.diff(self.positions("row"), prepend=-1, append=-1))

    @property
    def lengths(self) -> np.ndarray:
        """The number of lines of each example."""
        return np.diff(self.offsets)

    @property
    def rows(self) -> np.ndarray:
        """The position of each example in the file."""
        return self.positions("row")[self.offsets[:-1]]

    def per_example(self, role: str) -> np.ndarray | None:
        """A column's value on the first line of each example."""
        return self.columns[role][self.offsets[:-1]] if role in self.columns else None

    def numbered(self, role: str) -> np.ndarray | None:
        """`per_example`, with each value replaced by its rank in order of first appearance."""
        values = self.per_example(role)
        return None if values is None else first_appearances(values)

    def varies(self, role: str) -> np.ndarray:
        """For each line, whether its value in a column differs from its example's first."""
        column = self.columns[role]
        return column != np.repeat(column[self.offsets[:-1]], self.lengths)

    def lines_of(self, examples: np.ndarray) -> np.ndarray:
        """The lines of the examples at these indices, in their order."""
        lengths = self.lengths[examples]
        shifts = self.offsets[examples] - (np.cumsum(lengths) - lengths)
        return np.repeat(shifts, lengths) + np.arange(lengths.sum())

    def take(self, lines: np.ndarray) -> Self:
        """The lines at these indices, which remember their positions in the file."""
        columns = self.columns | {"row": self.positions("row"), "line": self.positions("line")}
        is_whole = np.array_equal(lines, np.arange(self.x.shape[0]))
        return dataclasses.replace(
            self,
            x=self.x if is_whole else self.x[lines],
            labels=None if self.labels is None else [self.labels[line] for line in lines],
            columns={role: column[lines] for role, column in columns.items()},
        )

    def with_columns(self, **columns: np.ndarray) -> Self:
        return dataclasses.replace(self, columns=self.columns | columns)

    def with_note(self, *notes: str) -> Self:
        return dataclasses.replace(self, notes=(*self.notes, *notes))


def parse_label(text: str) -> Label:
    """A number where the text spells one, so that all its spellings are one class.

    >>> [parse_label(text) for text in ["+1", "1.0", "-1", "2.5", "cat"]]
    [1, 1, -1, 2.5, 'cat']
    """
    spelling = text.replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(spelling) or not math.isfinite(number := float(spelling)):
        return text
    if abs(number) >= 2**53:  # Through Decimal, such integers stay distinct.
        return int(decimal.Decimal(spelling))
    return int(number) if number.is_integer() else number


def find_classes(labels: Iterable[Label]) -> tuple[Label, ...]:
    """The distinct labels in class order: numbers ascending, then text by code point."""
    return tuple(sorted(set(labels), key=lambda label: (isinstance(label, str), label)))


def first_appearances(values: Iterable[Any]) -> np.ndarray:
    """
    >>> first_appearances("bab").tolist()
    [0, 1, 0]
    """
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])


def class_indices(labels: Sequence[Label], classes: Sequence[Label]) -> np.ndarray:
    """Each label's position in `classes`, or −1."""
    position = {label: index for index, label in enumerate(classes)}
    return np.array([position.get(label, -1) for label in labels])
