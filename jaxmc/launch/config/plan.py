"""From a TOML file and flags to the plan of a run: one config, or the grid of a `[sweep]`."""

import contextlib
import dataclasses
import itertools
import math
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from jaxmc.data.text import read_text
from jaxmc.launch.config import keys, schema, views
from jaxmc.launch.config.keys import Settings, with_paths, without
from jaxmc.launch.config.tables import TABLES, Config

_MAX_POINTS = 100_000
_VIEWS, _SWEEP = r"(summary|figure)(\.|$)", r"sweep\."
_OF_OTHERS = "the chosen loss, kernel or solver has no such parameter"

# What each value of each axis sets. A case also has its "name".
_Axes = dict[str, list[Settings]]


class Point(NamedTuple):
    """`values` has each axis's value, or its case's name; None where its key does not apply."""

    values: dict[str, Any]
    config: Config


@dataclasses.dataclass(frozen=True)
class Plan:
    """A single run is one point, without axes.

    Attributes:
        points: the distinct ones, with the last axis changing fastest.
        toml: a config file that gives them again.
        given: the keys that the user set, but for those that a file has at their defaults.
        dropped: those that no point takes, with the reason.
    """

    points: list[Point]
    views: views.Views
    toml: str
    given: list[str]
    dropped: dict[str, str]

    @property
    def config(self) -> Config:
        """That of the first point."""
        return self.points[0].config

    @property
    def axes(self) -> list[str]:
        return list(self.points[0].values)

    def paths(self) -> dict[str, str]:
        """The files that any point names, by what to call them."""
        pairs = (pair for point in self.points for pair in point.config.paths().items())
        return {f"{key} = {path}" if self.axes else key: path for key, path in pairs}


def load(name: str, overrides: Mapping[str, str]) -> Plan:
    """Reads the file or shipped config `name`.

    Raises:
        ValueError: naming the file or the key, and the cause.
    """
    path, file = read(name)
    flags: Settings = {key: schema.FlagValue(text) for key, text in overrides.items()}
    shown = _take(file, _VIEWS) | _take(flags, _VIEWS)
    swept, added = (
        keys.dotted({key.removeprefix("sweep."): axis for key, axis in _take(x, _SWEEP).items()})
        for x in (file, flags)
    )
    if both := keys.with_rivals(flags) & added.keys():
        raise ValueError(f"one flag sweeps {min(both)}, and another fixes it; keep one.")
    if shown and not (swept or added):
        raise ValueError(f"{min(shown)} is for a sweep, and this config has no [sweep].")
    # Setting a key, or its rival, ends the file's sweep over it. Flags win over cases too.
    ended = (keys.with_rivals([*flags, *added]) & swept.keys()) - added.keys()
    axes = {
        key: _axis(key, values, Path() if key in added else path.parent)
        for key, values in without(swept | added, ended).items()
    }
    axes = {key: [without(c, keys.with_rivals(flags)) for c in axes[key]] for key in axes}
    plan = _expand(with_paths(file, path.parent), with_paths(flags, Path()), axes)
    labels = {key: [c.get("name", c.get(key)) for c in axis] for key, axis in axes.items()}
    kept, dropped = views.build(shown, labels, ended)
    toml = "\n".join(filter(None, [plan.toml, kept.to_toml()]))
    return dataclasses.replace(plan, views=kept, toml=toml, dropped=plan.dropped | dropped)


def read(name: str) -> tuple[Path, Settings]:
    """The file or shipped config `name`, and its settings."""
    path, tables = _locate(name), [*TABLES, *views.TABLES, "sweep"]
    try:
        settings = keys.dotted(tomllib.loads(read_text(path)), tables)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path}: not valid TOML: {error}.") from None
    for table in settings.keys() & tables:
        raise ValueError(f"{table} must be a table, written [{table}], not {settings[table]!r}.")
    return path, settings


def _locate(name: str) -> Path:
    path = Path(name)
    if path.name != name or (path.exists() and not path.is_dir()):
        return path
    package = Path(__file__).parents[2]
    # A wheel holds configs/ inside the package, a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    shipped = {file.stem: file for file in folder.rglob("*.toml")}
    if name not in shipped:
        raise ValueError(
            f"--config {name}: no such file, and the shipped configs are "
            f"{', '.join(sorted(shipped))}."
        )
    return shipped[name]


def _take(settings: Settings, pattern: str) -> Settings:
    """Removes and returns those whose keys match."""
    return {key: settings.pop(key) for key in list(settings) if re.match(pattern, key)}


def _axis(key: str, values: Any, folder: Path) -> list[Settings]:
    if isinstance(values, schema.FlagValue):
        values = values.parsed() if isinstance(values.parsed(), list) else values.as_list()
    if not isinstance(values, list) or not values:
        raise ValueError(f"sweep.{key} must be a non-empty list, not {values!r}.")
    if "." in key or not all(isinstance(value, dict) for value in values):
        if key == "name":  # It would pass for the names of cases that set nothing.
            raise ValueError("sweep.name must be a list of cases, as name is no config key.")
        return [with_paths({key: value}, folder) for value in values]
    names = [case.get("name") for case in values]
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f'each case of sweep.{key} needs its own name, as in name = "small".')
    return [with_paths(keys.dotted(case), folder) for case in values]


def _expand(file: Settings, flags: Settings, axes: _Axes) -> Plan:
    """The plan, as yet without its views."""
    if (count := math.prod(map(len, axes.values()))) > _MAX_POINTS:
        raise ValueError(f"the sweep has {count:,} points, and the most is {_MAX_POINTS:,}.")
    base, grid = keys.overridden(file, flags), list(itertools.product(*axes.values()))
    settings = [keys.overridden(base, _together(choices)) for choices in grid]
    accepted = list(map(keys.accepted, settings))
    # A key that some point takes, such as one loss's parameter, is dropped from the others. So are
    # the file's parameters of a loss that no point has, if the file is valid by itself.
    taken = known = {name: key for one in accepted for name, key in one.items()}
    with contextlib.suppress(ValueError):
        known = without(keys.accepted(file), {*flags, *axes}) | taken
    points: dict[str, Point] = {}
    for choices, values, own in zip(grid, settings, accepted, strict=True):
        applied = without(values, known.keys() - own.keys())
        names = (c.get("name", applied.get(axis)) for axis, c in zip(axes, choices, strict=True))
        point = Point(dict(zip(axes, names, strict=True)), keys.build(applied))
        points.setdefault(point.config.to_toml(), point)

    fixed = {key: schema.convert(key, base[key], known[key].hint) for key in base if key in known}
    swept = {name: [c if "name" in c else c[name] for c in axis] for name, axis in axes.items()}
    toml = tomli_w.dumps(keys.nested(fixed) | {"sweep": swept}) if axes else next(iter(points))
    # A resolved config spells out defaults, also of what its experiment does not use.
    defaults = {name: key.default for name, key in known.items()}
    defaults["bounds.risk"] = point.config.defaults("bounds")["risk"]
    given = [key for key in fixed if key in flags or fixed[key] != defaults[key]]
    given += [key for choice in itertools.chain(*axes.values()) for key in choice if key != "name"]
    dropped = {key: _OF_OTHERS for key in given if key not in taken}
    return Plan(list(points.values()), views.Views(), toml, list(dict.fromkeys(given)), dropped)


def _together(choices: tuple[Settings, ...]) -> Settings:
    settings: Settings = {}
    for choice in choices:
        if twice := settings.keys() & choice.keys():
            raise ValueError(f"two axes of the sweep set {min(twice)}.")
        settings |= without(choice, {"name"})
    return settings
