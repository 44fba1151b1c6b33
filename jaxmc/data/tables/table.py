"""What a table offers, whatever its format."""

import abc
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

HEAD_ROWS = 1000


def head_rows(width: int) -> int:
    """The number of rows from which a table is judged: fewer if they are long."""
    return max(min(HEAD_ROWS, 20_000 // width + 1), min(31, 200_000 // width), 4)


class Record(NamedTuple):
    """A row that is not empty, and the number of the line on which it starts."""

    line: int
    cells: list[str]


class Block(NamedTuple):
    """Some consecutive rows. Reading by blocks bounds the number of Python strings alive.

    Attributes:
        lines: the number of each row's line.
        numbers: (rows, columns) floats, none infinite; or else those cells as text, row after row.
        texts: the cells of other columns, by column.
    """

    lines: Sequence[int]
    numbers: np.ndarray | list[str]
    texts: dict[int, list[str]]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Table(abc.ABC):
    """A table whose layout is known.

    Attributes:
        names: of the columns, "" for one that has none. None for a table without a header.
        head: the first rows of data.
        max_rows: a bound on the number of rows.
        held_bytes: the memory that the table occupies.
        unit: what messages call a line.
    """

    path: Path
    width: int
    names: tuple[str, ...] | None
    head: list[Record]
    max_rows: int
    held_bytes: int
    decimal: str = "."
    unit: str = "line"
    notes: tuple[str, ...] = ()

    @abc.abstractmethod
    def blocks(
        self, numeric: list[int], textual: list[int], may_lack: bool = False
    ) -> Iterator[Block]:
        """All rows of data. Blocks whose `numbers` are text also have the text of column 0.

        Args:
            may_lack: whether a missing number may come as NaN, without its text for a refusal.
        """

    def sample(self, column: int) -> list[str]:
        """A column's cells in the first rows."""
        return [record.cells[column].strip() for record in self.head]

    def hint(self, line: int) -> str:
        """More advice for a fault in this line."""
        return ""


def column_name(cell: str) -> str:
    """Nothing for the name that pandas gives to a column without one."""
    return "" if re.fullmatch(r"Unnamed: \d+(\.\d+)?", cell) else cell
