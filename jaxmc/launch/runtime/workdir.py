"""The folder that a run writes to, and the rules that keep earlier files safe."""

import contextlib
import dataclasses
import glob
import itertools
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import pydantic

from jaxmc.data.atomic import atomic_write

_FINGERPRINT = "fingerprint.json"
_RUNS = Path("runs")
# The folders that a run makes, and the names of its own entries in them.
CHECKPOINTS, POINTS = "checkpoints", "points"
_OWN_ENTRIES = {CHECKPOINTS: r"\d+-.*-[0-9a-f]{32}\.npz", POINTS: r"\d+"}
# It marks a finished run, or a finished point.
RESULTS = "results.json"


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Digests of a run's config and data, and the names of the files that it writes.

    `data` is None until the data are read. The digests alone tell one run from another, since a
    later version may write more files.
    """

    config: str
    data: str | None
    files: list[str] = dataclasses.field(compare=False)


def check(path: Path | None, fingerprint: Fingerprint, overwrite: bool) -> None:
    """Raises ValueError if writing to `path` would fail, or replace what is not this run's."""
    target = path or _RUNS
    existing = next(folder for folder in [target, *target.parents] if os.path.lexists(folder))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise ValueError(f"{existing} is not a writable folder; choose another --workdir.")
    if path is None or _is_damaged(path):
        return
    earlier = owner(path)
    names = (*fingerprint.files, CHECKPOINTS, _FINGERPRINT)
    taken = [name for name in names if os.path.lexists(path / name)]
    for name in taken:
        # A folder is never replaced, even on request, unless a run made it.
        if (path / name).is_dir() and not (name in _OWN_ENTRIES and name in _left_by(earlier)):
            raise ValueError(f"{path / name} is a folder; choose another --workdir.")
    if overwrite or not taken:
        return
    if earlier is None:
        conflict = f"holds {', '.join(taken)}, which this run would replace"
    elif earlier.config != fingerprint.config:
        conflict = "holds a run with another config"
    elif fingerprint.data not in (None, earlier.data):
        conflict = "holds a run on other data"
    elif foreign := sorted({*taken} - _left_by(earlier) - {_FINGERPRINT}):
        conflict = f"holds {', '.join(foreign)}, which this run would replace"
    else:
        return
    raise ValueError(f"{path} {conflict}. Choose another --workdir, or add --overwrite.")


def protect(path: Path | None, fingerprint: Fingerprint, inputs: Mapping[str, Path]) -> None:
    """Raises ValueError if the run would replace or remove one of its own inputs."""
    if path is None:
        return
    names = {*fingerprint.files, *(_OWN_ENTRIES if _is_damaged(path) else _left_by(owner(path)))}
    for key, file in inputs.items():
        if any(file.is_relative_to(path.resolve() / name) for name in names):
            raise ValueError(f"{key} is in {path}, and would be lost; choose another --workdir.")


def owner(path: Path) -> Fingerprint | None:
    """The run that `path` holds an attempt at."""
    try:
        return pydantic.TypeAdapter(Fingerprint).validate_json((path / _FINGERPRINT).read_bytes())
    except (OSError, ValueError):
        return None


def _is_damaged(path: Path) -> bool:
    return (path / _FINGERPRINT).is_file() and owner(path) is None


def _left_by(run: Fingerprint | None) -> set[str]:
    return {CHECKPOINTS, *run.files} if run else set()


def under_runs(name: str, fingerprint: Fingerprint) -> Iterator[Path]:
    """The folders under runs/ that hold this very run, the newest first."""
    paths = sorted(_RUNS.glob(f"{glob.escape(name)}-*"), reverse=True)
    return (path for path in paths if owner(path) == fingerprint)


def create_fresh(name: str, parent: Path = _RUNS) -> Path:
    """A new folder, even when several runs start in the same second."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


def claim(path: Path, fingerprint: Fingerprint) -> None:
    """Marks `path` as this run's, and removes a different run's files so that the two never mix."""
    if _is_damaged(path):
        _set_aside(path, [*fingerprint.files, *_OWN_ENTRIES, _FINGERPRINT])
    path.mkdir(parents=True, exist_ok=True)
    if (earlier := owner(path)) is not None:
        # What a killed run was writing.
        for folder in (".", CHECKPOINTS, f"{POINTS}/*"):
            for entry in path.glob(f"{folder}/.{'[0-9a-f]' * 32}.partial"):
                entry.unlink()
    if earlier != fingerprint:
        for name in _left_by(earlier) & {entry.name for entry in path.iterdir()}:
            remove(path / name)
    elif earlier.files == fingerprint.files:
        return
    with atomic_write(path / _FINGERPRINT) as file:
        file.write(json.dumps(dataclasses.asdict(fingerprint), indent=2).encode() + b"\n")


def _set_aside(path: Path, names: list[str]) -> None:
    """Files of an unknown run can be neither continued nor discarded."""
    aside = create_fresh("set-aside", path)
    for name in names:
        if os.path.lexists(path / name):
            (path / name).rename(aside / name)
    print(
        f"warning: {path / _FINGERPRINT} is damaged, so this run starts afresh. The earlier files "
        f"that were in its way are in {aside}.",
        file=sys.stderr,
    )


def remove(entry: Path) -> None:
    """A run's file, or its checkpoints or points but nothing else that was put beside them."""
    if entry.name not in _OWN_ENTRIES or not entry.is_dir():
        entry.unlink(missing_ok=True)
        return
    for inner in entry.iterdir():
        if re.fullmatch(_OWN_ENTRIES[entry.name], inner.name):
            shutil.rmtree(inner) if inner.is_dir() else inner.unlink()
    with contextlib.suppress(OSError):
        entry.rmdir()
