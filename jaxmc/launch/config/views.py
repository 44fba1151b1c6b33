"""The `[summary]` and `[figure]` tables of a sweep. They change no point, and so no digest."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from jaxmc.launch.config import schema
from jaxmc.launch.config.tables import Table

_Value = bool | int | float | str


@dataclasses.dataclass(frozen=True)
class Summary(Table):
    over: str = "seed"
    columns: list[str] | None = None
    baseline: dict[str, _Value] | None = None


@dataclasses.dataclass(frozen=True)
class Figure(Table):
    x: str | None = None
    y: dict[str, list[str]] | list[str] | None = None
    panels: str | None = None
    log: list[str] | None = None
    labels: dict[str, str] | None = None

    def rows(self) -> dict[str, list[str]]:
        """The columns of each row of panels, by its name."""
        return self.y if isinstance(self.y, dict) else {name: [name] for name in self.y or ()}


TABLES: dict[str, Any] = {"summary": Summary, "figure": Figure}


@dataclasses.dataclass(frozen=True)
class Views:
    summary: Summary
    figure: Figure

    def to_tables(self) -> dict[str, Any]:
        """Those that set anything."""
        tables = vars(self).items()
        return {name: table.to_table() for name, table in tables if table != TABLES[name]()}


def take(file: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Removes the keys of both tables from a file's values and the flags, and returns them."""
    values: dict[str, Any] = {}
    for name in TABLES:
        if not isinstance(table := file.pop(name, {}), dict):
            raise ValueError(f"{name} must be a table, written [{name}], not {table!r}.")
        values |= {f"{name}.{key}": value for key, value in table.items()}
    return values | {key: flags.pop(key) for key in list(flags) if key.split(".")[0] in TABLES}


def build(
    values: Mapping[str, Any], axes: Mapping[str, list[Any]], ended: Collection[str]
) -> Views:
    """What refers to an `ended` axis, one of the file's that a flag has fixed, is dropped.

    Raises:
        ValueError: naming the key and the cause.
    """
    hints = {f"{n}.{key}": hint for n, cls in TABLES.items() for key, hint in cls.hints({}).items()}
    given: dict[str, dict[str, Any]] = {name: {} for name in TABLES}
    for key, value in values.items():
        if key not in hints:
            nearest = schema.nearest(key, hints)
            raise ValueError(f"{key} is not a config key; the nearest valid one is {nearest}.")
        table, name = key.split(".")
        given[table][name] = schema.convert(key, _undotted(value), hints[key])

    def is_swept(key: str, axis: str) -> bool:
        if axis not in axes and axis not in ended:
            raise ValueError(f"{key} names {axis}, and the sweep's axes are {', '.join(axes)}.")
        return axis in axes

    summary, figure = given["summary"], given["figure"]
    if "over" in summary and not is_swept("summary.over", summary["over"]):
        del summary["over"]
    over = summary.get("over", Summary.over)
    for axis, value in summary.get("baseline", {}).items():
        if not is_swept("summary.baseline", axis):
            summary.pop("baseline", None)
        elif axis == over:
            raise ValueError(f"summary.baseline names {axis}, which the summary is a mean over.")
        elif value not in axes[axis]:
            options = ", ".join(map(str, axes[axis]))
            raise ValueError(f"summary.baseline has {axis} = {value!r}; it takes {options}.")
    if figure:
        _check_figure(Figure(**figure), over)
        if "panels" in figure and not is_swept("figure.panels", figure["panels"]):
            del figure["panels"]
        if not is_swept("figure.x", figure["x"]):
            figure = {}
    return Views(Summary(**summary), Figure(**figure))


def _check_figure(figure: Figure, over: str) -> None:
    if figure.x is None or figure.y is None:
        raise ValueError("a figure needs figure.x, an axis, and figure.y, columns of sweep.csv.")
    if over in (figure.x, figure.panels) or figure.x == figure.panels:
        raise ValueError(f"figure.x, figure.panels and summary.over ({over}) must all differ.")
    for name in set(figure.log or ()) - {"x", *figure.rows()}:
        options = ", ".join(["x", *figure.rows()])
        raise ValueError(f"figure.log has {name!r}; it takes {options}.")


def _undotted(value: Any) -> Any:
    """TOML reads an unquoted model.loss as a table within the table."""
    if isinstance(value, schema.FlagValue) and isinstance(value.readings()[0], dict):
        value = value.readings()[0]
    if not isinstance(value, dict):
        return value
    found: dict[str, Any] = {}
    for key, item in value.items():
        inner = _undotted(item) if isinstance(item, dict) else None
        found |= {key: item} if inner is None else {f"{key}.{k}": v for k, v in inner.items()}
    return found
