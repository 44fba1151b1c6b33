"""Telling a file's format, and opening a table in any of them."""

import dataclasses
import io
import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from jaxmc.data import text
from jaxmc.data.dataset import Format
from jaxmc.data.options import ReadOptions
from jaxmc.data.tables import frames, layout
from jaxmc.data.tables.table import Table

_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".svm", ".libsvm", ".svmlight"), "LIBSVM"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "CSV"),
}
_UNREAD_BINARY: dict[bytes | tuple[bytes, ...], str] = {
    b"ARROW1": "Arrow",
    b"\x89HDF": "HDF5",
    b"\xd0\xcf\x11\xe0": "Excel .xls and password-protected",
    b"MATLAB ": "MATLAB",
    b"SQLite format": "SQLite",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "pickle",
}
_UNREAD_TEXT = {
    "JSON": r'\s*+(\{\s*+"|\[\s*+([\[{"]|-?[\d.]++(e[+-]?\d++)?\s*+,))',
    "XML and HTML": r"(?i)\s*+<(\?xml|!doctype|html|table)\b",
}
_SAVE = "save the table as CSV, .xlsx, Parquet or .npz"
_PAIRS = re.compile(
    r"([^\s,;:]+\s+([a-z]+:[^\s:;]+\s+)*)?((qid|cost|sid|\d+):[^\s:;]+(\s+|$))+(#.*)?"
)


class Opened(NamedTuple):
    """A file's content, which is UTF-8 if it is text, and what was guessed about it."""

    path: Path
    form: Format
    content: bytes
    notes: list[str]


def open_file(path: Path, options: ReadOptions) -> Opened:
    """Raises ValueError if the file cannot be read, or is of a format that is not."""
    raw = text.read_bytes(path)
    if (
        raw.startswith(text.ZIP)
        and "xl/workbook.xml" in zipfile.ZipFile(io.BytesIO(raw)).namelist()
    ):
        return Opened(path, "Excel", *frames.sheet_as_csv(path, raw, options))
    if raw.startswith((text.ZIP, b"\x93NUMPY")):
        return Opened(path, "npz", raw, [])
    if raw.startswith(b"PAR1") and b"\0" in raw:
        return Opened(path, "Parquet", raw, [])
    for magic, name in _UNREAD_BINARY.items():
        if raw.startswith(magic) and b"\0" in raw:
            raise ValueError(f"{path}: {name} files are not read; {_SAVE}.")
    content, notes = text.to_utf8(path, raw, options.encoding)
    start = content[: 2**20].decode(errors="ignore")
    if options.skip_lines is None:
        _refuse_unread_text(path, start)
    return Opened(path, _text_format(path, start, options), content, notes)


def _refuse_unread_text(path: Path, start: str) -> None:
    for name, pattern in _UNREAD_TEXT.items():
        if re.match(pattern, start):
            raise ValueError(f"{path}: {name} files are not read; {_SAVE}.")


def arff_refusal(file: Opened, options: ReadOptions) -> str | None:
    """For a file that could not be read, the cause if it is ARFF."""
    is_arff = re.search(rb"(?im)^[ \t]*+@relation\b", file.content[: 2**16])
    if options.skip_lines is not None or not is_arff:
        return None
    message = f"{file.path}: ARFF files are not read; {_SAVE}"
    if rows := re.search(rb"(?im)^[ \t]*+@data\s*+[^\s{]", file.content):
        above = file.content.count(b"\n", 0, rows.end())
        message += f", or read its rows without their names by data.skip_lines = {above}"
    return f"{message}."


def _text_format(path: Path, start: str, options: ReadOptions) -> Format:
    """By the first lines. The name decides where they are not plainly LIBSVM."""
    named = [_SUFFIXES[s] for s in map(str.lower, path.suffixes) if s in _SUFFIXES]
    lines = [line.strip() for line in start.split("\n", 200)[:200]]
    lines = [line for line in lines if line and not line.startswith("#")]
    paired = [bool(_PAIRS.fullmatch(" ".join(line.split()[:8]))) for line in lines]
    alone = [not re.search(r"[\s,;|]", line.partition(" #")[0].strip()) for line in lines]
    if any(paired) and (paired[0] or alone[0]) and options.separator is None:
        return "LIBSVM"
    if named:
        return named[-1]
    return "LIBSVM" if all(alone) or (any(paired) and options.separator is None) else "CSV"


def open_table(file: Opened, options: ReadOptions, known: Collection[str]) -> Table:
    """A first row that holds one of the `known` names is the header."""
    if file.form == "Parquet":
        return frames.read_parquet(file.path, file.content)
    if file.form == "Excel":
        options = dataclasses.replace(options, separator=",", decimal=options.decimal or ".")
    return layout.find_table(file.path, file.content, options, known)
