"""Deciding what each column of a table is."""

import collections
import dataclasses
import difflib
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxmc.data import labels
from jaxmc.data.dataset import WARNING
from jaxmc.data.grouping import CHOICES
from jaxmc.data.options import Column, Expected, ReadOptions, is_required
from jaxmc.data.tables import cells, ids
from jaxmc.data.tables.table import Table
from jaxmc.data.text import clean, quote, simplify
from jaxmc.models import Label

_UNNAMED = re.compile(r"column \d+")
_LABEL_NAME = re.compile(r"(class|target)?(labels?|class|targets?)(name|id)?")


class Feature(NamedTuple):
    """A column of numbers, an indicator of one `value` in it, or one for `each` of its values."""

    column: int
    value: str | None = None
    each: bool = False

    @property
    def is_number(self) -> bool:
        return self.value is None and not self.each


@dataclasses.dataclass(frozen=True)
class Plan:
    """The name of every column, the columns by role, the features, and what was guessed."""

    names: tuple[str, ...]
    roles: dict[str, int]
    features: list[Feature]
    notes: list[str]


class _Header:
    """Finds columns by their exact names, then by another spelling, then by number."""

    def __init__(self, table: Table, names: tuple[str, ...] | None) -> None:
        self.path, self.has_names = table.path, names is not None
        given = names or ("",) * table.width
        self.names = tuple(name or f"column {index + 1}" for index, name in enumerate(given))
        self._exact, self._simple = collections.defaultdict(list), collections.defaultdict(list)
        for index, name in enumerate(self.names):
            self._exact[name].append(index)
            self._simple[simplify(name)].append(index)

    def find(self, column: Column) -> int | None:
        name = clean(str(column))
        if isinstance(column, int) and name not in self._exact:
            return column - 1 if 1 <= column <= len(self.names) else None
        matches = self._exact.get(name) or self._simple.get(simplify(name), [])
        if len(matches) > 1:
            raise ValueError(
                f"{self.path}: columns {matches[0] + 1} and {matches[1] + 1} are both named "
                f"{quote(name)}; rename one."
            )
        return matches[0] if matches else None

    def require(self, column: Column, wanted_by: str) -> int:
        if (index := self.find(column)) is not None:
            return index
        if isinstance(column, int) or not self.has_names:
            advice = f"its columns are numbered 1 to {len(self.names)}"
            advice += "" if self.has_names else ", and it has no header (data.header)"
        else:
            (nearest,) = difflib.get_close_matches(column, self.names, n=1, cutoff=0)
            advice = f"the nearest is {quote(nearest)}"
        raise ValueError(f"{self.path} has no column {quote(column)} for {wanted_by}; {advice}.")

    def feature(self, name: Column, wanted_by: str) -> Feature:
        """A column, or `column=value`."""
        if isinstance(name, str) and self.find(name) is None:
            for sign in re.finditer("=", name):
                if (column := self.find(name[: sign.start()])) is not None:
                    return Feature(column, name[sign.end() :])
        return Feature(self.require(name, wanted_by))


def plan_columns(
    table: Table, options: ReadOptions, expected: Expected | None, needs_labels: bool
) -> Plan:
    """The plan for a training table, or for one that must have the `expected` features."""
    names = table.names
    if expected is not None and names is None and len(expected.header) == table.width:
        names = expected.header
    header = _Header(table, names)
    plan = _with_roles(header, options, expected)
    roles = plan.roles

    def listed(key: str) -> dict[int, None]:
        columns = getattr(options, key) or []
        present = [c for c in columns if expected is None or header.find(c) is not None]
        return dict.fromkeys(header.require(column, f"data.{key}") for column in present)

    sources = _sources(expected)
    by_name = sources and header.has_names and not all(map(_UNNAMED.fullmatch, sources))
    if by_name and expected is not None:
        plan.features.extend(header.feature(n, "the model") for n in expected.feature_names or ())
        if any(feature.column == roles.get("label") for feature in plan.features):
            del roles["label"]  # It was given by number, and this table has no labels there.
    elif expected is None:
        plan.features.extend(header.feature(n, "data.features") for n in options.features or ())
    each = listed("categorical")
    taken = {*roles.values(), *listed("ignore"), *(feature.column for feature in plan.features)}
    free = [column for column in range(table.width) if column not in taken]
    free = _without(
        table, plan, free, {c for c in free if c not in each and ids.is_index(table, c)}
    )
    if expected is None:
        _plan_training(table, options, plan, free, each, needs_labels)
    elif by_name:
        _plan_by_name(table, options, expected, plan, free)
    else:
        _plan_by_position(table, options, expected, plan, free, header)
    return plan


