"""What a run keeps in its workdir: checkpoints while it computes, and then its results."""

import contextlib
import sys
from pathlib import Path

from jaxmc.data.atomic import atomic_write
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
            self.folder = next(filter(self._lock, workdir.unfinished(name, fingerprint)), None)
        elif not self._lock(folder):
            raise ValueError(f"another run is using {folder}; stop it, or give another --workdir.")
        workdir.check(self.folder, fingerprint, overwrite)

    def _lock(self, folder: Path) -> bool:
        try:
            self._stack.enter_context(locked(folder))
        except BlockingIOError:
            return False
        return True

    def saved(self) -> Parts:
        """What earlier attempts at this same run left: checkpoints by name, and the results of
        points by their paths in the folder."""
        if self.folder is None or not workdir.belongs(self.folder, self._fingerprint):
            return {}
        files = {file.name: file for file in self.folder.glob(f"{CHECKPOINTS}/*.npz")}
        if POINTS in self._fingerprint.files:
            points = self.folder.glob(f"{POINTS}/*/{RESULTS}")
            files |= {file.relative_to(self.folder).as_posix(): file for file in points}
        return {name: file.read_bytes() for name, file in files.items()}

    def keep(self, parts: Parts) -> None:
        """Saves checkpoints. The run can do without them, so a failure is only a warning."""
        try:
            self.write({f"{CHECKPOINTS}/{name}": part for name, part in parts.items()})
        except OSError as error:
            if not self._warned:
                print(f"warning: progress is not being saved: {error}", file=sys.stderr)
            self._warned = True

    def write(self, files: Parts) -> None:
        """Writes each file whole or not at all, in this order."""
        folder = self._claim()
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(folder / name) as file:
                file.write(content)

    def forget(self, prefix: str) -> None:
        """Removes the checkpoints of a finished part."""
        for file in (self._claim() / CHECKPOINTS).glob(f"{prefix}-*"):
            file.unlink()

    def finish(self, files: Parts) -> None:
        """Writes the results, which make the checkpoints needless."""
        self.write(files)
        workdir.forget_checkpoints(self._claim())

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
