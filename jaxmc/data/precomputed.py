"""LIBSVM's layout for a precomputed kernel: `label 0:i 1:K(x,x_1) ... L:K(x,x_L)`, a row a line.

In a training file i is the row's own serial number, from 1 to L, and the rows may be any of the L
in any order. In a test file i can be anything. Every value is written, even a zero.
"""

import dataclasses
import re
from pathlib import Path

import numpy as np

from jaxmc.data import libsvm
from jaxmc.data.dataset import Dataset, parse_label
from jaxmc.data.options import Expected, ReadOptions
from jaxmc.data.text import quote, read_bytes, to_utf8

_SERIAL = re.compile(r"(?<!\S)0:(\S*)")
_LAYOUT = "with a precomputed kernel, a line is label 0:serial 1:K(x,x_1) ... L:K(x,x_L)"


@dataclasses.dataclass(frozen=True, eq=False)
class Columns:
    """The column of each training row, from 0, among the `width` of a file."""

    indices: np.ndarray
    width: int


def read_training(path: Path, options: ReadOptions) -> tuple[Dataset, Columns]:
    """The (n, n) Gram matrix in the order of the file's lines, and where its columns came from.

    Raises:
        ValueError: naming the file, the line and the cause.
    """
    data, serials = _read(path, options, None)
    width, indices = data.x.shape[1], []
    for line, text in serials:
        serial = parse_label(text)
        if not isinstance(serial, int) or not 1 <= serial <= width:
            cause = f"the serial number {quote(text)} is not a whole number from 1 to"
            libsvm.refuse(path, line, f"{cause} {width}, the number of kernel values")
        indices.append(serial - 1)
    columns = Columns(np.array(indices, np.int32), width)
    return select(data, columns), columns


def read_test(path: Path, columns: Columns, options: ReadOptions, expected: Expected) -> Dataset:
    """The (m, n) values of the kernel against the training rows, in their order."""
    data, _ = _read(path, options, expected)
    if data.x.shape[1] != columns.width:
        raise ValueError(
            f"{path}: its lines have {data.x.shape[1]} kernel values, and those of the training "
            f"file have {columns.width}. Both are against the same rows."
        )
    return select(data, columns)


def select(data: Dataset, columns: Columns) -> Dataset:
    """The values against the training rows alone, in their order."""
    return dataclasses.replace(data, x=data.x[:, columns.indices])


def _read(
    path: Path, options: ReadOptions, expected: Expected | None
) -> tuple[Dataset, list[tuple[libsvm.Line, str]]]:
    """The values from index 1 on, and each line with its text at index 0."""
    if options.index_base == 0 or options.missing is not None:
        key = "data.index_base = 0" if options.index_base == 0 else "data.missing"
        raise ValueError(f"{key} cannot be used for {path}: {_LAYOUT}.")
    content, notes = to_utf8(path, read_bytes(path), options.encoding)
    serials, needs_labels = [], expected is None or expected.needs_labels
    for line in libsvm.split_lines(path, content.decode(), needs_labels):
        texts = _SERIAL.findall(line.pairs)
        if len(texts) != 1:
            cause = f"index 0 is {'repeated' if texts else 'missing'}"
            libsvm.refuse(path, line, f"{cause}; {_LAYOUT}")
        serials.append((line._replace(pairs=_SERIAL.sub("", line.pairs).strip()), texts[0]))
    data = libsvm.parse_lines(path, [line for line, _ in serials], options, expected)
    counts, width = np.diff(data.x.indptr), data.x.shape[1]
    if (short := np.flatnonzero(counts < max(width, 1))).size:
        cause = f"it has {counts[short[0]]} of {max(width, 1)} kernel values"
        libsvm.refuse(path, serials[short[0]][0], f"{cause}; each must be written, even a zero")
    return data.with_note(*notes), serials