def _with_roles(header: _Header, options: ReadOptions, expected: Expected | None) -> Plan:
    """The plan so far: the columns that the config, or the training table, names for a role."""
    plan, wanted = Plan(header.names, {}, [], []), options.roles()
    if expected is not None:
        # A number is a place in the training table, and this one's columns may have moved.
        for role, column in wanted.items():
            if isinstance(column, int) and 1 <= column <= len(expected.header):
                name = expected.label if role == "label" else expected.header[column - 1]
                is_named = name and header.has_names and not _UNNAMED.fullmatch(name)
                wanted[role] = name if name and is_named else column
        if expected.label and header.find(expected.label) is not None:
            wanted.setdefault("label", expected.label)
    for role, column in wanted.items():
        if is_required(role, expected) or header.find(column) is not None:
            plan.roles[role] = header.require(column, options.key(role))
        else:
            plan.notes.append(f"there is no column {quote(column)} for {options.key(role)}")
    return plan


def _sources(expected: Expected | None) -> list[str]:
    """The columns from which the expected features come."""
    names = expected.feature_names if expected else None
    return list(dict.fromkeys(name.partition("=")[0] or name for name in names or ()))


def _without(table: Table, plan: Plan, free: list[int], indices: Collection[int]) -> list[int]:
    """Takes out columns that only name the rows."""
    for column in sorted(indices):
        if any(table.sample(column)):
            take_id(plan, column)
    return [column for column in free if column not in indices]


def take_id(plan: Plan, column: int) -> None:
    """The first column that only names the rows is their id."""
    use = "the id (data.id)" if plan.roles.setdefault("id", column) == column else "an index"
    name = quote(plan.names[column])
    plan.notes.append(f"{name} is taken for {use}, not for a feature (data.features)")


def is_label_name(name: str) -> bool:
    return bool(_LABEL_NAME.fullmatch(simplify(name)))


def _named_labels(table: Table, options: ReadOptions, plan: Plan, free: list[int]) -> list[int]:
    """The columns that are named as labels are, and whose first values could be labels."""

    def fits(column: int) -> bool:
        values = {value for value in _sample_labels(table, column) if value is not None}
        if options.group is not None and options.best_grade is None:
            return all(str(value).lower() in map(str, CHOICES) for value in values)
        return not looks_measured(values, len(table.head))

    return [column for column in free if is_label_name(plan.names[column]) and fits(column)]


def looks_measured(distinct: Collection[object], count: int) -> bool:
    """Whether the distinct values of `count` rows are too many, with fractions, to be classes."""
    fractions = sum(isinstance(value, float) for value in distinct)
    are_many = 2 * fractions > len(distinct) or 2 * len(distinct) > count
    return fractions > 0 and are_many and len(distinct) > 5


def _sample_labels(table: Table, column: int, known: Collection[Label] = ()) -> list[Label | None]:
    spellings = labels.Spellings(table.sample(column))
    return labels.parse_labels(spellings, ReadOptions(), known, table.decimal)[0].tolist()


def _has_words(table: Table, column: int) -> bool:
    sample = table.sample(column)
    return any(not labels.is_missing(cell) and not cells.decimal_marks(cell) for cell in sample)


def _take_label(plan: Plan, column: int, options: ReadOptions) -> None:
    plan.roles["label"] = column
    plan.notes.append(f"{quote(plan.names[column])} is taken for {options.key('label')}")


def _choose_label(
    table: Table, options: ReadOptions, plan: Plan, named: list[int], last: int
) -> int:
    """The column that is named as a label, or else the last. Words there would be labels too."""
    is_rival = last not in named and (_has_words(table, last) or simplify(plan.names[last]) == "y")
    first, *rivals = [*named, last] if is_rival or not named else named
    if rivals:
        raise ValueError(
            f"{table.path}: the labels may be in {quote(plan.names[first])} or in "
            f"{quote(plan.names[rivals[0]])}; set {options.key('label')}, and list the other in "
            "data.ignore unless it is a feature."
        )
    return first


def _plan_training(
    table: Table,
    options: ReadOptions,
    plan: Plan,
    free: list[int],
    each: Collection[int],
    needs_labels: bool,
) -> None:
    seeks_label = "label" not in plan.roles
    others = [column for column in free if column not in each]
    named = _named_labels(table, options, plan, others) if seeks_label else []
    if options.features is None:
        last = others[-1:] if seeks_label and needs_labels and not named else []
        indices = {c for c in {*others} - {*named} if ids.is_named_id(table, c, c in last)}
        free = _without(table, plan, free, indices)
        others = [column for column in others if column not in indices]
    if seeks_label and (needs_labels or named):
        if not others:
            raise ValueError(f"{table.path}: no column is left for {options.key('label')}.")
        _take_label(plan, _choose_label(table, options, plan, named, others[-1]), options)
        free.remove(plan.roles["label"])
    for column in free if options.features is None else ():
        if column not in each and ids.has_id_name(table, column):
            plan.notes.append(
                f"{WARNING}{quote(plan.names[column])} is named like an id, but is a feature since "
                "its values repeat; name it in data.subject, data.ignore, data.categorical or "
                "data.features"
            )
    used = {feature.column for feature in plan.features}
    added = each if plan.features else sorted({*free, *each})
    plan.features.extend(Feature(column) for column in added if column not in used)
    plan.features[:] = [
        feature._replace(each=feature.value is None and feature.column in each)
        for feature in plan.features
    ]
    if not plan.features:
        raise ValueError(f"{table.path}: no column is left for features; see data.separator.")
    for role in ("label", "subject"):
        if any(feature.column == plan.roles.get(role) for feature in plan.features):
            name = quote(plan.names[plan.roles[role]])
            raise ValueError(f"{table.path}: {name} is {options.key(role)}, and also a feature.")
    if "subject" in plan.roles and plan.roles["subject"] == plan.roles.get("label"):
        name = quote(plan.names[plan.roles["subject"]])
        raise ValueError(f"{table.path}: {name} is data.subject, and also {options.key('label')}.")


