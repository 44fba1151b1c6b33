"""From the text of labels and categories to their values."""

import array
import dataclasses
from collections.abc import Callable, Collection, Iterable

import numpy as np

from jaxmc.data.dataset import WARNING, Dataset, parse_label
from jaxmc.data.options import Expected, ReadOptions
from jaxmc.data.text import clean, quote, simplify
from jaxmc.models import Label

DROP = 'data.missing = "drop" leaves such rows out'
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "."}
# Among words, only what programs write: "Na", "none" and "." are likelier to be meant.
_MISSING_WORDS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "?"}


def is_missing(cell: str) -> bool:
    """Whether a cell among numbers stands for no value."""
    return cell.strip().lower() in _MISSING


class Spellings:
    """A column of text that holds each distinct cell once."""

    def __init__(self, cells: Iterable[str] = ()) -> None:
        self.distinct: dict[str, int] = {}
        self._codes = array.array("i")
        self.extend(cells)

    def extend(self, cells: Iterable[str]) -> None:
        distinct = self.distinct
        self._codes.extend(distinct.setdefault(cell, len(distinct)) for cell in cells)

    def spread(self, values: Iterable[object]) -> np.ndarray:
        """An object for each cell, from one for each distinct cell."""
        return np.fromiter(values, object)[np.asarray(self._codes)]


def parse_labels(
    cells: Spellings,
    options: ReadOptions,
    known: Collection[Label] = (),
    decimal: str = ".",
    place: str = "the labels",
    among_words: bool = False,
) -> tuple[np.ndarray, list[str]]:
    """Each cell's label or None, and warnings about spellings that may not mean what they get.

    Args:
        known: the labels of training, which are read as they were then.
        place: where the cells are, for the warnings.
        among_words: whether NA may be a label even if all others are numbers.

    >>> parse_labels(Spellings(["+1", "2.5", "NA"]), ReadOptions())[0].tolist()
    [1, 2.5, None]
    """
    texts = [clean(cell) for cell in cells.distinct]
    real = {*(options.not_missing or ()), *(label for label in known if isinstance(label, str))}
    numbers = {text: parse_label(text.replace(decimal, ".")) for text in texts}
    words = {text for text, number in numbers.items() if isinstance(number, str)}
    if are_words := among_words or any(not is_missing(word) for word in words):
        doubtful = sorted((words & _MISSING_WORDS) - real)
    else:
        doubtful = sorted(words - real)
    lacking = {"", *(doubtful if options.missing == "drop" or not are_words else ())}
    as_text = options.text_labels or any(
        isinstance(label, str) and not isinstance(parse_label(label.replace(decimal, ".")), str)
        for label in known
    )
    values = {
        text: None if text in lacking else text if as_text or text in words else number
        for text, number in numbers.items()
    }
    notes = []
    if are_words and doubtful:
        shown, keeps = ", ".join(map(quote, doubtful)), f'data.not_missing = ["{doubtful[0]}"]'
        notes.append(
            f"{shown} in {place} is taken for missing; {keeps} keeps it as a value"
            if options.missing == "drop"
            else f"{WARNING}{shown} in {place} is taken for a value of its own. If it stands for "
            f"none, {DROP}; if it is one, set {keeps}"
        )
    first: dict[Label | None, str] = {}
    for text, value in values.items():
        if value is not None and first.setdefault(value, text) != text:
            notes.append(
                f"{WARNING}{quote(first[value])} and {quote(text)} in {place} are one number, and "
                "count as the same; data.text_labels = true keeps them apart"
            )
            break
    return cells.spread(values[text] for text in texts), notes


def parse_subjects(
    cells: Spellings, options: ReadOptions, decimal: str = ".", place: str = "the subjects"
) -> tuple[np.ndarray, list[str]]:
    """Each cell's text or None, and warnings. 007 and 7 may be two people, so they stay apart.

    >>> parse_subjects(Spellings(["007", " 8", "NA"]), ReadOptions())[0].tolist()
    ['007', '8', None]
    """
    as_text = dataclasses.replace(options, text_labels=True)
    names, notes = parse_labels(cells, as_text, decimal=decimal, place=place)
    seen: dict[Label, str] = {}
    for name in filter(None, dict.fromkeys(names)):
        number = parse_label(name.replace(decimal, "."))
        first = seen.setdefault(name.casefold() if isinstance(number, str) else number, name)
        if first != name:
            notes.append(
                f"{WARNING}{quote(first)} and {quote(name)} in {place} count as two subjects; if "
                "they are one, spell them alike"
            )
            break
    return names, notes


def absent(labels: np.ndarray) -> np.ndarray:
    """Where there is no label."""
    return np.equal(labels, np.array(None))


def with_labels(
    data: Dataset,
    cells: Spellings,
    options: ReadOptions,
    expected: Expected | None,
    place: Callable[[int], str],
) -> Dataset:
    """Gives a data set its labels. `place` says where a row's is, for a refusal."""
    known, is_needed = (expected.classes, expected.needs_labels) if expected else ((), True)
    # LIBSVM has no way to write a missing label, so any word there may be a class, except nan.
    is_word = data.form == "LIBSVM" and "nan" not in map(str.lower, cells.distinct)
    values, notes = parse_labels(cells, options, known, among_words=is_word and is_needed)
    if (lacking := absent(values)).any() and is_needed:
        if options.missing != "drop":
            row = int(np.argmax(lacking))
            shown = quote(cells.spread(cells.distinct)[row])
            raise ValueError(
                f"{place(row)}: the label is missing ({shown}); {DROP}, and data.not_missing "
                "keeps it as a class."
            )
        data = data.with_columns(incomplete=lacking | data.columns.get("incomplete", False))
    return dataclasses.replace(data, labels=values.tolist()).with_note(*notes)


def find_lookalikes(values: Iterable[Label | None]) -> str | None:
    """Two words that may be one mistyped, for a message. Letters such as a and A differ."""
    seen: dict[str, str] = {}
    for value in dict.fromkeys(values):
        is_word = isinstance(value, str) and isinstance(parse_label(value), str)
        simple = simplify(str(value)) if is_word else ""
        if len(simple) > 1 and seen.setdefault(simple, str(value)) != value:
            return f"{quote(seen[simple])} and {quote(value)}"
    return None
