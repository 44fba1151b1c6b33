"""Compilations during fits of the same rows at another C, and with other weights."""

import statistics
from typing import Any

import jax
import numpy as np

from benchmarks import memory, ours
from benchmarks.datasets import Data, Shape, synthetic
from benchmarks.table import Row
from benchmarks.timing import Effort

_EVENT = "/jax/core/compile/backend_compile_duration"


def count(data: Data | None, _: Effort, loss: str) -> Row:
    """Without data, the rows are synthetic and sparse."""
    data = data or synthetic(Shape(num_rows=1000, num_classes=10, width=2000))
    weights = np.random.default_rng(0).integers(0, 4, len(data.y))
    counts: list[int] = []

    def listen(event: str, duration: float, **details: Any) -> None:
        counts[-1] += event == _EVENT

    jax.monitoring.register_event_duration_secs_listener(listen)
    seconds = []
    for options in ({}, {"C": 3.0}, {"weights": weights}):
        counts.append(0)
        seconds.append(ours.fit(data, loss, ours.TOL[loss], **options).seconds)
    if not counts[0]:
        raise RuntimeError("JAX reported no compilation in the first fit, so none can be counted")
    notes = "compilations: {} at first, {} at another C, {} with other weights".format(*counts)
    later, ratio = statistics.median(seconds[1:]), f"{sum(counts[1:])} recompilations"
    return Row(seconds[0], later, None, ratio, memory.peak_bytes(), notes)
