"""The LIBSVM text format: `label index:value index:value ... # comment`, one row a line.

A line of a candidate list has `qid:name` after its label.
"""

import dataclasses
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import scipy.sparse

from jaxmc.data.dataset import Dataset, parse_label
from jaxmc.data.text import quote
from jaxmc.models._model import Label

_MAX_INDEX = 2**31 - 2
_PAIR = np.dtype([("index", np.int64), ("value", np.float64)])
# Lines are parsed in batches, which bounds the number of Python strings alive.
_BATCH_CHARACTERS = 2**18
_QID = re.compile(r"qid:(\S+)\s*")


class Line(NamedTuple):
    """A line that holds a row, without its comment. `label` is empty in a file that has none."""

    number: int
    label: str
    pairs: str


def parse_text(path: Path, text: str, needs_labels: bool = True) -> Dataset:
    """The rows or candidates of a file. Indices count from 0 if index 0 occurs, or else from 1.

    Raises:
        ValueError: naming the file, the line and the cause.
    """
    lines = split_lines(path, text, needs_labels)
    found = [_QID.match(line.pairs) for line in lines]
    if not any(found):
        return parse_lines(path, lines)
    groups, rest = [], []
    for line, qid in zip(lines, found, strict=True):
        if qid is None:
            refuse(path, line, "it has no qid after its label, and other lines have one")
        groups.append(parse_label(qid[1]))
        rest.append(line._replace(pairs=line.pairs[qid.end() :]))
    columns = {"group": np.array(groups, object)}
    return dataclasses.replace(parse_lines(path, rest), kind="lists", columns=columns)


def split_lines(path: Path, text: str, needs_labels: bool = True) -> list[Line]:
    """The lines that hold rows; there is at least one."""
    lines = list(_split_lines(text))
    if not lines:
        raise ValueError(f"{path}: the file has no rows.")
    if needs_labels or not all(":" in line.label for line in lines):
        return lines
    return [Line(n, "", f"{first} {rest}".partition("#")[0]) for n, first, rest in lines]


def parse_lines(path: Path, lines: list[Line]) -> Dataset:
    """The rows of some lines. `path` is for messages."""
    labels = _parse_labels(path, lines) if lines[0].label else None
    pairs = np.concatenate([_parse_pairs(path, batch) for batch in _batches(lines)])
    starts = np.cumsum([0, *(line.pairs.count(":") for line in lines)])
    base = int(pairs["index"].min(initial=1))
    x = scipy.sparse.csr_array(
        (pairs["value"].copy(), pairs["index"] - base, starts),
        shape=(len(lines), pairs["index"].max(initial=0) + 1 - base),
    )
    x.sort_indices()
    if not x.has_canonical_format:
        rows = np.repeat(np.arange(len(lines)), np.diff(starts))
        first = np.argmax((np.diff(rows) == 0) & (np.diff(x.indices) == 0))
        refuse(path, lines[rows[first]], f"index {x.indices[first] + base} is repeated")
    return Dataset(x, labels, base)


def align(data: Dataset, index_base: int, width: int) -> tuple[Dataset, int]:
    """Gives a LIBSVM file the columns of a training set.

    Returns:
        The aligned rows, and the number of features that were dropped as unknown to training.
    """
    assert data.index_base is not None
    entries = data.x.tocoo()
    columns = entries.col + (data.index_base - index_base)
    known = (columns >= 0) & (columns < width)
    x = scipy.sparse.csr_array(
        (entries.data[known], (entries.row[known], columns[known])), shape=(data.x.shape[0], width)
    )
    return dataclasses.replace(data, x=x, index_base=index_base), len(np.unique(columns[~known]))


def refuse(path: Path, line: Line, cause: str) -> NoReturn:
    """Raises the ValueError that names the file, the line and the cause."""
    raise ValueError(f"{path}, line {line.number}: {cause}.") from None


def _split_lines(text: str) -> Iterator[Line]:
    for number, line in enumerate(text.split("\n"), start=1):
        # The label is split off first, since it may contain "#", as "C#" does.
        label, pairs, *_ = *line.split(maxsplit=1), "", ""
        if label and not label.startswith("#"):
            yield Line(number, label, pairs.partition("#")[0])


def _parse_labels(path: Path, lines: list[Line]) -> list[Label]:
    parsed: dict[str, Label] = {}
    for line in lines:
        if line.label in parsed:
            continue
        shown = quote(line.label)
        if ":" in line.label:
            refuse(path, line, f"the line starts with {shown}, not with a label and a space")
        if "," in line.label or ";" in line.label:
            refuse(path, line, f"{shown} is several labels or a table's row; give one label a row")
        if line.label.lower() == "nan":
            refuse(path, line, f"the label is missing ({shown})")
        parsed[line.label] = parse_label(line.label)
    # A label alone is a row of zeros, but a lone word among numbered classes is a title.
    with_pairs = {parsed[line.label] for line in lines if line.pairs}
    if not any(isinstance(label, str) for label in with_pairs):
        for line in lines:
            if with_pairs and isinstance(parsed[line.label], str):
                cause = f"{quote(line.label)} stands alone, and the other labels are numbers"
                refuse(path, line, f"{cause}; start a comment with #")
    return [parsed[line.label] for line in lines]


def _batches(lines: list[Line]) -> Iterator[list[Line]]:
    start = size = 0
    for stop, line in enumerate(lines, start=1):
        size += len(line.pairs)
        if size >= _BATCH_CHARACTERS or stop == len(lines):
            yield lines[start:stop]
            start, size = stop, 0


def _parse_pairs(path: Path, lines: list[Line]) -> np.ndarray:
    pairs = _try_pairs(" ".join(line.pairs for line in lines))
    if pairs is not None:
        return pairs
    line = next(line for line in lines if _try_pairs(line.pairs) is None)
    token = next(token for token in line.pairs.split() if _try_pairs(token) is None)
    refuse(path, line, f"{quote(token)} {_diagnose(token, token == line.pairs.split()[0])}")


def _try_pairs(text: str) -> np.ndarray | None:
    """The index:value pairs in `text`, or None if any token is not a valid one."""
    tokens = text.replace("\N{MINUS SIGN}", "-").split()
    if not tokens:
        return np.empty(0, _PAIR)
    try:
        pairs = np.loadtxt(tokens, _PAIR, delimiter=":", comments=None, ndmin=1)
    except ValueError:
        return None
    index = pairs["index"]
    valid = index.min() >= 0 and index.max() <= _MAX_INDEX and np.isfinite(pairs["value"]).all()
    return pairs if valid else None


def _diagnose(token: str, follows_label: bool) -> str:
    index, colon, value = token.partition(":")
    if index == "qid":
        return "is out of place; write one qid:name directly after the label"
    if not colon and follows_label:
        return "is not index:value; the line has several labels, is cut off or is not LIBSVM"
    if not value:
        return "is not index:value; the line is cut off or has a stray space"
    if not (index.isascii() and index.isdigit()):
        return "does not start with an index, a whole number from 0"
    if float(index) > _MAX_INDEX:
        return f"has an index above the limit of {_MAX_INDEX}; renumber the features"
    try:
        if not math.isfinite(float(value)):
            return "has a value that is not finite"
    except ValueError:
        if "," in value:
            return "has a comma; write decimals with a point, and put spaces between pairs"
    return "has a value that is cut off or not a number"
