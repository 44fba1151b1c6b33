"""Timing calls, and how often to repeat them."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# A first call of this many budgets is not repeated: compilation is a small part of it.
_SLOW = 9


class Effort(NamedTuple):
    """The options that trade a benchmark's time against its precision."""

    repeats: int
    budget: float
    sample: int
    peer_seconds: float
    rows: int | None
    peer_settings: Path | None
    case: str
    """The name under which the peer's setting is saved."""


class Timed(NamedTuple):
    seconds: float
    result: Any


def timed(function: Callable[[], Any]) -> Timed:
    start = time.perf_counter()
    result = function()
    return Timed(time.perf_counter() - start, result)


def in_turns(effort: Effort, *functions: Callable[[], Timed]) -> list[float]:
    """The median seconds of each function. They take turns, so that noise slows them alike."""
    turns: list[list[float]] = []
    while len(turns) < effort.repeats and sum(map(sum, turns)) < effort.budget:
        turns.append([function().seconds for function in functions])
    return [statistics.median(seconds) for seconds in zip(*turns, strict=True)]


def first_and_later(effort: Effort, function: Callable[[], Timed]) -> tuple[float, float, Any]:
    """The seconds of the first call and of the later ones, and the last result."""
    calls = [function()]
    first = calls[0].seconds

    def again() -> Timed:
        calls[0] = function()
        return calls[0]

    return first, later_calls(effort, first, again), calls[0].result


def later_calls(effort: Effort, first: float, function: Callable[[], Timed]) -> float:
    """The median seconds of a function whose first call is done; that call's, if it was slow."""
    return first if first > _SLOW * effort.budget else in_turns(effort, function)[0]
