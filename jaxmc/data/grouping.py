"""From the lines of a file to its examples: rows, candidate lists or label sequences."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxmc.data.dataset import Dataset, find_classes, first_appearances, parse_label
from jaxmc.data.options import ReadOptions
from jaxmc.data.text import quote
from jaxmc.models import Label

CHOICES: dict[Label, int] = {1: 1, "true": 1, "yes": 1, 0: 0, -1: 0, "false": 0, "no": 0}
_NOT_LISTS = "To hold rows out together, name their column in data.subject, not data.group."


def make_examples(path: Path, data: Dataset, options: ReadOptions, needs_labels: bool) -> Dataset:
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
        rows = first_appearances(columns["group"])
        data = data.with_columns(row=rows).take(np.argsort(rows, kind="stable"))
    if "incomplete" in columns:
        data = _without_incomplete(path, data)
    for role in ("weight", "fold", "subject"):
        if role in columns and (differs := data.varies(role)).any():
            name = _name(data, int(np.argmax(differs)))
            raise ValueError(
                f"{path}: the lines of {name} differ in their {role}; it can have one."
            )
    if data.kind != "lists" or data.labels is None:
        return data
    if options.best_grade is None:
        return _with_choices(path, data, data.labels, needs_labels)
    return _with_grades(path, data, data.labels, options.best_grade, needs_labels)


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
    kept = _only(data, ~incomplete)
    del kept.columns["incomplete"]
    count = f"{incomplete.sum():,} of {len(incomplete):,} {data.kind}"
    return kept.with_note(f"{count} have a missing value, and are left out")


def _only(data: Dataset, examples: np.ndarray) -> Dataset:
    kept = data.take(np.flatnonzero(np.repeat(examples, data.lengths)))
    return dataclasses.replace(kept, examples_in_file=data.examples_in_file or len(examples))


def _with_choices(path: Path, data: Dataset, labels: list[Any], needs_labels: bool) -> Dataset:
    """Makes each label 1 or 0. Lists that are only to be predicted may all lack a choice."""
    spellings = {label: parse_label(str(label or 0).lower()) for label in set(labels)}
    words = [spellings[label] for label in labels]
    if bad := [line for line, word in enumerate(words) if word not in CHOICES]:
        raise ValueError(
            f"{path}: {_name(data, bad[0])} has the label {quote(labels[bad[0]])}; mark the "
            "chosen candidate with 1, and the others with 0. For grades, set data.best_grade. "
            + _NOT_LISTS
        )
    chosen = [CHOICES[word] for word in words]
    counts = np.add.reduceat(chosen, data.offsets[:-1])
    if not needs_labels and not counts.any():
        return dataclasses.replace(data, labels=None)
    if (wrong := np.flatnonzero(counts != 1)).size:
        name, count = _name(data, data.offsets[wrong[0]]), counts[wrong[0]] or "no"
        raise ValueError(
            f"{path}: {name} has {count} chosen candidates, and needs exactly one. If the labels "
            f"are grades, set data.best_grade. {_NOT_LISTS}"
        )
    return dataclasses.replace(data, labels=chosen)


def _with_grades(
    path: Path, data: Dataset, labels: list[Any], best_grade: str, needs_labels: bool
) -> Dataset:
    """Chooses the first candidate of the best grade. Another costs what its grade falls short."""
    numbers = {label: parse_label(str("0" if label is None else label)) for label in set(labels)}
    if bad := [line for line, label in enumerate(labels) if isinstance(numbers[label], str)]:
        raise ValueError(
            f"{path}: {_name(data, bad[0])} has the label {quote(labels[bad[0]])}, and with "
            "data.best_grade each label is a number."
        )
    grades = np.array([numbers[label] for label in labels], float)
    grades *= 1 if best_grade == "highest" else -1
    starts, lengths = data.offsets[:-1], data.lengths
    cost = np.repeat(np.maximum.reduceat(grades, starts), lengths) - grades
    best = np.flatnonzero(cost == 0)
    ties = np.diff(np.searchsorted(best, data.offsets))
    chosen = np.zeros(len(cost), object)
    chosen[best[np.searchsorted(best, starts)]] = 1
    is_level = (ties == lengths) & (lengths > 1)
    if not cost.any():
        if needs_labels:
            raise ValueError(f"{path}: no list has candidates of two grades (data.best_grade).")
        return dataclasses.replace(data, labels=None)
    # A list with a line that has no label is predicted, and counts in no error rate.
    is_unknown = np.repeat(is_level, lengths) | np.array([label is None for label in labels])
    chosen[is_unknown & (chosen == 0)] = None
    data = dataclasses.replace(data, labels=chosen.tolist()).with_columns(cost=cost)
    if tied := np.count_nonzero((ties > 1) & ~is_level):
        data = data.with_note(
            f"{tied:,} list(s) have several candidates of the best grade. The first is chosen; "
            "another costs nothing, but to predict it counts as an error"
        )
    if needs_labels and is_level.any():
        note = f"{is_level.sum():,} list(s) have one grade throughout, and are left out"
        return _only(data, ~is_level).with_note(note)
    return data


def in_folds(path: str, data: Dataset, key: str, folds: Sequence[int | str]) -> np.ndarray:
    """Whether each line is in one of the `folds`, which the config gives as `key`."""
    if "fold" not in data.columns:
        raise ValueError(f"{key} is set, but {path} has no folds; data.fold names their column.")
    present = find_classes(data.columns["fold"])
    wanted = {str(fold) if str(fold) in present else parse_label(str(fold)) for fold in folds}
    if absent := find_classes(wanted.difference(present)):
        shown = ", ".join(map(quote, present[:12]))
        raise ValueError(f"{key} has {quote(absent[0])}, and the folds of {path} are {shown}.")
    return np.array([fold in wanted for fold in data.columns["fold"]])
