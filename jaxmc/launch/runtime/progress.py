"""The progress bar."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator

import tqdm

from jaxmc.launch.runtime.cluster import is_leader

_SILENT = contextvars.ContextVar("silent", default=False)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Hides the bars that this thread opens."""
    token = _SILENT.set(True)
    try:
        yield
    finally:
        _SILENT.reset(token)


@contextlib.contextmanager
def bar(description: str, total: int, unit: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `update(done, total)`. A bar that goes to a log file is redrawn less often."""
    interval = 0.1 if sys.stderr.isatty() else 10.0
    hidden = _SILENT.get() or not is_leader()
    with tqdm.tqdm(
        desc=description, total=total, unit=unit, mininterval=interval, miniters=1, disable=hidden
    ) as meter:

        def update(done: int, total: int) -> None:
            meter.total = total
            meter.update(done - meter.n)

        yield update
