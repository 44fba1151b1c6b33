"""Splitting the lines of a CSV file or its kin into cells.

pandas splits and converts the lines that are plainly rows. It cannot tell a row that is cut off
from one with empty cells, accepts stray quotes and counts no lines, so any other block of lines
goes through `records`, which names the line at fault.
"""

import array
import csv
import dataclasses
import io
import itertools
import operator
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

import numpy as np

from jaxmc.data.tables.table import Block, Record, Table

_BLOCK_BYTES = 2**19
# With longer lines a block has so few that pandas spends its time on setting up columns.
_LONGEST_PLAIN_LINE = 2**12


def refuse(path: Path, line: int, cause: str) -> NoReturn:
    raise ValueError(f"{path}, line {line}: {cause}.") from None


def is_comment(record: Record) -> bool:
    """Whether it looks like one. A row of the table's width is data all the same."""
    return record.cells[0].startswith("#")


def lines_from(content: bytes, start: int) -> io.BytesIO:
    """The lines of `content`, but for the first `start`."""
    lines = io.BytesIO(content)
    for _ in itertools.islice(lines, start):
        pass
    return lines


def records(path: Path, lines: Iterable[bytes], separator: str, start: int) -> Iterator[Record]:
    """The rows in some lines, empty ones too. `start` lines of the file come before them."""
    source = map(bytes.decode, lines)
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for row in reader:
            yield Record(line, row)
            line = start + reader.line_num + 1
    except csv.Error as error:
        if "field limit" not in str(error):
            refuse(path, line, f"a quoted cell is not closed, or has text after it ({error})")
        cause = f"a cell is longer than {csv.field_size_limit():,} characters; shorten it"
        refuse(path, line, cause + ", or close its quote" * (start + reader.line_num > line))


def is_filled(record: Record) -> bool:
    return any(map(str.strip, record.cells))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Delimited(Table):
    """A table in UTF-8 text."""

    content: bytes
    separator: str

    def hint(self, line: int) -> str:
        return ". If it is no row of data, see data.skip_lines" * (line == self.head[0].line)

    def blocks(
        self, numeric: list[int], textual: list[int], may_lack: bool = False
    ) -> Iterator[Block]:
        start = self.head[0].line - 1
        stream = lines_from(self.content, start)
        while first := stream.readlines(_BLOCK_BYTES):
            offset = stream.tell()
            plain = self._plain(first, start, numeric, textual, may_lack)
            yield plain or self._careful(first, stream, start, numeric, textual)
            start += len(first) + self.content.count(b"\n", offset, stream.tell())

    def _plain(
        self, lines: list[bytes], start: int, numeric: list[int], textual: list[int], may_lack: bool
    ) -> Block | None:
        """None unless each line is a whole row, whose numbers are all plain."""
        import pandas as pd  # It is slow to load, and only tables need it.

        text, mark = b"".join(lines), self.separator.encode()
        if (
            self.separator not in ",;|\t"
            or max(map(len, lines)) > _LONGEST_PLAIN_LINE
            or not numeric
            or len({*numeric, *textual}) < len(numeric) + len(textual)
            or (self.decimal == "," and b"." in text)  # It may group thousands.
        ):
            return None
        bare = re.sub(rb'"(?<![^%s\n]")[^"\n]*"(?![^%s\n])' % (mark, mark), b"", text)
        if b'"' in bare or {line.count(mark) for line in bare.splitlines()} != {self.width - 1}:
            return None
        rounds_loosely = pd.__version__.startswith(("2.", "3.0."))  # Later ones are exact anyway.
        try:
            frame = pd.read_csv(
                io.BytesIO(text),
                sep=self.separator,
                decimal=self.decimal,
                header=None,
                usecols=[*numeric, *textual],
                dtype=dict.fromkeys(numeric, float) | dict.fromkeys(textual, object),
                na_filter=may_lack,
                na_values={column: ["", "NA", "NaN", "nan", "?"] for column in numeric},
                keep_default_na=False,
                skip_blank_lines=False,
                low_memory=False,
                **({"float_precision": "round_trip"} if rounds_loosely else {}),
            )
        except (ValueError, OverflowError):
            return None
        numbers = frame[numeric].to_numpy(float)
        # A line without any number may be empty, and so no row.
        has_numbers = (np.any if may_lack else np.all)(~np.isnan(numbers), axis=1).all()
        if len(frame) != len(lines) or np.isinf(numbers).any() or not has_numbers:
            return None
        texts = {column: frame[column].tolist() for column in textual}
        return Block(range(start + 1, start + 1 + len(lines)), numbers, texts)

    def _careful(
        self,
        lines: list[bytes],
        rest: Iterator[bytes],
        start: int,
        numeric: list[int],
        textual: list[int],
    ) -> Block:
        """The rows that start in `lines`. The last may have a quoted cell that runs into `rest`."""
        pending, rows = iter(lines), []
        for record in records(self.path, itertools.chain(pending, rest), self.separator, start):
            if is_filled(record) and self._is_row(record):
                rows.append(record)
            if not operator.length_hint(pending):
                break
        return Block(
            array.array("q", (record.line for record in rows)),
            [row[column] for _, row in rows for column in numeric],
            {column: [row[column] for _, row in rows] for column in {0, *textual}},
        )

    def _is_row(self, record: Record) -> bool:
        """False for a comment. Any other record of the wrong width is refused."""
        count = len(record.cells)
        if count >= self.width and not "".join(record.cells[self.width :]).strip():
            return True
        if is_comment(record):
            return False
        cause = "is cut off" if count < self.width else "has a separator outside quotes"
        refuse(
            self.path,
            record.line,
            f"it has {count} cell(s) and the table has {self.width}, so it {cause}, or "
            f"data.separator is not {self.separator!r}{self.hint(record.line)}",
        )
