"""The folder that a run writes to, and the rules that keep earlier files safe."""

import contextlib
import dataclasses
import glob
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxmc.data.atomic import atomic_write

_FINGERPRINT = "fingerprint.json"
_RUNS = Path("runs")
# The folders that a run makes.
CHECKPOINTS, POINTS = "checkpoints", "points"
# It marks a finished run, or a finished point.
RESULTS = "results.json"


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Digests of a run's config and data, and the names of the files that it writes.

    `data` is None until the data are read.
    """

    config: str
    data: str | None
    files: list[str]


def check(path: Path | None, fingerprint: Fingerprint, overwrite: bool) -> None:
    """Raises ValueError if writing to `path` would fail, or replace what is not this run's."""
    target = path or _RUNS
    existing = next(folder for folder in [target, *target.parents] if os.path.lexists(folder))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise ValueError(f"{existing} is not a writable folder; choose another --workdir.")
    if path is None:
        return
    names = (*fingerprint.files, CHECKPOINTS, _FINGERPRINT)
    taken = [name for name in names if os.path.lexists(path / name)]
    earlier = _read_fingerprint(path)
    for name in taken:
        # A folder is never replaced, even on request, unless a run made it.
        if (path / name).is_dir() and not (earlier and name in _folders(earlier)):
            raise ValueError(f"{path / name} is a folder; choose another --workdir.")
    if overwrite or not taken:
        return
    if earlier is None:
        conflict = f"holds {', '.join(taken)}, which this run would replace"
    elif earlier.config != fingerprint.config:
        conflict = "holds a run with another config"
    elif fingerprint.data not in (None, earlier.data):
        conflict = "holds a run on other data"
    else:
        return
    raise ValueError(f"{path} {conflict}. Choose another --workdir, or add --overwrite.")


def protect(path: Path | None, fingerprint: Fingerprint, inputs: Mapping[str, str]) -> None:
    """Raises ValueError if the run would replace or remove one of its own inputs."""
    if path is None:
        return
    earlier = _read_fingerprint(path)
    names = {*fingerprint.files, *(earlier.files if earlier else ())}
    for key, source in inputs.items():
        if any(input_file(source).is_relative_to(path.resolve() / name) for name in names):
            raise ValueError(f"{key} is in {path}, and would be lost; choose another --workdir.")


def input_file(source: str) -> Path:
    """The file that a config names. A model may be named by its folder."""
    return Path(source) / "model.npz" if Path(source).is_dir() else Path(source)


def _folders(fingerprint: Fingerprint) -> set[str]:
    return {CHECKPOINTS, POINTS} & {CHECKPOINTS, *fingerprint.files}


def belongs(path: Path, fingerprint: Fingerprint) -> bool:
    """Whether `path` holds an attempt at this very run."""
    return _read_fingerprint(path) == fingerprint


def unfinished(name: str, fingerprint: Fingerprint) -> Iterator[Path]:
    """The folders under runs/ in which this run was cut short, the newest first."""
    for path in sorted(_RUNS.glob(f"{glob.escape(name)}-*"), reverse=True):
        if belongs(path, fingerprint) and not (path / RESULTS).exists():
            yield path


def create_fresh(name: str) -> Path:
    """A new folder under runs/, even when several runs start in the same second."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = _RUNS / (stem if attempt == 1 else f"{stem}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


def claim(path: Path, fingerprint: Fingerprint) -> None:
    """Marks `path` as this run's, and removes a different run's files so that the two never mix."""
    path.mkdir(parents=True, exist_ok=True)
    earlier = _read_fingerprint(path)
    if earlier is not None:
        # What a killed run was writing.
        for folder in (".", CHECKPOINTS, f"{POINTS}/*"):
            for entry in path.glob(f"{folder}/.{'[0-9a-f]' * 32}.partial"):
                entry.unlink()
    if earlier == fingerprint:
        return
    for entry in list(path.iterdir()) if earlier else ():
        if earlier and entry.name in _folders(earlier) and entry.is_dir():
            _remove_own(entry)
        elif earlier and entry.name in earlier.files:
            entry.unlink()
    with atomic_write(path / _FINGERPRINT) as file:
        file.write(json.dumps(dataclasses.asdict(fingerprint), indent=2).encode() + b"\n")


def _remove_own(folder: Path) -> None:
    """Checkpoints and points, but nothing else that was put beside them."""
    for entry in folder.iterdir():
        if folder.name == POINTS and entry.name.isdigit():
            shutil.rmtree(entry)
        elif folder.name == CHECKPOINTS and re.fullmatch(r"\d+-.*-[0-9a-f]{32}\.npz", entry.name):
            entry.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()


def forget_checkpoints(path: Path) -> None:
    """Removes them, once the results are written."""
    if (path / CHECKPOINTS).is_dir():
        _remove_own(path / CHECKPOINTS)


def _read_fingerprint(path: Path) -> Fingerprint | None:
    try:
        record = json.loads((path / _FINGERPRINT).read_bytes())
        return Fingerprint(record["config"], record["data"], list(record["files"]))
    except (OSError, KeyError, TypeError, ValueError):
        return None
