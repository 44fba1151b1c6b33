"""Parquet files and Excel workbooks, which pandas reads."""

import contextlib
import dataclasses
import importlib.util
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxmc._inputs import require_bytes
from jaxmc.data.options import ReadOptions
from jaxmc.data.tables import table
from jaxmc.data.tables.table import Block, Record, Table
from jaxmc.data.text import clean, quote

_BLOCK_CELLS = 2**18
_PACKAGES = {"Parquet": "pyarrow", "Excel": "openpyxl"}


@contextlib.contextmanager
def _refusing(path: Path, form: str) -> Iterator[None]:
    """Names the extra that a format needs, and the damage that its library meets."""
    if importlib.util.find_spec(_PACKAGES[form]) is None:
        extra = f"pip install 'jaxmc[{form.lower()}]'"
        raise ValueError(f"{path}: {form} files need {_PACKAGES[form]}; run {extra}.")
    try:
        yield
    except Exception as error:  # Neither library says what it may raise.
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path}: the {form} file is cut off or damaged ({cause}).") from None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Frame(Table):
    frame: Any

    def blocks(
        self, numeric: list[int], textual: list[int], may_lack: bool = False
    ) -> Iterator[Block]:
        size = max(_BLOCK_CELLS // self.width, len(self.frame) // 32, 1)
        for start in range(0, len(self.frame), size):
            rows = self.frame.iloc[start : start + size]
            part = rows.iloc[:, numeric]
            are_numbers = all(dtype.kind in "biuf" for dtype in part.dtypes)
            numbers = part.to_numpy(float, na_value=np.nan) if are_numbers else np.array(np.inf)
            is_plain = (~np.isinf(numbers) if may_lack else np.isfinite(numbers)).all()
            columns = sorted({0, *textual})
            yield Block(
                range(start + 1, start + 1 + len(rows)),
                numbers if is_plain else _texts(part).ravel().tolist(),
                dict(zip(columns, _texts(rows.iloc[:, columns]).T.tolist(), strict=True)),
            )


def _texts(frame: Any) -> np.ndarray:
    """The cells as text, which is empty for a null."""
    cells = frame.astype(object).to_numpy()
    return np.where(frame.isna().to_numpy(bool), "", np.frompyfunc(str, 1, 1)(cells))


def read_parquet(path: Path, raw: bytes) -> Table:
    """A frame's index comes first, unless it only counts the rows."""
    import pandas as pd

    with _refusing(path, "Parquet"):
        import pyarrow.parquet

        about = pyarrow.parquet.read_metadata(io.BytesIO(raw))
        stored = sum(about.row_group(at).total_byte_size for at in range(about.num_row_groups))
    needed = len(raw) + 4 * max(8 * about.num_rows * about.num_columns, stored)
    require_bytes(f"{path}: reading its {about.num_rows:,} rows", needed, "use fewer.")
    with _refusing(path, "Parquet"):
        frame = pd.read_parquet(io.BytesIO(raw), engine="pyarrow")
    if frame.empty:
        raise ValueError(f"{path}: the file has no rows.")
    names = list(frame.columns)
    if frame.index.names != [None] or not isinstance(frame.index, pd.RangeIndex):
        names = [name or "" for name in frame.index.names] + names
        frame = frame.reset_index(allow_duplicates=True)
    count = table.head_rows(len(names))
    return _Frame(
        path=path,
        width=len(names),
        names=tuple(table.column_name(clean(str(name))) for name in names),
        head=[Record(*row) for row in enumerate(_texts(frame.iloc[:count]).tolist(), start=1)],
        max_rows=len(frame),
        held_bytes=needed // 2,
        unit="row",
        frame=frame,
    )


def sheet_as_csv(path: Path, raw: bytes, options: ReadOptions) -> tuple[bytes, list[str]]:
    """A sheet with a line for each of its rows, since it has titles and headers as a CSV has."""
    import pandas as pd

    with _refusing(path, "Excel"):
        book = pd.ExcelFile(io.BytesIO(raw), engine="openpyxl")
    names = book.sheet_names
    visible = [name for name in names if book.book[name].sheet_state == "visible"] or names
    by_key = dict(enumerate(names, start=1)) | {name: name for name in names}
    key = options.sheet
    name = next(iter(visible), None) if key is None else by_key.get(str(key), by_key.get(key))
    if name is None:
        shown = ", ".join(map(quote, names))
        raise ValueError(f"{path} has no sheet {quote(key)} for data.sheet; it has {shown}.")
    height, width = book.book[name].max_row or 0, book.book[name].max_column or 0
    what = f"{path}: the {height:,} rows and {width:,} columns of {quote(name)}"
    require_bytes(what, 100 * height * width, "delete those outside the table, or save it as CSV.")
    with _refusing(path, "Excel"):
        frame = pd.read_excel(book, name, header=None, dtype=object, na_filter=False)

    def spell(cell: object) -> str:
        if isinstance(cell, float):  # An error such as #DIV/0! is NaN.
            return str(cell).replace(".", options.decimal or ".")
        return " ".join(str(cell).splitlines())

    text = frame.map(spell).to_csv(header=False, index=False, lineterminator="\n")
    note = f"the sheet {quote(name)} is read, of {len(names)} (data.sheet)"
    return text.encode(), [note] * (len(names) > 1 and key is None)
