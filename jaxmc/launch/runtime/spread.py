"""Running a share of some work on each device of each process, and collecting what it sends."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxmc.launch.runtime import cluster
from jaxmc.launch.runtime.cluster import Parts
from jaxmc.loo._refit import NotConvexError

_ROUND_SECONDS = 0.5
# No part has these names.
_BUSY, _FAILED = "?busy", "?failed "
_SHARED_ERRORS = {error.__name__: error for error in (NotConvexError, OSError)}


class Share(NamedTuple):
    """One device's part in the work. `send` passes on named results, which arrive together."""

    tasks: slice
    device: jax.Device
    send: Callable[[Parts], None]


class _StoppedError(BaseException):
    """Ends a worker whose results nobody waits for."""


def spread(work: Callable[[Share], None], receive: Callable[[Parts], None]) -> None:
    """Runs `work` in a thread for each local device, and `receive` in this one.

    Every process receives what any device sends. A failure in one is raised in all.
    """
    devices, stop = jax.devices(), threading.Event()
    events: queue.SimpleQueue[Parts | BaseException | None] = queue.SimpleQueue()
    # CPU devices share cores that one kernel already fills, and batched factorisations on several
    # threads can deadlock, so they take turns.
    turn = threading.Lock() if devices[0].platform == "cpu" else contextlib.nullcontext()

    def send(parts: Parts) -> None:
        events.put(parts)
        if stop.is_set():
            raise _StoppedError

    def run(device: jax.Device) -> None:
        try:
            with turn, jax.default_device(device):
                send({})
                work(Share(slice(devices.index(device), None, len(devices)), device, send))
        except BaseException as error:
            events.put(error)
        events.put(None)

    threads = [threading.Thread(target=run, args=(device,)) for device in jax.local_devices()]
    for thread in threads:
        thread.start()
    # An interrupt, or a failure among several processes, must not wait for what is in flight.
    waits = jax.process_count() == 1
    try:
        _collect(events, len(threads), receive)
    except KeyboardInterrupt:
        waits = False
        raise
    finally:
        stop.set()
        for thread in threads * waits:
            thread.join()


def _collect(events: queue.SimpleQueue, running: int, receive: Callable[[Parts], None]) -> None:
    failure: BaseException | None = None
    while True:
        parts: dict[str, bytes] = {}
        with contextlib.suppress(queue.Empty):
            wait = _ROUND_SECONDS
            while True:
                event, wait = events.get(timeout=wait), 0
                running -= event is None
                if isinstance(event, BaseException):
                    failure = failure or event
                elif event is not None:
                    parts |= event
        if failure is not None:
            kinds = (name for name, kind in _SHARED_ERRORS.items() if isinstance(failure, kind))
            parts[_FAILED + next(kinds, "")] = str(failure).encode(errors="replace")
        if running:
            parts[_BUSY] = b""
        heard = {name: part for one in cluster.exchange(parts) for name, part in one.items()}
        results = {name: part for name, part in heard.items() if not name.startswith("?")}
        failed = [name for name in heard if name.startswith(_FAILED)]
        try:
            if results:
                receive(results)
        except OSError as error:
            # The others hear of it in the next round.
            failure = failure or error
        if failed:
            kind = _SHARED_ERRORS.get(failed[0].removeprefix(_FAILED), RuntimeError)
            raise failure or kind(heard[failed[0]].decode())
        if _BUSY not in heard:
            if failure is not None:
                raise failure
            return
