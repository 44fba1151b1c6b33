"""The refits of a chunk of removed rows, as changes of the entries that they share."""

from typing import NamedTuple

import numpy as np

from jaxmc.loo._ball import Ball
from jaxmc.loo._stages.hinge._entries import Entries, Origin
from jaxmc.loo._stages.hinge._host_rows import column_dots
from jaxmc.loo._stages.hinge._splitting import Blocks, split
from jaxmc.loo._stages.hinge._survey import Survey
from jaxmc.problems import Reading


class Iterate(NamedTuple):
    """What one lane needs in order to go on in another chunk."""

    entries: Entries
    changes: np.ndarray
    entrants: tuple[np.ndarray, ...]


class Lanes:
    """Starts from the full solution, or from an iterate for each row.

    A round is `advance`, `certify`, `keep`, and then `admit` or `iterates`.
    """

    def __init__(
        self, origin: Origin, blocks: Blocks, removed: np.ndarray, starts: list[Iterate]
    ) -> None:
        self._origin, self.removed = origin, removed
        wanted = np.zeros_like(origin.is_label)
        wanted[:, removed] = origin.shifts[:, removed] != 0
        for start in starts:
            wanted[start.entries.classes, start.entries.rows] = wanted[start.entrants] = True
        self._blocks = blocks.joined(origin, origin.completed(wanted))[0]
        entries = self._blocks.entries
        self._products = np.zeros((len(origin.labels), len(removed)))
        self._products[entries.owners] = origin.rows.gram(entries.owners, removed)
        self._changes = np.where(entries.rows[:, None] == removed, -entries.pick(origin.shifts), 0)
        self._shock = None
        if starts:
            places = np.zeros(wanted.shape, np.int32)
            places[entries.classes, entries.rows] = np.arange(len(entries.rows))
            for lane, start in enumerate(starts):
                self._changes[start.entries.pick(places)[:, 0], lane] = start.changes
            self._gains = Survey(origin, entries, removed, self._changes).gains
        else:
            self._shock = self._products[entries.rows] * origin.shifts[:, removed][entries.classes]
            gains = np.where(origin.is_label, 0, origin.violations)
            self._gains = entries.pick(gains - origin.capped * gains.max(0)) + self._shock

    def advance(self, steps: int, rough: bool) -> None:
        state = self._origin, self._blocks, self.removed, self._changes, self._gains
        self._changes, self._dual_changes = split(*state, steps, rough, self._shock)
        self._shock = None

    def scores(self) -> np.ndarray:
        """(lanes, c): those of each lane's own row."""
        entries = self._blocks.entries
        falls = [column_dots(self._products[i], self._changes[place]) for _, i, place in entries]
        return (self._origin.scores[:, self.removed] - falls).T

    def certify(self, dtype: np.dtype) -> Ball:
        """Each lane's ball, in a precision whose rounding it allows for."""
        survey = Survey(self._origin, self._blocks.entries, self.removed, self._changes)
        radius, distance, distance_error = survey.bounds(self._dual_changes)
        self._survey, self._gains, self._kept = survey, survey.gains, np.arange(len(radius))

        eps, tiny = float(np.finfo(dtype).eps), float(np.finfo(dtype).tiny)
        scores, reach = self.scores(), 2**0.5 * self._origin.rows.norms[self.removed]
        error = reach * radius + survey.errors[self.removed, self._kept]
        error, distance_error = (
            ((bound + 2 * eps * size) * (1 + 8 * eps) + 4 * tiny).astype(dtype)
            for bound, size in ((error, abs(scores).max(1)), (distance_error, distance))
        )
        reading = Reading(scores.astype(dtype), error, {})
        return Ball(reading, distance.astype(dtype), distance_error, np.zeros(len(error), bool))

    def keep(self, lanes: np.ndarray) -> None:
        """Drops the lanes that are false in this mask."""
        self.removed, self._kept = self.removed[lanes], self._kept[lanes]
        self._products, self._changes, self._gains = (
            values.compress(lanes, 1) for values in (self._products, self._changes, self._gains)
        )

    def admit(self) -> None:
        """Lets the entries move that the last certificate found to be near their bounds."""
        origin, old, survey = self._origin, self._blocks.entries, self._survey
        self._blocks, places = self._blocks.joined(origin, origin.completed(survey.entrants))
        entries = self._blocks.entries
        new = np.setdiff1d(entries.owners, old.owners)
        self._products[new] = origin.rows.gram(new, self.removed)
        changes, gains = np.zeros((2, len(entries.rows), len(self.removed)))
        changes[places], gains[places] = self._changes, self._gains
        for (column, rows, place), count in zip(entries, map(len, old.by_class), strict=True):
            if len(rows) > count:
                gains[place][count:] = survey.gains_at(column, rows[count:])[:, self._kept]
        self._changes, self._gains = changes, gains

    def iterates(self) -> list[Iterate]:
        entrants = np.nonzero(self._survey.entrants)
        return [Iterate(self._blocks.entries, lane.copy(), entrants) for lane in self._changes.T]
