"""The progress bar."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

import tqdm

from jaxmc.launch.runtime.cluster import is_leader


@contextlib.contextmanager
def bar(description: str, total: int, unit: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `update(done, total)`. A bar that goes to a log file is redrawn less often."""
    interval = 0.1 if sys.stderr.isatty() else 10.0
    # Other threads run the points of a sweep, which has one bar for all.
    hidden = threading.current_thread() is not threading.main_thread() or not is_leader()
    with tqdm.tqdm(
        desc=description, total=total, unit=unit, mininterval=interval, miniters=1, disable=hidden
    ) as meter:

        def update(done: int, total: int) -> None:
            meter.total = total
            meter.update(done - meter.n)

        yield update