def _holds_classes(table: Table, column: int, expected: Expected) -> bool:
    """Whether most of a column's first values are labels of the model."""
    sample, classes = _sample_labels(table, column, expected.classes), set(expected.classes)
    return 2 * sum(label in classes for label in sample) > len(sample) - sample.count(None)


def _plan_by_name(
    table: Table, options: ReadOptions, expected: Expected, plan: Plan, free: list[int]
) -> None:
    """Among the columns that are not features, finds the labels and the ids."""
    if "label" not in plan.roles and not isinstance(options.roles().get("label"), str):
        for column in [*_named_labels(table, options, plan, free), *reversed(free)]:
            if _holds_classes(table, column, expected):
                _take_label(plan, column, options)
                free.remove(column)
                break
    if options.features is None:
        free = _without(table, plan, free, {c for c in free if ids.is_named_id(table, c)})
    if "label" not in plan.roles and expected.needs_labels:
        key = options.key("label")
        raise ValueError(f"{table.path} has no column with the labels of training; set {key}.")
    if free and options.features is None:
        shown = ", ".join(quote(plan.names[column]) for column in free[:5])
        plan.notes.append(f"{len(free)} column(s) that the model lacks are ignored: {shown}")


def _plan_by_position(
    table: Table,
    options: ReadOptions,
    expected: Expected,
    plan: Plan,
    free: list[int],
    header: _Header,
) -> None:
    """Where the table or the model has no names, the features come in the model's order."""
    sources = _sources(expected)
    count = len(sources) or expected.width
    given: Sequence[Column] = options.features or ()
    if all(map(_UNNAMED.fullmatch, sources)) and (given or len(expected.header) == table.width):
        given = sources or given  # In the training table's layout, each is where its number says.
    placed = dict.fromkeys(column for column in map(header.find, given) if column is not None)
    if len(placed) == count:
        rest = [column for column in free if column not in placed]
        free = [*placed, *rest[-1:] * ("label" not in plan.roles)]
    elif len(free) > count:
        free = _without_surplus(table, options, expected, plan, free, count)
    if "label" not in plan.roles and len(free) == count + 1:
        _take_label(plan, free.pop(), options)
    elif "label" in plan.roles and len(free) == count - 1 and not expected.needs_labels:
        free = sorted([*free, plan.roles.pop("label")])
    if len(free) != count or (expected.needs_labels and "label" not in plan.roles):
        raise ValueError(
            f"{table.path} has {len(free)} column(s) for the model's {count} and the label, and "
            "there are no names to match them by; see data.label, data.id and data.ignore."
        )
    plan.notes.append("the features are matched by position, as there are no names to match")
    if expected.feature_names is None:
        plan.features.extend(map(Feature, free))
        return
    column_of = dict(zip(sources, free, strict=True))
    for name in expected.feature_names:
        source, sign, value = name.partition("=")
        plan.features.append(Feature(column_of[source or name], value if source and sign else None))


def _without_surplus(
    table: Table, options: ReadOptions, expected: Expected, plan: Plan, free: list[int], count: int
) -> list[int]:
    """Takes out a named label, and as many ids as there are columns beyond `count` features."""
    named = [] if "label" in plan.roles else _named_labels(table, options, plan, free)
    if len(named) == 1 and (_holds_classes(table, named[0], expected) or not expected.classes):
        _take_label(plan, named[0], options)
        free.remove(named[0])
    last = cells.parse_numbers(table.sample(free[-1]), table.decimal)
    ends_in_label = "label" not in plan.roles and (
        expected.needs_labels
        or not np.isfinite(last).all()
        or _holds_classes(table, free[-1], expected)
        or (not expected.classes and np.isin(last, (-1, 0, 1)).all())
    )
    if (surplus := len(free) - count - ends_in_label) < 1:
        return free
    indices = [column for column in free if ids.is_named_id(table, column)]
    # An unnamed counter comes first. One row cannot show it, unless training had it there.
    is_shifted = "column 1" not in _sources(expected) and "column 2" in _sources(expected)
    first = cells.parse_numbers(table.sample(free[0]), table.decimal)
    counts = is_shifted or ids.find_counters(first[:, None])[0]
    if not indices and counts and ids.are_distinct_integers(first):
        indices = free[:1]
    return _without(table, plan, free, set(indices[:surplus]))
