"""One live run in a workdir. The system releases the lock however its process ends."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import filelock


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates the folder, and afterwards removes it if it is new and has stayed empty.

    Raises:
        filelock.Timeout: if another run holds the lock.
    """
    created = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    # Every version takes a flock on this file. A soft lock would outlive a run that is killed.
    lock = filelock.FileLock(folder / ".lock", blocking=False, fallback_to_soft=False)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except (filelock.Timeout, PermissionError):
        raise
    except OSError:
        print(f"note: {folder} cannot be locked against a second run.", file=sys.stderr)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for path in created:
                path.rmdir()
