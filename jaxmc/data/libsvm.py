"""The LIBSVM text format: `label index:value index:value ... # comment`, one row a line.

A line of a candidate list has `qid:name` after its label. SVMlight's `cost:w` is a weight.
"""

import dataclasses
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import scipy.sparse

from jaxmc._inputs import require_bytes
from jaxmc.data import labels
from jaxmc.data.dataset import WARNING, Dataset, parse_label
from jaxmc.data.options import Expected, ReadOptions
from jaxmc.data.text import quote

_MAX_INDEX = 2**31 - 2
_PAIR = np.dtype([("index", np.int64), ("value", np.float64)])
# Lines are parsed in batches, which bounds the number of Python strings alive.
_BATCH_CHARACTERS = 2**18
_QID = re.compile(r"qid:(\S+)\s*")
_COST = re.compile(r"(?<!\S)cost:(\S*)\s*")


class Line(NamedTuple):
    """A line that holds a row, without its comment. `label` is empty in a file that has none."""

    number: int
    label: str
    pairs: str


def parse_text(
    path: Path,
    text: str,
    options: ReadOptions | None = None,
    expected: Expected | None = None,
    needs_labels: bool = True,
) -> Dataset:
    """The rows or candidates of a file. Indices count from 0 if index 0 occurs, or else from 1.

    Raises:
        ValueError: naming the file, the line and the cause.
    """
    lines, columns = split_lines(path, text, needs_labels), {}
    if any("cost:" in line.pairs for line in lines):
        columns["weight"] = np.array([_weight(path, line) for line in lines])
        lines = [line._replace(pairs=_COST.sub("", line.pairs)) for line in lines]
    if any(_QID.match(line.pairs) for line in lines):
        columns["group"] = np.empty(len(lines), object)
        for row, line in enumerate(lines):
            if (qid := _QID.match(line.pairs)) is None:
                refuse(path, line, "it has no qid after its label, and other lines have one")
            columns["group"][row] = parse_label(qid[1])
            lines[row] = line._replace(pairs=line.pairs[qid.end() :])
    return parse_lines(path, lines, options or ReadOptions(), expected).with_columns(**columns)


def _weight(path: Path, line: Line) -> float:
    first, *others = _COST.findall(line.pairs) or ["1"]
    if others or isinstance(weight := parse_label(first), str) or weight < 0:
        refuse(path, line, "cost: is the row's weight, and must be one number from 0")
    return float(weight)


def split_lines(path: Path, text: str, needs_labels: bool = True) -> list[Line]:
    """The lines that hold rows; there is at least one."""
    needed = 4 * len(text) + 32 * text.count(":") + 400 * text.count("\n")
    require_bytes(f"{path}: reading it", needed, "use fewer rows or features.")
    lines = list(_split_lines(text))
    if not lines:
        raise ValueError(f"{path}: the file has no rows.")
    if needs_labels or not all(":" in line.label for line in lines):
        return lines
    return [Line(n, "", f"{first} {rest}".partition("#")[0]) for n, first, rest in lines]


def parse_lines(
    path: Path, lines: list[Line], options: ReadOptions, expected: Expected | None
) -> Dataset:
    """The rows of some lines. `path` is for messages."""
    if lines[0].label:
        _check_labels(path, lines)
    starts = np.cumsum([0, *(line.pairs.count(":") for line in lines)])
    indices, values, end = np.empty(starts[-1], np.int64), np.empty(starts[-1]), 0
    for batch in _batches(lines):
        pairs = _parse_pairs(path, batch)
        entries = slice(end, end := end + len(pairs))
        indices[entries], values[entries] = pairs["index"], pairs["value"]
    base = int(indices.min(initial=1))
    if options.index_base is not None:
        if base < options.index_base:
            row = np.searchsorted(starts, np.argmin(indices), side="right") - 1
            refuse(path, lines[row], "it has index 0, and data.index_base = 1")
        base = options.index_base
    indices -= base
    x = scipy.sparse.csr_array((values, indices, starts), (len(lines), indices.max(initial=-1) + 1))
    x.sort_indices()
    if not x.has_canonical_format:
        rows = np.repeat(np.arange(len(lines)), np.diff(starts))
        first = np.argmax((np.diff(rows) == 0) & (np.diff(x.indices) == 0))
        refuse(path, lines[rows[first]], f"index {x.indices[first] + base} is repeated")
    data = Dataset(x, None, base, form="LIBSVM")
    if not lines[0].label:
        return data
    spellings = labels.Spellings(line.label for line in lines)
    return labels.with_labels(
        data, spellings, options, expected, lambda row: f"{path}, line {lines[row].number}"
    )


def conform(source: str, data: Dataset, options: ReadOptions, expected: Expected) -> Dataset:
    """Gives a file the expected features. It counts from where training did, unless told."""
    base, width = data.index_base, expected.width
    assert base is not None
    if options.index_base is None and expected.index_base is not None:
        base = expected.index_base
    elif options.index_base is None and base == 1 and 0 < data.x.shape[1] < width:
        doubt = (
            f"neither index 0 nor index {width} occurs, so the {width} features may count from 0 "
            "or from 1"
        )
        if expected.means is not None and _resembles_shifted(data, expected.means):
            raise ValueError(f"{source}: {doubt}; set data.index_base.")
        data = data.with_note(f"{WARNING}{doubt}. They are read from 1; set data.index_base")
    has_zero = data.index_base == 0 and base == 1
    data, dropped = align(data, base, width)
    if has_zero:
        return data.with_note(
            f"{WARNING}index 0 is ignored, since training counts from 1. If that file counts from "
            "0 and never uses it, set data.index_base = 0; if not, renumber this one"
        )
    note = f"{dropped} feature(s) beyond those of training are ignored"
    return data.with_note(note) if dropped else data


def _resembles_shifted(data: Dataset, means: np.ndarray) -> bool:
    """Whether the features' means are nearer to those of training if they count from 0."""
    own = np.zeros(len(means))
    own[: data.x.shape[1]] = data.x.mean(axis=0)
    return bool(np.abs(np.roll(own, 1) - means).sum() < np.abs(own - means).sum())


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


def _check_labels(path: Path, lines: list[Line]) -> None:
    is_word: dict[str, bool] = {}
    for line in lines:
        if line.label in is_word:
            continue
        shown = quote(line.label)
        if ":" in line.label:
            refuse(path, line, f"the line starts with {shown}, not with a label and a space")
        if "," in line.label or ";" in line.label:
            refuse(path, line, f"{shown} is several labels or a table's row; give one label a row")
        is_word[line.label] = isinstance(parse_label(line.label), str)
    # A label alone is a row of zeros, but a lone word among numbered classes is a title.
    if {is_word[line.label] for line in lines if line.pairs} == {False}:
        for line in lines:
            if is_word[line.label]:
                cause = f"{quote(line.label)} stands alone, and the other labels are numbers"
                refuse(path, line, f"{cause}; start a comment with #")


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
    if colon and index.isalpha():
        what = "is SVMlight's slack id, which is not supported" if index == "sid" else "is unknown"
        return f"{what}; remove it, as the only named tokens are qid: and cost:"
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
