"""The files that hold weights or names for a data file that has no place for them."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import scipy.sparse

from jaxmc.data.dataset import Dataset
from jaxmc.data.tables import cells
from jaxmc.data.text import clean, quote, read_bytes, to_utf8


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
