"""ADMM on some entries of a hinge's dual, for many removed rows at once. It only proposes.

The dual's quadratic term couples only entries of one class, and its constraints only entries of
one row. So a step is one small matrix product for each class, and one projection for each row.
Shifts are scaled by their rows' norms, and steps are changes in float32 from an iterate in float64.
"""

from typing import NamedTuple, Self

import numpy as np

from jaxmc.loo._stages.hinge._entries import Entries, Origin

_RELAXATION = 1.6
# A projection takes this many steps of Newton's method, except that early ones make do with one.
_NEWTON_STEPS = 3
# The penalty, relative to a typical entry's squared distance from the span of its class's others.
_PENALTY = 0.7
_PROBE, _LEAST_PENALTY = 0.02, 0.08
_SAMPLED_CLASSES = 8


class Blocks(NamedTuple):
    """Entries, with penalty·(K + penalty)⁻¹ for the matrix K of cosines of each class's rows."""

    entries: Entries
    inverses: list[np.ndarray]
    penalty: float

    @classmethod
    def of(cls, origin: Origin, entries: Entries) -> Self:
        def inverse(rows: np.ndarray, penalty: float) -> np.ndarray:
            return np.linalg.inv(_cosines(origin, rows, rows) / penalty + np.eye(len(rows)))

        sample = entries.by_class[:: -(-len(entries.by_class) // _SAMPLED_CLASSES)]
        ratios = np.concatenate([inverse(rows, _PROBE).diagonal() for rows in sample])
        penalty = max(_PENALTY * _PROBE / float(np.median(np.append(ratios, 1))), _LEAST_PENALTY)
        inverses = [inverse(rows, penalty).astype(np.float32) for rows in entries.by_class]
        return cls(entries, inverses, penalty)

    def steps(self, effort: float) -> int:
        """Steps that gain about as much whatever the penalty, which tells the conditioning."""
        return int(np.ceil(effort / self.penalty**0.5))

    def joined(self, origin: Origin, members: np.ndarray) -> tuple[Self, np.ndarray]:
        """With further entries, and where the old ones went."""
        entries, places = self.entries.joined(members)

        def bordered(inverse: np.ndarray, rows: np.ndarray) -> np.ndarray:
            size = len(inverse)
            if len(rows) == size:
                return inverse
            border = (_cosines(origin, rows, rows[size:]) / self.penalty).astype(np.float32)
            identity = np.eye(len(rows) - size, dtype=np.float32)
            solved = np.concatenate([-inverse @ border[:size], identity])
            grown = solved @ np.linalg.inv(identity + border.T @ solved) @ solved.T
            grown[:size, :size] += inverse
            return grown

        inverses = list(map(bordered, self.inverses, entries.by_class))
        return type(self)(entries, inverses, self.penalty), places


def _cosines(origin: Origin, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    norms = origin.rows.norms
    return origin.rows.gram(rows, others) / norms[rows, None] / norms[others]


def split(
    origin: Origin,
    blocks: Blocks,
    removed: np.ndarray,
    changes: np.ndarray,
    gains: np.ndarray,
    steps: int,
    rough: bool,
    shock: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Takes steps from changes of the shifts, which must cancel each lane's removed row.

    `gains` are the violations there, and 0 at the label, less any constant for each row. A `shock`
    is their part that the removal has just caused. The first step then makes up for it within each
    class, before any bound is met.

    Returns the changes for the next parameters, and nearly feasible ones for the next dual.
    """
    entries = blocks.entries
    norms, costs = origin.rows.norms[entries.rows, None], origin.low_costs[entries.rows, None]
    at_label, shifts = entries.pick(origin.is_label), entries.pick(origin.shifts)
    pinned = np.nonzero(entries.rows[:, None] == removed)

    def scaled(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
        values = np.multiply(values, factors, out=np.empty(changes.shape, np.float32))
        values[pinned] = 0
        return values

    least = np.where(at_label, -costs if origin.capped else -np.inf, 0)
    low, high = scaled(least - shifts - changes, norms), None
    if not origin.capped:
        high = scaled(np.where(at_label, np.inf, costs) - shifts - changes, norms)
    surplus = entries.row_sums(scaled(changes, norms))
    pulls = scaled(gains, 1 / (blocks.penalty * norms))
    point, feasible, solved, work = (np.zeros_like(pulls) for _ in range(4))

    if shock is not None:
        point -= scaled(shock, 1 / (blocks.penalty * norms))

    def clip() -> None:
        np.maximum(np.add(point, pulls, out=work), low, out=feasible)
        if high is not None:
            np.minimum(feasible, high, out=feasible)

    def project(newton_steps: int) -> None:
        """Each row's multiplier is kept in `pulls`, so a search starts where the last ended."""
        clip()
        for _ in range(newton_steps):
            slopes = np.maximum(entries.row_sums(np.equal(work, feasible, out=work)), 1)
            levels = (entries.row_sums(feasible) + surplus) / slopes
            np.subtract(pulls, levels.take(entries.slots, 0, work, "clip"), out=pulls)
            pulls[pinned] = 0
            clip()

    solves = []
    for (_, _, place), inverse in zip(entries, blocks.inverses, strict=True):
        first, last = np.searchsorted(pinned[0], (place.start, place.stop))
        held, lanes = pinned[0][first:last] - place.start, pinned[1][first:last]
        responses = inverse[:, held] / inverse[held, held]
        solves.append((inverse, work[place], solved[place], held, lanes, responses))

    for step in range(steps):
        project(1 if step and rough else _NEWTON_STEPS)
        np.subtract(feasible, point, out=work)
        work += feasible
        for inverse, right, solution, held, lanes, responses in solves:
            np.matmul(inverse, right, out=solution)
            if len(lanes):
                # This is the solution of the system without the removed row.
                solution[:, lanes] -= responses * solution[held, lanes]
        np.subtract(solved, feasible, out=work)
        work *= _RELAXATION
        point += work
    project(_NEWTON_STEPS)
    return changes + solved / norms, changes + feasible / norms
