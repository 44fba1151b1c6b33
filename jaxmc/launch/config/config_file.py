"""From a TOML file and command-line overrides to a validated Config."""

import contextlib
import dataclasses
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxmc.data import bundled, synthetic
from jaxmc.data.text import read_text
from jaxmc.launch.config import schema
from jaxmc.launch.config.tables import FILES, MODEL_CHOICES, RIVALS, TABLES, Config

_DATA_SETS = ("data.train", "data.test", "data.validation")
# Keys for which "nearest valid key" would be the wrong advice.
_REFUSED = {
    "sweep": "name a key to sweep, as in --config.sweep.model.C=0.1,1",
    "model.scale": 'it is a parameter of model.loss = "max_ent"; data.scale scales the features',
    "solver.optimizer": 'it needs solver.method = "primal"',
    "solver.learning_rate": 'it needs solver.method = "primal" and an optimiser that has one',
}


def read(name: str) -> tuple[Path, dict[str, Any]]:
    """The file or shipped config `name`, and its values, keyed as "model.C"."""
    path = _locate(name)
    try:
        return path, _flatten(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path}: not valid TOML: {error}.") from None


def with_paths(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The values, with their paths taken from `folder`."""
    found = dict(values)
    for key in FILES.keys() & found.keys():
        table, name = FILES[key]
        value = schema.convert(key, found[key], TABLES[table].hints({})[name])
        is_bundled = value in bundled.NAMES and key in _DATA_SETS
        is_path = isinstance(value, str) and not is_bundled
        if (key, value) == ("data.train", synthetic.NAME):
            is_path = (folder / value).is_file()
        found[key] = str((folder / os.path.expanduser(value)).resolve()) if is_path else value  # noqa: PTH111
    return found


def build(values: Mapping[str, Any]) -> Config:
    """Raises ValueError, naming the key and the cause."""
    values = _validate(values)
    tables = {name: _build(cls, name + ".", values) for name, cls in TABLES.items()}
    return _build(Config, "", values | tables)


def with_rivals(keys: Iterable[str]) -> set[str]:
    """The keys, and those that setting them displaces."""
    found = set(keys)
    return found.union(*(rivals for rivals in RIVALS if found.intersection(rivals)))


def _locate(name: str) -> Path:
    path = Path(name)
    if path.name != name or (path.exists() and not path.is_dir()):
        return path
    package = Path(__file__).parents[2]
    # A wheel holds configs/ inside the package, a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    shipped = {file.stem: file for file in folder.glob("*.toml")}
    if name not in shipped:
        raise ValueError(
            f"--config {name}: no such file, and the shipped configs are "
            f"{', '.join(sorted(shipped))}."
        )
    return shipped[name]


def _flatten(document: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for key, value in document.items():
        if key not in TABLES:
            values[key] = value
        elif isinstance(value, dict):
            values |= {f"{key}.{inner}": item for inner, item in value.items()}
        else:
            raise ValueError(f"{key} must be a table, written [{key}], not {value!r}.")
    return values


def _within(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values whose key is `prefix` and one more part, by that part."""
    inner = {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}
    return {key: value for key, value in inner.items() if "." not in key}


def accepted_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """The type of each key that the choices among these values allow."""
    hints = {key: hint for key, hint in Config.hints(values).items() if key not in TABLES}
    for name, cls in TABLES.items():
        inner = cls.hints(_within(name + ".", values))
        hints |= {f"{name}.{key}": hint for key, hint in inner.items()}
    return hints


def merge(file: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Overrides win, also over the file's keys that they make meaningless."""
    merged = file | dict(overrides)
    displaced = with_rivals(overrides)
    # A file of labels belongs to the data file that it was written for.
    displaced |= {f"{key}_labels" for key in _DATA_SETS if key in displaced and key in file}
    # Another loss, kernel, method or optimiser displaces the parameters of the file's. A file
    # that is invalid without its overrides has none to displace.
    with contextlib.suppress(ValueError):
        displaced |= set(accepted_keys(file)) - set(accepted_keys(merged))
    return {key: merged[key] for key in merged if key in overrides or key not in displaced}


def _validate(values: Mapping[str, Any]) -> dict[str, Any]:
    hints = accepted_keys(values)
    for key in values:
        if key not in hints:
            reason = _REFUSED.get(key) or _REFUSED.get(key.partition(".")[0]) or _owners(key)
            if reason:
                raise ValueError(f"{key} cannot be set here: {reason}.")
            inner = next(iter(values[key]), None) if isinstance(values[key], dict) else None
            nearest = schema.nearest(f"{key}.{inner}" if inner else key, hints)
            raise ValueError(f"{key} is not a config key; the nearest valid one is {nearest}.")
    return {key: schema.convert(key, value, hints[key]) for key, value in values.items()}


def _owners(key: str) -> str | None:
    """Which losses or kernels take `key`, if any do."""
    for choice, options in MODEL_CHOICES.items():
        names = [name for name, keys in options.items() if key in (f"model.{k}" for k in keys)]
        if names:
            return f"it is a parameter of model.{choice} = " + " or ".join(f'"{n}"' for n in names)
    return None


def _build(cls: Any, prefix: str, values: Mapping[str, Any]) -> Any:
    given, arguments = _within(prefix, values), {}
    for field in dataclasses.fields(cls):
        if field.name in given:
            arguments[field.name] = given.pop(field.name)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{prefix}{field.name} is required.")
    return cls(**arguments, **({"parameters": given} if given else {}))
