"""What a run keeps in its workdir: checkpoints while it computes, and then its results."""

import contextlib
import json
import sys
import zipfile
from pathlib import Path

import filelock

from jaxmc.data.atomic import atomic_write
from jaxmc.data.text import DAMAGE
from jaxmc.launch.runtime import workdir
from jaxmc.launch.runtime.cluster import Parts
from jaxmc.launch.runtime.lock import locked
from jaxmc.launch.runtime.workdir import CHECKPOINTS, POINTS, RESULTS, Fingerprint


class Store:
    """The leader's hold on a workdir, until `stack` closes. Nothing is replaced before a write.

    Raises:
        ValueError: if the workdir is another run's, or in use.
    """

    def __init__(
        self,
        stack: contextlib.ExitStack,
        folder: Path | None,
        name: str,
        fingerprint: Fingerprint,
        overwrite: bool,
    ) -> None:
        self._stack, self._name, self._fingerprint = stack, name, fingerprint
        self._overwrite, self._claimed, self._warned = overwrite, False, False
        self.folder = folder
        if folder is None:
            attempts = workdir.under_runs(name, fingerprint)
            unfinished = (path for path in attempts if not _is_finished(path))
            self.folder = next(filter(self._lock, unfinished), None)
        elif not self._lock(folder):
            raise ValueError(f"another run is using {folder}; stop it, or give another --workdir.")
        workdir.check(self.folder, fingerprint, overwrite)

    def _lock(self, folder: Path) -> bool:
        try:
            self._stack.enter_context(locked(folder))
        except filelock.Timeout:
            return False
        return True

    def saved(self) -> dict[str, bytes]:
        """What earlier attempts at this same run left: checkpoints by name, and the results of
        points by their paths in the folder."""
        if self.folder is None or workdir.owner(self.folder) != self._fingerprint:
            return {}
        files = {file.name: file for file in self.folder.glob(f"{CHECKPOINTS}/*.npz")}
        if POINTS in self._fingerprint.files:
            points = self.folder.glob(f"{POINTS}/*/{RESULTS}")
            files |= {file.relative_to(self.folder).as_posix(): file for file in points}
        parts = {}
        for name, file in files.items():
            together = file.parent.glob("[!.]*") if file.name == RESULTS else [file]
            if damaged := next((one for one in together if not _is_whole(one)), None):
                print(f"note: {damaged} is damaged, so its work is done again.", file=sys.stderr)
            else:
                parts[name] = file.read_bytes()
        return parts

    def keep(self, parts: Parts) -> None:
        """Saves checkpoints, and the files of finished points in place of theirs."""
        points = {name: part for name, part in parts.items() if name.startswith(f"{POINTS}/")}
        try:
            self.write({f"{CHECKPOINTS}/{x}": parts[x] for x in parts if x not in points})
        except OSError as error:  # The run can do without checkpoints.
            if not self._warned:
                print(f"warning: progress is not being saved: {error}", file=sys.stderr)
            self._warned = True
        self.write(points)
        for point in {Path(name).parent.name for name in points}:
            if not _timed_out(self._claim() / POINTS / point / RESULTS):
                for file in self._claim().glob(f"{CHECKPOINTS}/?-{point}-*"):
                    file.unlink()

    def write(self, files: Parts) -> None:
        """Writes each file whole or not at all, in this order."""
        for name, content in files.items():
            path = self._claim() / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(content)

    def finish(self, files: Parts) -> None:
        """Writes the results, which make the checkpoints needless unless time ran out."""
        self.write(files)
        if _is_finished(self._claim()):
            workdir.remove(self._claim() / CHECKPOINTS)

    def _claim(self) -> Path:
        if self.folder is not None and not self._claimed:
            try:
                workdir.check(self.folder, self._fingerprint, self._overwrite)
            except ValueError:
                print(f"warning: {self.folder} was taken during this run.", file=sys.stderr)
                self.folder = None
        if self.folder is None:
            self.folder = workdir.create_fresh(self._name)
            self._lock(self.folder)
        if not self._claimed:
            workdir.claim(self.folder, self._fingerprint)
            self._claimed = True
        return self.folder


def _is_finished(folder: Path) -> bool:
    results = [folder / RESULTS, *folder.glob(f"{POINTS}/*/{RESULTS}")]
    return _is_whole(results[0]) and not any(map(_timed_out, results))


def _timed_out(results: Path) -> bool:
    return _is_whole(results) and bool(json.loads(results.read_bytes()).get("timed_out"))


def _is_whole(file: Path) -> bool:
    """False for a run's file that is missing, empty or visibly cut off."""
    try:
        if file.suffix == ".npz":
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is None
        if file.name == RESULTS:
            return "format_version" in json.loads(file.read_bytes())
        return file.suffix not in (".csv", ".toml") or file.read_bytes().endswith(b"\n")
    except (*DAMAGE, TypeError):
        return False
