"""The `[sweep]` table: a grid over any keys, and the config of each of its points."""

import contextlib
import dataclasses
import hashlib
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from jaxmc.launch.config import config_file, schema, views
from jaxmc.launch.config.digests import config_digest
from jaxmc.launch.config.tables import TABLES, Config
from jaxmc.launch.config.views import Views

_PREFIX = "sweep."
_MAX_POINTS = 100_000

# What one value of an axis sets. That of an axis of cases also has their "name".
_Choice = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Point:
    """`values` has each axis's value, or its case's name; None where its key does not apply."""

    values: dict[str, Any]
    config: Config


@dataclasses.dataclass(frozen=True)
class Grid:
    """The distinct points, with the last axis changing fastest, and the TOML that gives them."""

    points: list[Point]
    views: Views
    toml: str

    def digest(self) -> str:
        digests = (config_digest(point.config) for point in self.points)
        return hashlib.sha256(" ".join(["sweep", *digests]).encode()).hexdigest()

    def paths(self) -> dict[str, str]:
        """The files that any point names."""
        found = (item for point in self.points for item in point.config.paths().items())
        return {f"{key} = {path}": path for key, path in found}


def load(name: str, overrides: Mapping[str, str]) -> Config | Grid:
    """Reads a config, with or without a sweep.

    Raises:
        ValueError: naming the file or the key, and the cause.
    """
    path, file = config_file.read(name)
    swept = file.pop("sweep", {})
    if not isinstance(swept, dict):
        raise ValueError(f"sweep must be a table, written [sweep], not {swept!r}.")
    flags = {key: schema.FlagValue(text) for key, text in overrides.items()}
    given = {key.removeprefix(_PREFIX): flags.pop(key) for key in overrides if _is_axis(key)}
    shown = views.take(file, flags)
    if both := config_file.with_rivals(flags) & given.keys():
        raise ValueError(f"one flag sweeps {min(both)}, and another fixes it; keep one.")
    if shown and not (swept or given):
        raise ValueError(f"{min(shown)} is for a sweep, and this config has no [sweep].")
    # Setting a key, or its rival, ends the file's sweep over it.
    fixed = config_file.with_rivals([*flags, *given])
    axes = {
        key: _axis(key, given[key], Path()) if key in given else _axis(key, value, path.parent)
        for key, value in (_dotted(swept) | given).items()
        if key in given or key not in fixed
    }
    file, flags = config_file.with_paths(file, path.parent), config_file.with_paths(flags, Path())
    if not axes:
        return config_file.build(config_file.merge(file, flags))
    labels = {key: [c.get("name", c.get(key)) for c in axis] for key, axis in axes.items()}
    ended = _dotted(swept).keys() - axes.keys()
    return _expand(file, flags, axes, views.build(shown, labels, ended))


def _is_axis(key: str) -> bool:
    return key.startswith(_PREFIX)


def _dotted(table: Mapping[str, Any]) -> dict[str, Any]:
    """TOML reads an unquoted model.C as a table within the table."""
    found: dict[str, Any] = {}
    for key, value in table.items():
        nested = key in TABLES and isinstance(value, dict)
        found |= {f"{key}.{k}": item for k, item in value.items()} if nested else {key: value}
    return found


def _axis(key: str, values: Any, folder: Path) -> list[_Choice]:
    if isinstance(values, schema.FlagValue):
        reading = values.readings()[0]
        values = reading if isinstance(reading, list) else values.as_list()
    if not isinstance(values, list) or not values:
        raise ValueError(f"sweep.{key} must be a non-empty list, not {values!r}.")
    if "." in key or not all(isinstance(value, dict) for value in values):
        if key == "name":  # It would pass for the names of cases that set nothing.
            raise ValueError("sweep.name must be a list of cases, as name is no config key.")
        return [config_file.with_paths({key: value}, folder) for value in values]
    names = [case.get("name") for case in values]
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f'each case of sweep.{key} needs its own name, as in name = "small".')
    return [config_file.with_paths(_dotted(case), folder) for case in values]


def _expand(file: _Choice, flags: _Choice, axes: dict[str, list[_Choice]], shown: Views) -> Grid:
    if (count := math.prod(map(len, axes.values()))) > _MAX_POINTS:
        raise ValueError(f"the sweep has {count:,} points, and the most is {_MAX_POINTS:,}.")
    # Flags win over the cases' keys too.
    fixed = config_file.with_rivals(flags)
    axes = {name: [_without(choice, fixed) for choice in axis] for name, axis in axes.items()}
    base = _without(file, fixed) | flags
    grid = list(itertools.product(*axes.values()))
    settings = [_settings(base, choices) for choices in grid]
    accepted = list(map(config_file.accepted_keys, settings))
    # A key that some point takes, such as one loss's parameter, is dropped from the others. The
    # file's parameters of a loss that no point has are dropped as well.
    hints = {key: hint for keys in accepted for key, hint in keys.items()}
    with contextlib.suppress(ValueError):
        hints = _without(config_file.accepted_keys(file), {*flags, *axes}) | hints
    points: dict[str, Point] = {}
    for choices, values, keys in zip(grid, settings, accepted, strict=True):
        values = {k: v for k, v in values.items() if k in keys or k not in hints}  # noqa: PLW2901
        config = config_file.build(values)
        named = {
            name: choice.get("name", values.get(name))
            for name, choice in zip(axes, choices, strict=True)
        }
        points.setdefault(config.to_toml(), Point(named, config))

    used = {key: schema.convert(key, base[key], hints[key]) for key in base if key in hints}
    swept = {name: [c if "name" in c else c[name] for c in axis] for name, axis in axes.items()}
    document = _nested(used) | {"sweep": swept} | shown.to_tables()
    return Grid(list(points.values()), shown, tomli_w.dumps(document))


def _without(values: _Choice, keys: set[str]) -> _Choice:
    return {key: value for key, value in values.items() if key not in keys}


def _settings(base: _Choice, choices: tuple[_Choice, ...]) -> _Choice:
    chosen: _Choice = {}
    for choice in choices:
        if twice := set(chosen) & set(choice):
            raise ValueError(f"two axes of the sweep set {min(twice)}.")
        chosen |= _without(choice, {"name"})
    return _without(base, config_file.with_rivals(chosen)) | chosen


def _nested(values: _Choice) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in values.items():
        table, _, name = key.rpartition(".")
        (document.setdefault(table, {}) if table else document)[name] = value
    return document
