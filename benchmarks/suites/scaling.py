"""How the time of a pass and the memory of a fit grow with the shape of sparse data."""

import functools
from typing import NamedTuple

from benchmarks import memory, ours
from benchmarks.datasets import Data, Shape, synthetic
from benchmarks.processes import in_fresh_process
from benchmarks.table import Row
from benchmarks.timing import Effort, in_turns


class _Footprint(NamedTuple):
    first: float
    steps: int
    peak: int
    growth: int | None


def against_base(_: None, effort: Effort, loss: str, base: Shape, shape: Shape) -> Row:
    sets = synthetic(shape), synthetic(base)
    # The other process goes first, while this one holds no accelerator.
    small = in_fresh_process(_footprint, sets[1], loss)
    large = _footprint(sets[0], loss)
    fits = [functools.partial(ours.fit, data, loss, ours.TOL[loss]) for data in sets]
    fits[1]()
    later, other = in_turns(effort, *fits)
    ratio = f"{later / large.steps / (other / small.steps):.1f}x a pass"
    notes = f"{large.steps} steps against {small.steps}; "
    notes += f"{sets[0].x.nnz:,} non-zeros against {sets[1].x.nnz:,}"
    if large.growth and small.growth:
        ratio += f", {large.growth / small.growth:.1f}x the memory"
        notes += f"; a fit adds {large.growth / 1e6:,.0f} MB against {small.growth / 1e6:,.0f} MB"
    return Row(large.first, later, other, ratio, large.peak, notes)


def _footprint(data: Data, loss: str) -> _Footprint:
    """The growth is that of a second fit: in the first, the compiler's memory would hide it."""
    fit = functools.partial(ours.fit, data, loss, ours.TOL[loss])
    first, solution = fit()
    return _Footprint(first, int(solution.steps), memory.peak_bytes(), memory.growth(fit))
