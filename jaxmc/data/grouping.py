"""From the lines of a file to its examples: rows, candidate lists or label sequences."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxmc.data.dataset import Dataset, find_classes, parse_label
from jaxmc.data.text import quote
from jaxmc.models._model import Label

CHOICES: dict[Label, int] = {1: 1, "true": 1, "yes": 1, 0: 0, -1: 0, "false": 0, "no": 0}


def make_examples(path: Path, data: Dataset, needs_labels: bool = True) -> Dataset:
    """Brings the lines of each example together, in the order of first appearance.

    Raises:
        ValueError: naming the file, the example and the cause.
    """
    columns = dict(data.columns)
    if "sequence" in columns:
        columns["group"] = columns.pop("sequence")
        data = dataclasses.replace(data, kind="sequences", columns=columns)
    elif "group" in columns:
        data = dataclasses.replace(data, kind="lists")
    if "group" in columns:
        numbers: dict[Label, int] = {}
        rows = np.array([numbers.setdefault(name, len(numbers)) for name in columns["group"]])
        data = data.with_columns(row=rows).take(np.argsort(rows, kind="stable"))
    if "incomplete" in columns:
        data = _without_incomplete(path, data)
    for role in ("weight", "fold"):
        if role in columns and (differs := data.varies(role)).any():
            name = _name(data, int(np.argmax(differs)))
            raise ValueError(
                f"{path}: the lines of {name} differ in their {role}; it can have one."
            )
    return _with_choices(path, data, needs_labels) if data.kind == "lists" else data


def _name(data: Dataset, line: int) -> str:
    """The example that a line belongs to, for a message."""
    if "group" not in data.columns:
        return f"sequence {data.positions('row')[line]}"
    noun = "sequence" if data.kind == "sequences" else "group" if data.index_base is None else "qid"
    return f"{noun} {quote(data.columns['group'][line])}"


def _without_incomplete(path: Path, data: Dataset) -> Dataset:
    # A list without one of its candidates would be another choice, so all of it goes.
    incomplete = np.logical_or.reduceat(data.columns["incomplete"], data.offsets[:-1])
    if incomplete.all():
        raise ValueError(f'{path}: data.missing = "drop" leaves no {data.kind}.')
    kept = data.take(np.flatnonzero(np.repeat(~incomplete, data.lengths)))
    del kept.columns["incomplete"]
    count = f"{incomplete.sum():,} of {len(incomplete):,} {data.kind}"
    return kept.with_note(f"{count} have a missing value, and are left out")


def _with_choices(path: Path, data: Dataset, needs_labels: bool) -> Dataset:
    """Makes each label 1 or 0. Lists that are only to be predicted may all lack a choice."""
    if data.labels is None:
        return data
    words = [label.lower() if isinstance(label, str) else label or 0 for label in data.labels]
    if bad := [line for line, word in enumerate(words) if word not in CHOICES]:
        raise ValueError(
            f"{path}: {_name(data, bad[0])} has the label {quote(data.labels[bad[0]])}; mark the "
            "chosen candidate with 1, and the others with 0."
        )
    chosen = [CHOICES[word] for word in words]
    counts = np.add.reduceat(chosen, data.offsets[:-1])
    if not needs_labels and not counts.any():
        return dataclasses.replace(data, labels=None)
    if (wrong := np.flatnonzero(counts != 1)).size:
        name, count = _name(data, data.offsets[wrong[0]]), counts[wrong[0]] or "no"
        raise ValueError(f"{path}: {name} has {count} chosen candidates, and needs exactly one.")
    return dataclasses.replace(data, labels=chosen)


def in_folds(path: str, data: Dataset, key: str, folds: Sequence[int | str]) -> np.ndarray:
    """Whether each line is in one of the `folds`, which the config gives as `key`."""
    if "fold" not in data.columns:
        raise ValueError(f"{key} is set, but {path} has no folds; data.fold names their column.")
    present = find_classes(data.columns["fold"])
    wanted = {parse_label(str(fold)) for fold in folds}
    if absent := find_classes(wanted.difference(present)):
        shown = ", ".join(map(quote, present[:12]))
        raise ValueError(f"{key} has {quote(absent[0])}, and the folds of {path} are {shown}.")
    return np.array([fold in wanted for fold in data.columns["fold"]])
