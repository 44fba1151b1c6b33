"""The progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import tqdm


@contextlib.contextmanager
def bar(description: str, total: int, unit: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `update(done, total)`. A bar that goes to a log file is redrawn less often."""
    interval = 0.1 if sys.stderr.isatty() else 10.0
    with tqdm.tqdm(
        desc=description, total=total, unit=unit, mininterval=interval, miniters=1
    ) as meter:

        def update(done: int, total: int) -> None:
            meter.total = total
            meter.update(done - meter.n)

        yield update
