"""The cells of a table: numbers, labels and names as people write them."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from jaxmc.data.dataset import parse_label
from jaxmc.data.text import quote
from jaxmc.models._model import Label

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "."}
_BOOLEANS = {"true": 1.0, "false": 0.0}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# For each decimal mark, a number with its digits in groups of three.
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([,\s]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([.\s]\d{3})+(,\d*)?"),
}


def clean(cell: str) -> str:
    """Text without the differences that cannot be seen."""
    return unicodedata.normalize("NFC", cell).replace("\xa0", " ").strip()


def simplify(name: str) -> str:
    """What two spellings of one name have in common.

    >>> simplify(" Sepal_Length") == simplify("sepal.length")
    True
    """
    return re.sub(r"[\s_.-]+", "", unicodedata.normalize("NFKC", name).casefold())


def find_lookalikes(values: Iterable[Label | None]) -> str | None:
    """Two words that may be one mistyped, for a message. Letters such as a and A differ."""
    seen: dict[str, str] = {}
    for value in dict.fromkeys(values):
        is_word = isinstance(value, str) and len(simple := simplify(value)) > 1
        if is_word and seen.setdefault(simple, str(value)) != value:
            return f"{quote(seen[simple])} and {quote(value)}"
    return None


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def parse_number(cell: str, decimal: str) -> float:
    """The number that a cell spells with this decimal mark, or NaN.

    >>> parse_number("1.234,5", ","), parse_number("TRUE", "."), parse_number("1,5", ".")
    (1234.5, 1.0, nan)
    """
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^\d{decimal}-]", "", text)
    if decimal == ",":
        text = text.translate({ord(","): ".", ord("."): ","})
    return float(text) if _NUMBER.fullmatch(text) else _BOOLEANS.get(text.lower(), math.nan)


def parse_numbers(cells: list[str], decimal: str) -> np.ndarray:
    """`parse_number` of each cell, in one call where all are plain. "inf" may give inf."""
    joined = "\0".join(cells)
    # Python would read 2020_01 as a number.
    if "_" not in joined and (decimal == "." or "." not in joined):
        with contextlib.suppress(ValueError):
            return np.array(
                cells if decimal == "." else joined.replace(",", ".").split("\0"), float
            )
    return np.array([parse_number(cell, decimal) for cell in cells], float)


def decimal_marks(cell: str) -> set[str]:
    """The decimal marks with which a cell is a number."""
    return {mark for mark in ".," if not math.isnan(parse_number(cell, mark))}


def parse_labels(cells: Iterable[str], decimal: str = ".") -> list[Label | None]:
    """Each cell's label. An empty cell has none, and neither has NA among numbers."""
    cells = list(cells)
    labels: dict[str, Label] = {}
    for cell in set(cells):
        text = clean(cell)
        number = parse_label(text.replace(decimal, "."))
        labels[cell] = text if isinstance(number, str) else number
    is_text = any(isinstance(labels[cell], str) and not is_missing(cell) for cell in labels)
    absent = {cell for cell in labels if labels[cell] == "" or (is_missing(cell) and not is_text)}
    return [None if cell in absent else labels[cell] for cell in cells]
