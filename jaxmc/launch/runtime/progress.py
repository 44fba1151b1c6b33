"""The progress bar."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

import tqdm

from jaxmc.launch.runtime.cluster import is_leader

_FORECAST = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"


class Forecast:
    """The time that refits still need, by their own pace. Most rows are screened all at once, so
    the pace of all rows would say nothing."""

    def __init__(self, max_seconds: float | None) -> None:
        self._since, self._done = time.monotonic(), 0
        self._end = self._since + (max_seconds or float("inf"))

    def after(self, done: int, total: int, refitted: bool) -> str:
        """What to show, once more rows have been finished in this way."""
        now = time.monotonic()
        if not refitted or done <= self._done:
            self._since, self._done = now, done
            return ""
        left = (now - self._since) / (done - self._done) * (total - done)
        return f"about {tqdm.tqdm.format_interval(max(min(left, self._end - now), 0))} left"


@contextlib.contextmanager
def bar(
    description: str, total: int, unit: str, forecast: Callable[[int, int], str] | None = None
) -> Iterator[Callable[[int, int], None]]:
    """Yields `update(done, total)`, at which `forecast` may word the time left.

    A bar that goes to a log file is redrawn less often.
    """
    interval = 0.1 if sys.stderr.isatty() else 10.0
    # Other threads run the points of a sweep, which has one bar for all.
    hidden = threading.current_thread() is not threading.main_thread() or not is_leader()
    with tqdm.tqdm(
        desc=description,
        total=total,
        unit=unit,
        mininterval=interval,
        miniters=1,
        disable=hidden,
        bar_format=_FORECAST if forecast else None,
    ) as meter:

        def update(done: int, total: int) -> None:
            meter.total = total
            if forecast:
                meter.set_postfix_str(forecast(done, total), refresh=False)
            meter.update(done - meter.n)

        yield update


@contextlib.contextmanager
def step(description: str) -> Iterator[None]:
    """A bar for work that does not tell how far it is."""
    with bar(description, total=1, unit="step") as update:
        yield
        update(1, 1)
