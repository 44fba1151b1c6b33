"""Numbers as people write them."""

import contextlib
import math
import re

import numpy as np

from jaxmc.data.dataset import NUMBER

_BOOLEANS = {"true": 1.0, "false": 0.0}
_NUMBER = re.compile(NUMBER)
# For each decimal mark, a number with its digits in groups of three.
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([,\s]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([.\s]\d{3})+(,\d*)?"),
}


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
