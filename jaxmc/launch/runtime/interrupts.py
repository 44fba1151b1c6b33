"""Ctrl-C always ends the launcher's process.

A KeyboardInterrupt alone does not: Python drops one that is raised within a callback of the garbage
collector, and JAX registers such a callback as it is imported. So this module imports no JAX.
"""

import contextlib
import os
import signal
import sys
import threading
from typing import NoReturn

STATUS = 130
_SECONDS_TO_TIDY = 1.0


def leave(status: int, message: str) -> NoReturn:
    """An orderly exit would wait for the work in flight, and for the other processes."""
    with contextlib.suppress(OSError, RuntimeError):
        print(f"error: {message}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    os._exit(status)


def stop(*_: object) -> NoReturn:
    leave(STATUS, "interrupted.")


def stop_at_once() -> None:
    """For the imports, which leave nothing to tidy. A job that ignores Ctrl-C still does."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, stop)


def stop_after_tidying() -> None:
    """For the run, which gets a moment to release its workdir."""

    def interrupt(*_: object) -> NoReturn:
        threading.Timer(_SECONDS_TO_TIDY, stop).start()
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is stop:
        signal.signal(signal.SIGINT, interrupt)
