"""Labels that are in a file of their own, one for each line of the features."""

from pathlib import Path
from typing import Any

from jaxmc.data import arrays, formats, labels
from jaxmc.data.dataset import Dataset
from jaxmc.data.options import Expected, ReadOptions
from jaxmc.data.tables import cells, layout
from jaxmc.data.tables.columns import is_label_name
from jaxmc.data.text import clean, quote


def with_label_file(
    data: Dataset, path: Path, options: ReadOptions, expected: Expected | None
) -> Dataset:
    """Gives the lines of a file, which are still in its order, the labels in `path`.

    Raises:
        ValueError: naming the file and the cause.
    """
    file, count = formats.open_file(path, ReadOptions(encoding=options.encoding)), data.x.shape[0]
    notes: list[str] = []
    if file.form == "npz":
        texts = arrays.label_texts(path, file.content)
    else:
        texts, notes = _from_table(file, data, options)
    if len(texts) != count:
        raise ValueError(f"{path} has {len(texts):,} labels for {count:,} rows of features.")
    data = data.with_note(*(f"in {path.name}, {note}" for note in file.notes + notes))
    if data.labels is not None:
        data = data.with_note(f"its own labels give way to those in {path.name}")
    spellings = labels.Spellings(texts)
    return labels.with_labels(data, spellings, options, expected, lambda n: f"{path}, row {n}")


def _from_table(
    file: formats.Opened, data: Dataset, options: ReadOptions
) -> tuple[list[str], list[str]]:
    """The labels, alone or after an index, and notes. A row too many may be the header."""
    path, count = file.path, data.x.shape[0]
    # Spaces are part of a label, and the count of rows tells whether there is a header.
    separator: Any = layout.find_separator(path, file.content) if file.form != "Parquet" else ","
    plain = ReadOptions(
        header=False, skip_lines=0, decimal=".", separator=separator.replace(" ", "\t")
    )
    table = formats.open_table(file, plain, ())
    if table.width > 2:
        raise ValueError(
            f"{path} has {table.width} columns; give one label a line, perhaps after an id."
        )
    blocks = list(table.blocks([], list(range(table.width))))
    columns = [[clean(c) for block in blocks for c in block.texts[n]] for n in range(table.width)]
    names, notes = table.names, []
    if names is None and len(columns[0]) == count + 1:
        names = tuple(column.pop(0) for column in columns)
        first, others = names[-1], columns[-1]
        is_label = first in others or all(map(cells.decimal_marks, names))
        if is_label and names[0] and not options.header:
            raise ValueError(
                f"{path} has {count + 1:,} labels for {count:,} rows of features. If the first, "
                f"{quote(first)}, is a header, set data.header = true."
            )
        notes.append(f"{quote(first)} is taken for a header")
    elif names is None and is_label_name(columns[-1][0]) and columns[-1][0] not in columns[-1][1:]:
        names = tuple(column.pop(0) for column in columns)
    if names and is_label_name(names[0]) and not is_label_name(names[-1]):
        columns.reverse()
    if table.width == 2:
        _require_order(path, columns[0], data)
    return columns[-1], notes


def _require_order(path: Path, ids: list[str], data: Dataset) -> None:
    """Labels are matched by position, which the ids beside them must not contradict."""
    if len(set(ids)) < len(ids) / 2:
        raise ValueError(f"{path}: its lines have two values, and neither is an id; give one.")
    own = data.columns["id"].tolist() if "id" in data.columns else ids
    if own != ids and set(own) == set(ids):
        raise ValueError(f"{path}: its ids are in another order than the features'; sort both.")
