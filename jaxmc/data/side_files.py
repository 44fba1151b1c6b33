"""The files of labels, subjects, weights or names for a data file that has no place for them."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from jaxmc.data import arrays, formats, labels
from jaxmc.data.dataset import Dataset
from jaxmc.data.options import Expected, ReadOptions
from jaxmc.data.tables import cells, layout
from jaxmc.data.tables.columns import is_label_name
from jaxmc.data.text import clean, quote, read_bytes, simplify, to_utf8


def with_label_file(
    data: Dataset, path: Path, options: ReadOptions, expected: Expected | None
) -> Dataset:
    """Gives the lines of a file, which are still in its order, the labels in `path`.

    Raises:
        ValueError: naming the file and the cause.
    """
    texts, notes = _read_values(path, "label", data.x.shape[0], data.columns.get("id"), options)
    data = data.with_note(*notes)
    if data.labels is not None:
        data = data.with_note(f"its own labels give way to those in {path.name}")
    spellings = labels.Spellings(texts)
    return labels.with_labels(data, spellings, options, expected, lambda n: f"{path}, row {n}")


def with_subjects(data: Dataset, path: Path, options: ReadOptions) -> Dataset:
    """Adds the subjects in a file that has one for each example, even for those left out."""
    count = data.examples_in_file or len(data.lengths)
    ids = None if data.examples_in_file else data.per_example("id")
    try:
        texts, notes = _read_values(path, "subject", count, ids, options)
    except ValueError as error:
        raise ValueError(f"data.subject_file: {error}") from None
    names, doubts = labels.parse_subjects(labels.Spellings(texts), options, place=path.name)
    names = names[data.rows]
    if (lacking := labels.absent(names)).any():
        row = data.rows[np.argmax(lacking)]
        raise ValueError(f"data.subject_file: {path}, row {row}: the subject is missing.")
    return data.with_columns(subject=np.repeat(names, data.lengths)).with_note(*notes, *doubts)


def _read_values(
    path: Path, role: str, count: int, ids: np.ndarray | None, options: ReadOptions
) -> tuple[list[str], list[str]]:
    """The `count` labels or subjects in a file, and notes."""
    file = formats.open_file(path, ReadOptions(encoding=options.encoding))
    notes: list[str] = []
    if file.form == "npz":
        texts = arrays.texts_alone(path, file.content, role)
    else:
        texts, notes = _from_table(file, role, count, ids, options)
    if len(texts) != count:
        raise ValueError(f"{path} has {len(texts):,} {role}s for {count:,} rows of features.")
    return texts, [f"in {path.name}, {note}" for note in file.notes + notes]


def _from_table(
    file: formats.Opened, role: str, count: int, ids: np.ndarray | None, options: ReadOptions
) -> tuple[list[str], list[str]]:
    """The values, alone or after an index, and notes. A row too many may be the header."""
    path = file.path
    # Spaces are part of a label, and the count of rows tells whether there is a header.
    separator: Any = layout.find_separator(path, file.content) if file.form != "Parquet" else ","
    plain = ReadOptions(
        header=False, skip_lines=0, decimal=".", separator=separator.replace(" ", "\t")
    )
    table = formats.open_table(file, plain, ())
    if table.width > 2:
        raise ValueError(
            f"{path} has {table.width} columns; give one {role} a line, perhaps after an id."
        )
    blocks = list(table.blocks([], list(range(table.width))))
    columns = [[clean(c) for block in blocks for c in block.texts[n]] for n in range(table.width)]
    names, notes = table.names, []
    is_name = is_label_name if role == "label" else _is_subject_name
    if names is None and len(columns[0]) == count + 1:
        names = tuple(column.pop(0) for column in columns)
        first, others = names[-1], columns[-1]
        is_label = first in others or all(map(cells.decimal_marks, names))
        if is_label and names[0] and not options.header:
            raise ValueError(
                f"{path} has {count + 1:,} {role}s for {count:,} rows of features. If the first, "
                f"{quote(first)}, is a header, set data.header = true."
            )
        notes.append(f"{quote(first)} is taken for a header")
    elif names is None and is_name(columns[-1][0]) and columns[-1][0] not in columns[-1][1:]:
        names = tuple(column.pop(0) for column in columns)
    if names and is_name(names[0]) and not is_name(names[-1]):
        columns.reverse()
    if table.width == 2:
        _require_order(path, columns[0], ids)
    return columns[-1], notes


def _is_subject_name(name: str) -> bool:
    return bool(re.fullmatch(r"(subject|group|patient|participant)(s|id)?", simplify(name)))


def _require_order(path: Path, ids: list[str], known: np.ndarray | None) -> None:
    """Values are matched by position, which the ids beside them must not contradict."""
    if len(set(ids)) < len(ids) / 2:
        raise ValueError(f"{path}: its lines have two values, and neither is an id; give one.")
    own = ids if known is None else known.tolist()
    if own != ids and set(own) == set(ids):
        raise ValueError(f"{path}: its ids are in another order than the features'; sort both.")


def _lines(path: Path, encoding: str | None) -> tuple[list[tuple[int, str]], list[str]]:
    """The numbered lines that are not blank or comments, and notes."""
    content, notes = to_utf8(path, read_bytes(path), encoding)
    lines = enumerate(map(clean, content.decode().split("\n")), start=1)
    kept = [(number, line) for number, line in lines if line and not line.startswith("# ")]
    return kept, [f"in {path.name}, {note}" for note in notes]


def with_weights(data: Dataset, path: Path, encoding: str | None = None) -> Dataset:
    """Adds the weights in a file that has one number a line, for each example in turn."""
    if "weight" in data.columns and data.form == "LIBSVM":
        raise ValueError("data.weight_file is set, and data.train has weights (cost:); keep one.")
    (lines, _), count = _lines(path, encoding), len(data.lengths)
    weights = cells.parse_numbers([line for _, line in lines], ".")
    for (number, line), weight in zip(lines, weights, strict=True):
        if not 0 <= weight < np.inf or "," in line:
            raise ValueError(f"{path}, line {number}: {quote(line)} is not a number from 0.")
    # The file also has weights for the examples that were left out.
    if len(weights) > count and len(weights) == data.examples_in_file:
        weights = weights[data.rows]
    if len(weights) != count:
        raise ValueError(f"{path} has {len(weights)} weights for {count} {data.kind}.")
    return data.with_columns(weight=np.repeat(weights, data.lengths))


def read_names(path: Path, base: int, encoding: str | None = None) -> tuple[list[str], list[str]]:
    """The names in a file of one a line, each perhaps after its index from `base`; and notes."""
    lines, notes = _lines(path, encoding)
    indexed = [re.fullmatch(r'"?(\d{1,10})"?[\s,;:]+"?(.+?)"?', line) for _, line in lines]
    # A name may start with a number, but hardly most of them, and none holds a tab.
    if 2 * sum(map(bool, indexed)) <= len(lines) and not any("\t" in line for _, line in lines):
        return [line for _, line in lines], notes
    for index, ((number, line), match) in enumerate(zip(lines, indexed, strict=True), start=base):
        if not match or int(match[1]) != index:
            raise ValueError(f"{path}, line {number}: index {index} is due, not {quote(line)}.")
    return [match[2] for match in indexed if match], notes


def with_names(data: Dataset, names: list[str]) -> Dataset:
    """Names the features. A LIBSVM file may never mention the last ones."""
    x, (size, width) = data.x, data.x.shape
    if data.index_base is not None and len(names) > width:
        x = scipy.sparse.csr_array((x.data, x.indices, x.indptr), (size, len(names)))
    if len(names) != x.shape[1] or len(set(names)) != len(names):
        raise ValueError(
            f"data.feature_names has {len(set(names))} different names for {width} features."
        )
    return dataclasses.replace(data, x=x, feature_names=tuple(names))
