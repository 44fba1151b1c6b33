"""Finding the table in a text file: its separator, title, header and decimal mark."""

import collections
import contextlib
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from jaxmc.data.labels import is_missing
from jaxmc.data.options import ReadOptions
from jaxmc.data.tables import cells, delimited, table
from jaxmc.data.tables.delimited import Delimited, is_comment, refuse
from jaxmc.data.tables.table import Record
from jaxmc.data.text import clean, quote, simplify

# The earlier wins a tie, since decimal commas can make a table of semicolons split evenly too.
_SEPARATORS = "\t;|,"


def find_table(
    path: Path, content: bytes, options: ReadOptions, known: Collection[str]
) -> Delimited:
    """The layout of UTF-8 text. A first row that holds one of the `known` names is the header."""
    start = options.skip_lines or 0
    separator: str | None = "\t" if options.separator == "tab" else options.separator
    if hint := re.fullmatch(
        r'"?sep=(.)"?\W*', delimited.lines_from(content, 0).readline().decode()
    ):  # For Excel.
        start, separator = max(start, 1), separator or hint[1]
    mark = separator or find_separator(path, content, start)
    head = _head(_records(path, content, mark, start))
    titles = _titles(head) if options.skip_lines is None else []
    if not (head := head[len(titles) :]):
        raise ValueError(f"{path}: the file has no rows.")
    has_header = options.header
    if has_header is None:
        has_header = _is_header(path, head, known)
    doubtful = [title for title in titles if _count_filled(title) > 1 and not is_comment(title)]
    if doubtful and not has_header:
        cause = "it may be a title, a header or a row with empty cells"
        refuse(path, doubtful[0].line, f"{cause}; set data.skip_lines to the lines above the table")
    if not (body := head[has_header:]):
        raise ValueError(f"{path}: the file has a header and no rows.")

    usual = _commonest([len(record.cells) for record in body])
    regular = [record for record in body if len(record.cells) == usual]
    width, names = max(map(_filled_width, regular)), None
    if has_header:
        names = _names(head[0], width, usual)
        width = len(names)
    notes = [f"lines 1 to {head[0].line - 1} are above the table, and skipped"] if titles else []
    if not has_header and options.header is None:
        notes.append(f"line {head[0].line} is read as data, not as a header (data.header)")
    decimal = options.decimal or _find_decimal(path, body, mark)
    body = [
        Record(line, row + [""] * (width - len(row)))
        for line, row in body[: table.head_rows(width)]
    ]
    return Delimited(
        path=path,
        width=width,
        names=names,
        head=body,
        max_rows=min(content.count(b"\n"), len(content) // width) + 1,
        held_bytes=len(content),
        decimal=decimal,
        notes=tuple(notes),
        content=content,
        separator=mark,
    )


def _records(path: Path, content: bytes, separator: str, start: int) -> Iterator[Record]:
    lines = delimited.lines_from(content, start)
    return filter(delimited.is_filled, delimited.records(path, lines, separator, start))


def _head(records: Iterator[Record]) -> list[Record]:
    """Titles count for little, as the rows are counted by their cells."""
    head: list[Record] = []
    size = widest = 0
    for record in itertools.islice(records, table.HEAD_ROWS):
        head.append(record)
        size, widest = size + len(record.cells), max(widest, len(record.cells))
        if len(head) >= (rows := table.head_rows(widest)) and size >= rows * widest:
            break
    return head


def _commonest(counts: list[int]) -> int:
    """The largest in a tie."""
    tally = collections.Counter(counts)
    return max(tally, key=lambda count: (tally[count], count), default=0)


def _count_filled(record: Record) -> int:
    return sum(bool(cell.strip()) for cell in record.cells)


def _filled_width(record: Record) -> int:
    return max(index for index, cell in enumerate(record.cells, start=1) if cell.strip())


def find_separator(path: Path, content: bytes, start: int = 0) -> str:
    """The one that splits the most rows alike, and spaces only if no other splits half."""

    def share(separator: str) -> float:
        widths = []
        with contextlib.suppress(ValueError):
            for record in itertools.islice(_records(path, content, separator, start), 100):
                widths += [] if record.cells[0].startswith("# ") else [len(record.cells)]
        usual = _commonest([width for width in widths if width > 1])
        return widths.count(usual) / max(len(widths), 1)

    best = max(_SEPARATORS, key=share)
    return best if share(best) >= min(share(" "), 0.5) else " "


def _titles(head: list[Record]) -> list[Record]:
    """The first rows, for as long as they are text that does not span the table."""
    rows = [record for record in head if not is_comment(record)] or head
    usual = _commonest([_count_filled(record) for record in rows])
    widths = {_commonest([len(record.cells) for record in rows]), usual}

    def is_title(record: Record) -> bool:
        filled = [cell for cell in record.cells if cell.strip()]
        if is_comment(record) and len(record.cells) - (record.cells[0] == "#") not in widths:
            return True
        # A header may leave the index unnamed.
        spans = len(filled) >= usual or len(filled) == usual - 1 > 1
        return not spans and not any(map(cells.decimal_marks, filled[:1]))

    return list(itertools.takewhile(is_title, head))


def _is_header(path: Path, head: list[Record], known: Collection[str]) -> bool:
    first, *body = head
    simple = set(map(simplify, known))
    filled = {index: cell for index, cell in enumerate(first.cells) if not is_missing(cell)}
    words = {index for index, cell in filled.items() if not cells.decimal_marks(cell)}
    if any(simplify(filled[index]) in simple for index in words):
        return True
    below = {i: [row[i] for _, row in body[:30] if i < len(row) and row[i].strip()] for i in words}
    recurs = any(filled[index] in below[index] for index in words)
    numbers = [filled[index].strip() for index in filled if index not in words]
    if not numbers:
        return not recurs
    over_numbers = any(c and all(map(cells.decimal_marks, c)) for c in below.values())
    # Such names are years, or the 0, 1, 2 that a data frame has by default.
    whole = [int(number) for number in numbers if number.isdecimal() and len(number) < 10]
    ascend = len(whole) == len(numbers) and whole == sorted(set(whole))
    count = len(numbers) > 2 and ascend and whole[-1] == len(whole) - 1
    if not over_numbers and (recurs or not count):
        return False
    if recurs or not ascend or not (words or len(whole) > 7 or not first.cells[0].strip()):
        refuse(path, first.line, "it may be the header or a row of data; set data.header")
    return True


def _names(header: Record, filled: int, usual: int) -> tuple[str, ...]:
    """For rows of `usual` cells, of which the first `filled` are in use."""
    names = [clean(cell) for cell in header.cells[: _filled_width(header)]]
    if names[0] == "#" and len(names) == usual + 1:
        del names[0]
    names[0] = names[0].removeprefix("# ")  # As NumPy writes a header.
    if len(header.cells) == filled - 1:
        names.insert(0, "")  # As R writes one above row names.
    names += [""] * (min(filled, len(header.cells)) - len(names))
    return tuple(map(table.column_name, names))


def _find_decimal(path: Path, body: list[Record], separator: str) -> str:
    """The mark that most cells prove. A cell such as 1,234 proves none."""
    proofs = collections.Counter[str]()
    doubtful = None
    for line, row in body:
        for cell in row:
            if "," not in cell and "." not in cell:
                continue
            if len(marks := cells.decimal_marks(cell)) == 1:
                proofs.update(marks)
            elif marks and ("," in cell or separator == ";"):
                doubtful = doubtful or (line, cell)
    if doubtful and not proofs:
        cause = f"{quote(doubtful[1])} may have decimals or thousands"
        refuse(path, doubtful[0], f'{cause}; set data.decimal to "." or ","')
    return max(".,", key=proofs.__getitem__)
