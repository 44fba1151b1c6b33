"""Where a leave-one-out run keeps its progress. The library itself does no I/O."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxmc.solvers import Solution

Record = Mapping[str, np.ndarray]
"""Finished rows: their indices under "rows", arrays that follow them, and "stage_seconds", the
time of each stage since the record before. Workdirs store these."""
Send = Callable[[Record], Any]
Work = Callable[[slice, Any, Send], None]
"""`work(share, device, send)` settles a slice of the open rows, and sends each row once."""


class Journal:
    """Keeps nothing, and does all the work here. A subclass can checkpoint a run, or spread it.

    Attributes:
        solution: what an earlier attempt at the same run gave to `begin`. It is used as it is.
        records: what that attempt finished. Those rows are not computed again, unless a time limit
            had cut them short.
    """

    solution: Solution | None = None
    records: Sequence[Record] = ()

    def begin(self, solution: Solution) -> Solution:
        """Takes the newly polished solution, and returns the one to report."""
        return solution

    def run(self, work: Work, receive: Send) -> None:
        """Has `work` called on slices that cover the open rows, each with a device or None, and
        passes every record that is sent to `receive`, in this thread."""
        work(slice(None), None, receive)
