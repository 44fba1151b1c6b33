"""The refits of a chunk of removed rows, as changes of the entries that they share."""

from typing import NamedTuple

import numpy as np

from jaxmc.loo._ball import Ball
from jaxmc.loo._stages.hinge._blocks import Blocks
from jaxmc.loo._stages.hinge._entries import Entries, Origin
from jaxmc.loo._stages.hinge._host_rows import column_dots
from jaxmc.loo._stages.hinge._splitting import Splitting
from jaxmc.loo._stages.hinge._survey import Survey
from jaxmc.problems import Reading

# A further entry stays with a lane that has taken all but this share of its slack.
_KEPT_SLACK = 0.5


class Iterate(NamedTuple):
    """What one lane needs in order to go on in another chunk."""

    entries: Entries
    changes: np.ndarray
    points: np.ndarray
    wanted: tuple[np.ndarray, ...]
    """The classes and rows of the entries that it needs beyond those of all chunks."""


class Lanes:
    """One round, from the full solution or from an iterate for each row. At the full solution, it
    lets `guesses` further entries move for each lane."""

    def __init__(
        self,
        origin: Origin,
        blocks: Blocks,
        removed: np.ndarray,
        starts: list[Iterate],
        guesses: int = 0,
    ) -> None:
        self._origin, self._removed, self._common = origin, removed, blocks.entries.members
        wanted = np.zeros_like(origin.is_label)
        wanted[:, removed] = origin.shifts[:, removed] != 0
        for start in starts:
            wanted[start.wanted] = True
        if guesses and not starts:
            wanted |= origin.disturbed(removed, self._common, guesses * len(removed))
        blocks = blocks.joined(origin, origin.completed(wanted))
        self._entries = entries = blocks.entries
        self._products = np.zeros((len(origin.labels), len(removed)))
        self._products[entries.owners] = origin.rows.gram(entries.owners, removed)

        own = entries.of_rows(removed)
        if starts:
            changes, points = self._gathered(starts)
            changes[own] = -entries.pick(origin.shifts)[own[0], 0]
            gains, falls = self._gains(changes)
            self._splitting = Splitting(origin, blocks, removed, changes, gains)
            self._splitting.resume(points, falls)
        else:
            changes = np.zeros((len(entries.rows), len(removed)))
            changes[own] = -entries.pick(origin.shifts)[own[0], 0]
            shock = np.empty(changes.shape, np.float32)
            for column, rows, place in entries:
                shock[place] = self._products[rows] * origin.shifts[column, removed]
            gains = entries.pick(origin.gains).astype(np.float32) + shock
            self._splitting = Splitting(origin, blocks, removed, changes, gains)
            self._splitting.absorb(shock)

    def estimate(self, steps: int) -> np.ndarray:
        """(lanes, c): the scores of each lane's own row after some steps."""
        self._splitting.advance(steps, rough=True)
        return self._scores(self._splitting.changes())

    def refit(self, steps: int, rough: bool, dtype: np.dtype) -> Ball:
        """Each lane's ball after some steps, in a precision whose rounding it allows for."""
        self._splitting.advance(steps, rough)
        survey = Survey(self._origin, self._entries, self._removed, self._splitting.repaired())
        bounds, self._entrants = survey.bounds(self._splitting.dual_changes()), survey.entrants

        eps, tiny = float(np.finfo(dtype).eps), float(np.finfo(dtype).tiny)
        scores, reach = self._scores(bounds.center), 2**0.5 * self._origin.rows.norms[self._removed]
        error, distance_error = (
            ((bound + 2 * eps * size) * (1 + 8 * eps) + 4 * tiny).astype(dtype)
            for bound, size in (
                (reach * bounds.radius + bounds.rounding, abs(scores).max(1)),
                (bounds.distance_error, bounds.distance),
            )
        )
        reading = Reading(scores.astype(dtype), error, {})
        final = np.zeros(len(error), bool)
        return Ball(reading, bounds.distance.astype(dtype), distance_error, final)

    def iterates(self, lanes: np.ndarray) -> list[Iterate]:
        """After `refit`. Each wants the entries that are near their bounds, and drops the rest."""
        origin, entries, splitting = self._origin, self._entries, self._splitting
        before = entries.pick(origin.gains)[:, 0]
        # An entry that sets its row's level comes with the row.
        leads = (before == 0) & entries.pick(origin.companions)[:, 0]
        further = np.flatnonzero(~entries.pick(self._common)[:, 0] & ~leads)
        slack = splitting.pressures(further, lanes) * np.sign(before[further, None])
        near = slack <= _KEPT_SLACK * abs(before[further, None])
        classes, rows = np.nonzero(self._entrants)

        def iterate(changes: np.ndarray, points: np.ndarray, kept: np.ndarray) -> Iterate:
            kept = further[kept]
            wanted = np.append(classes, entries.classes[kept]), np.append(rows, entries.rows[kept])
            return Iterate(entries, changes.astype(np.float32), points.astype(np.float32), wanted)

        return list(map(iterate, splitting.changes(lanes).T, splitting.points(lanes).T, near.T))

    def _gathered(self, starts: list[Iterate]) -> tuple[np.ndarray, np.ndarray]:
        """The iterates' changes and points on these entries. A spare last place takes the rest."""
        entries = self._entries
        changes = np.zeros((len(starts), len(entries.rows) + 1), np.float32)
        points, places = np.full_like(changes, np.nan), np.full(entries.members.shape, -1, np.int32)
        places[entries.classes, entries.rows] = np.arange(len(entries.rows))
        for lane, start in enumerate(starts):
            where = start.entries.pick(places)[:, 0]
            changes[lane, where], points[lane, where] = start.changes, start.points
        return changes[:, :-1].T.astype(float, order="C"), points[:, :-1].T

    def _gains(self, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`Origin.gains` after these changes, and how far the entries' scores fall."""
        origin, falls = self._origin, np.empty_like(changes)
        levels = np.full(self._products.shape, -np.inf)
        for column, rows, place in self._entries:
            falls[place] = origin.rows.span(rows, changes[place]).scores(rows, None)
            leading = origin.capped | origin.is_label[column, rows]
            gains = origin.gains[column, rows[leading], None] - falls[place][leading]
            levels[rows[leading]] = np.maximum(levels[rows[leading]], gains)
        return self._entries.pick(origin.gains) - falls - levels[self._entries.rows], falls

    def _scores(self, changes: np.ndarray) -> np.ndarray:
        falls = [column_dots(self._products[i], changes[place]) for _, i, place in self._entries]
        return (self._origin.scores[:, self._removed] - falls).T
