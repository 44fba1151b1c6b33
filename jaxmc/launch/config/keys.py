"""Settings, which are values by dotted keys such as "model.C", and the Config that they make."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxmc.data import bundled, synthetic
from jaxmc.launch.config import schema
from jaxmc.launch.config.tables import FILES, MODEL_CHOICES, RIVALS, TABLES, Config, Key

Settings = dict[str, Any]

_DATA_SETS = ("data.train", "data.test", "data.validation")
# Keys for which "nearest valid key" would be the wrong advice.
_REFUSED = {
    "sweep": "name a key to sweep, as in --config.sweep.model.C=0.1,1",
    **dict.fromkeys(
        ("data.groups", "loo.groups", "loo.group", "select.groups"),
        "data.subject names the column of the groups that are held out together",
    ),
    "model.scale": 'it is a parameter of model.loss = "max_ent"; data.scale scales the features',
    "solver.optimizer": 'it needs solver.method = "primal"',
    "solver.learning_rate": 'it needs solver.method = "primal" and an optimiser that has one',
}


def dotted(document: Mapping[str, Any], tables: Collection[str] = TABLES) -> Settings:
    """The settings of a TOML document."""
    settings: Settings = {}
    for name, value in document.items():
        is_table = name in tables and isinstance(value, dict)
        settings |= {f"{name}.{key}": value[key] for key in value} if is_table else {name: value}
    return settings


def nested(settings: Settings) -> dict[str, Any]:
    """The TOML document of these settings."""
    document: dict[str, Any] = {}
    for key, value in settings.items():
        table, _, name = key.rpartition(".")
        (document.setdefault(table, {}) if table else document)[name] = value
    return document


def without(settings: Settings, keys: Collection[str]) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}


def with_rivals(keys: Iterable[str]) -> set[str]:
    """The keys, and those that setting them displaces."""
    keys = set(keys)
    return keys.union(*(rivals for rivals in RIVALS if keys.intersection(rivals)))


def overridden(settings: Settings, changes: Settings) -> Settings:
    """The changes win, also over their rivals."""
    displaced = with_rivals(changes)
    # A file of labels belongs to the data file that it was written for.
    displaced |= {f"{key}_labels" for key in _DATA_SETS if key in displaced and key in settings}
    return without(settings, displaced) | changes


def with_paths(settings: Settings, folder: Path) -> Settings:
    """The settings, with their paths taken from `folder`."""
    settings = dict(settings)
    for key in FILES.keys() & settings.keys():
        value = schema.convert(key, settings[key], FILES[key])
        is_path = isinstance(value, str) and not (value in bundled.NAMES and key in _DATA_SETS)
        if (key, value) == ("data.train", synthetic.NAME):
            is_path = (folder / value).is_file()
        settings[key] = str((folder / os.path.expanduser(value)).resolve()) if is_path else value  # noqa: PTH111
    return settings


def accepted(settings: Settings, tables: Mapping[str, Any] = TABLES) -> dict[str, Key]:
    """The keys that the choices among these settings allow."""
    document = nested({key: settings[key] for key in settings if key.rpartition(".")[0] in tables})
    keys = {name: table.accepted(document.get(name, {})) for name, table in tables.items()}
    return Config.accepted({}) | dotted(keys, tables)


def validated(settings: Settings, keys: Mapping[str, Key]) -> Settings:
    """Raises ValueError, naming the key and the cause."""
    for key, value in without(settings, keys).items():
        if reason := _REFUSED.get(key) or _REFUSED.get(key.partition(".")[0]) or _owners(key):
            raise ValueError(f"{key} cannot be set here: {reason}.")
        word = f"{key}.{next(iter(value))}" if value and isinstance(value, dict) else key
        nearest = schema.nearest(word, keys)
        raise ValueError(f"{key} is not a config key; the nearest valid one is {nearest}.")
    return {key: schema.convert(key, value, keys[key].hint) for key, value in settings.items()}


def _owners(key: str) -> str | None:
    """Which losses or kernels take `key`, if any do."""
    for choice, options in MODEL_CHOICES.items():
        names = [name for name, keys in options.items() if key in (f"model.{k}" for k in keys)]
        if names:
            return f"it is a parameter of model.{choice} = " + " or ".join(f'"{n}"' for n in names)
    return None


def build(settings: Settings) -> Config:
    """Raises ValueError, naming the key and the cause."""
    document = nested(validated(settings, accepted(settings)))
    if "experiment" not in document:
        raise ValueError("experiment is required.")
    for name, table in TABLES.items():
        values, fields = document.get(name, {}), [f.name for f in dataclasses.fields(table)]
        if parameters := without(values, fields):
            values = without(values, parameters) | {"parameters": parameters}
        document[name] = table(**values)
    return Config(**document)
