"""One live run in a workdir. The system releases the lock however its process ends."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_NAME = ".lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates the folder, and afterwards removes it if it is new and has stayed empty.

    Raises:
        BlockingIOError: if another run holds the lock.
    """
    new = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    descriptor = _acquire(folder / _NAME)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / _NAME).unlink()
        os.close(descriptor)
        with contextlib.suppress(OSError):
            for path in new:
                path.rmdir()


def _acquire(path: Path) -> int:
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise
        except (ImportError, OSError):
            print(f"note: {path.parent} cannot be locked against a second run.", file=sys.stderr)
        # A run that ended meanwhile has removed this file, and a third could lock a new one.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)
