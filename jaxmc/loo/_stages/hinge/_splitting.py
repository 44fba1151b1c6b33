"""ADMM on some entries of a hinge's dual, for many removed rows at once. It only proposes.

The dual's quadratic term couples only entries of one class, and its constraints only entries of
one row. So a step is one small matrix product for each class, and one projection for each row.
Shifts are scaled by their rows' norms, and steps are changes in float32 from an iterate in float64.
"""

import numpy as np

from jaxmc.loo._stages.hinge._blocks import RIDGE, Blocks
from jaxmc.loo._stages.hinge._entries import Origin

_RELAXATION = 1.6
# A projection takes this many steps of Newton's method, except that early ones make do with one.
_NEWTON_STEPS = 3


class Splitting:
    """Starts from changes of the shifts, which must cancel each lane's removed row.

    `gains` are the violations there, and 0 at the label, less any constant for each row.
    """

    def __init__(
        self,
        origin: Origin,
        blocks: Blocks,
        removed: np.ndarray,
        changes: np.ndarray,
        gains: np.ndarray,
    ) -> None:
        entries = blocks.entries
        self._blocks, self._start = blocks, changes
        self._norms = norms = origin.rows.norms[entries.rows, None]
        self._pinned = pinned = entries.of_rows(removed)
        self._pins = []
        for _, _, place in entries:
            first, last = np.searchsorted(pinned[0], (place.start, place.stop))
            self._pins.append((pinned[0][first:last] - place.start, pinned[1][first:last]))
        pairs = zip(blocks.inverses, self._pins, strict=True)
        self._solvers = [inverse.without(rows) for inverse, (rows, _) in pairs]

        def scaled(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
            values = np.multiply(values, factors, out=np.empty(changes.shape, np.float32))
            values[pinned] = 0
            return values

        costs = origin.low_costs[entries.rows, None]
        at_label, shifts = entries.pick(origin.is_label), entries.pick(origin.shifts)
        least = np.where(at_label, -costs if origin.capped else -np.inf, 0)
        self._low, self._high = scaled(least - shifts - changes, norms), None
        if not origin.capped:
            self._high = scaled(np.where(at_label, np.inf, costs) - shifts - changes, norms)
        self._surplus = entries.row_sums(scaled(changes, norms))
        self._pulls = scaled(gains, 1 / (blocks.penalty * norms))
        self._point, self._feasible, self._solved, self._right, self._work = (
            np.zeros(changes.shape, np.float32) for _ in range(5)
        )

    def absorb(self, shock: np.ndarray) -> None:
        """Begins by making up for the part of the gains that the removal has just caused, before
        any bound is met. It is only in the classes where a lane's row has entries."""
        self._anchor = shock / (self._blocks.penalty * self._norms).astype(np.float32)
        for column, _, place in self._blocks.entries:
            if len(lanes := self._pins[column][1]):
                right = self._anchor[place].take(lanes, 1)
                right[self._pins[column][0], range(len(lanes))] = 0
                solved = np.empty_like(right)
                self._solvers[column](right, np.arange(len(lanes)), solved)
                self._point[place, lanes] = _RELAXATION * solved - right

    def resume(self, points: np.ndarray, falls: np.ndarray) -> None:
        """Goes on from earlier `points`, which are NaN for new entries. `falls` are those of the
        scores from the full solution to the start."""
        self._anchor = self._start * self._norms - falls / (self._blocks.penalty * self._norms)
        self._point[:] = np.where(np.isnan(points), 0, points - self._anchor)
        self._point[self._pinned] = 0

    def points(self, lanes: np.ndarray) -> np.ndarray:
        """The method's state, in a form that does not depend on the start."""
        return self._anchor[:, lanes] + self._point[:, lanes]

    def advance(self, steps: int, rough: bool) -> None:
        point, feasible, solved, right = self._point, self._feasible, self._solved, self._right
        for _ in range(steps):
            self._project(1 if rough else _NEWTON_STEPS)
            for column, _, place in self._blocks.entries:
                np.subtract(2 * feasible[place], point[place], out=right[place])
                self._solvers[column](right[place], self._pins[column][1], solved[place])
                point[place] += _RELAXATION * (solved[place] - feasible[place])
        self._project(_NEWTON_STEPS)

    def changes(self, lanes: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Those for the next parameters."""
        return self._start[:, lanes] + self._solved[:, lanes] / self._norms

    def dual_changes(self) -> np.ndarray:
        """Nearly feasible ones, for the next dual."""
        changes = self._feasible / self._norms
        changes += self._start
        return changes

    def pressures(self, places: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        """The gains that hold some entries at their bounds, which are 0 for those inside."""
        excess = self._work[places] - self._feasible[places]
        return excess[:, lanes] * (self._blocks.penalty * self._norms[places])

    def repaired(self) -> np.ndarray:
        """`changes`, moved so that the scores have the ties and the order that the dual implies.

        A hinge's gap is of first order in each missed tie, and of second order in this move. The
        rows' multipliers say where the scores should be, so each class is solved on its own.
        """
        changes = np.empty_like(self._start)
        for column, _, place in self._blocks.entries:
            feasible, solved = self._feasible[place], self._solved[place]
            gains = self._pulls[place] - (self._right[place] - solved)
            wrong = (gains < 0) & (feasible > self._low[place])
            wrong |= (gains > 0) & (self._high is None or feasible < self._high[place])
            misses = np.multiply(gains * wrong, self._blocks.penalty / RIDGE, dtype=float)
            misses[self._pins[column]] = 0
            moved, (rows, lanes) = changes[place], self._pins[column]
            self._blocks.repairs[column].without(rows)(misses, lanes, moved)
            moved += solved
            moved /= self._norms[place]
            moved += self._start[place]
        return changes

    def _clip(self, place: slice) -> None:
        free = np.add(self._point[place], self._pulls[place], out=self._work[place])
        feasible = np.maximum(free, self._low[place], out=self._feasible[place])
        if self._high is not None:
            np.minimum(feasible, self._high[place], out=feasible)

    def _project(self, newton_steps: int) -> None:
        """Each row's multiplier is kept in the pulls, so a search starts where the last ended."""
        entries, work, feasible = self._blocks.entries, self._work, self._feasible
        self._clip(slice(None))
        for _ in range(newton_steps):
            slopes = np.maximum(entries.row_sums(np.equal(work, feasible, out=work)), 1)
            levels = (entries.row_sums(feasible) + self._surplus) / slopes
            for column, _, place in entries:
                pulls = self._pulls[place]
                pulls -= levels.take(entries.slots[place], 0)
                pulls[self._pins[column]] = 0
                self._clip(place)
