"""The certificate of a refit that is a change of some entries, for many removed rows at once.

It computes only the scores that could matter. docs/certificates.md has the proof.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxmc.loo._stages.hinge._entries import Entries, Origin
from jaxmc.loo._stages.hinge._host_rows import TINY, column_dots, roundings

# An entry joins the moving ones once it has lost all but this share of its slack.
_NEAR = 0.25
_FEW = 8


class Bounds(NamedTuple):
    """For each lane."""

    center: np.ndarray
    """Changes of the entries, which give the parameters at the centre of a ball."""
    radius: np.ndarray
    """That ball holds the exact solution without the lane's row."""
    rounding: np.ndarray
    """A bound on the error of a computed difference of that row's scores at the centre."""
    distance: np.ndarray
    """‖Δ‖."""
    distance_error: np.ndarray


class _Lengths(NamedTuple):
    """Of each class's span, as (c, lanes)."""

    short: np.ndarray
    long: np.ndarray
    """Bounds on its length from below and from above."""
    sizes: np.ndarray
    total: np.ndarray
    """For each lane, the sum of the magnitudes of all coefficients."""


class Survey:
    """The rows' terms of the gap at W + Δ.

    Attributes:
        entrants: a (c, n) mask of other entries that should move too.
    """

    def __init__(
        self, origin: Origin, entries: Entries, removed: np.ndarray, changes: np.ndarray
    ) -> None:
        self._origin, self._entries, self._removed = origin, entries, removed
        self._changes = changes
        self._spans = [origin.rows.span(rows, changes[place]) for _, rows, place in entries]
        squares = [span.squares for span in self._spans]
        self._lengths = _lengths(origin, entries, changes, squares)
        # A violation's error has a part for its row and label, and a part for its class.
        sizes, norms = self._lengths.sizes, origin.rows.norms[:, None]
        self._class_errors = 1.5 * (origin.rows.error + _sum_error(entries)) * sizes
        self._row_errors = self._least_errors(np.s_[:, None], sizes, self._lengths.total)
        self._row_errors += norms * self._class_errors[origin.labels]

        # The spans are of the changes, so scores fall by them.
        self._label_falls = np.empty_like(self._row_errors)
        for span, members in zip(self._spans, origin.is_label, strict=True):
            rows = np.flatnonzero(members)
            self._label_falls[rows] = span.scores(rows, None)

        self.entrants = np.zeros_like(entries.members)
        self._losses = np.zeros_like(self._row_errors)
        self._lowest = np.zeros_like(changes)
        self._held_pairing = np.zeros(len(removed))
        for column, moving, place in entries:
            self._add_class(column, moving, place)
        # A further entry adds to its row's loss only what its violation has above this.
        self._levels = self._losses if origin.capped else np.zeros_like(self._losses)

    def bounds(self, dual_changes: np.ndarray) -> Bounds:
        """With the feasible dual nearest to these changes. This completes `entrants`."""
        origin, own = self._origin, (self._removed, np.arange(len(self._removed)))
        masses, moves, slip = _feasible(origin, self._entries, self._removed, dual_changes)
        mismatch = np.subtract(self._changes, moves, out=moves)
        squares = [self._spans[j].other_squares(mismatch[place]) for j, _, place in self._entries]
        apart = _lengths(origin, self._entries, mismatch, squares)
        drift = (origin.residual + slip) / 2
        half = drift + np.linalg.norm(apart.long, axis=0) / 2

        losses = self._losses.copy()
        losses[own] = 0
        loss = sum(origin.high_costs[members] @ losses[members] for members in origin.is_label)
        pairing = self._held_pairing.copy()
        for _, _, place in self._entries:
            pairing += column_dots(masses[place], self._lowest[place])
        # Those two nearly cancel. Summing them by class keeps their errors small.
        terms = (self._entries.members | origin.is_label | (origin.shifts > 0)).sum(1).max()
        gap = (
            loss
            - pairing
            + roundings(terms + 4 * len(origin.shifts) + 16) * (3 * loss + abs(pairing))
        )
        unit = roundings(origin.shifts.shape[1] + 4 * len(origin.shifts) + 16)
        gap += (1 + unit) * self._look_outside(own) + _flushed(origin)
        radius = np.sqrt(gap + half**2)
        lengths = self._lengths
        short, long = (np.linalg.norm(a, axis=0) for a in (lengths.short, lengths.long))
        error = (1 + unit) ** 2 * (radius + half + origin.radius + (long - short) + 2 * unit * long)

        center = np.subtract(self._changes, np.divide(mismatch, 2, out=mismatch), out=mismatch)
        sizes, total = lengths.sizes + apart.sizes, lengths.total + apart.total
        drift += roundings(2) * sizes.sum(0) + TINY * origin.rows.norms[self._entries.rows].sum()
        relative = 3 * (origin.rows.error + _sum_error(self._entries)) * sizes.max(0)
        rounding = self._least_errors(self._removed, sizes, total)
        rounding += origin.rows.norms[self._removed] * relative
        return Bounds(center, (1 + unit) * (radius + drift), rounding, long, error)

    def _least_errors(self, rows: Any, sizes: np.ndarray, total: np.ndarray) -> np.ndarray:
        """Those of some rows' violations, apart from the spans' own, for changes with at most
        these sizes and this total."""
        origin, size = self._origin, sizes.max(0)
        flushed = _flushed(origin) * (1 + size + total)
        relative = roundings(16) * size + flushed
        return origin.rows.norms[rows] * relative + flushed + origin.errors[rows]

    def _violations(self, column: int, rows: np.ndarray) -> np.ndarray:
        violations = self._label_falls[rows] - self._spans[column].scores(rows, None)
        violations += self._origin.violations[column, rows, None]
        return violations

    def _add_class(self, column: int, moving: np.ndarray, place: slice) -> None:
        """Takes in the rivals that move, and then those that stay but hold mass."""
        origin = self._origin
        rivals = np.flatnonzero(origin.labels[moving] != column)
        held = np.flatnonzero((origin.shifts[column] > 0) & ~self._entries.members[column])
        rows, count = np.concatenate([moving[rivals], held]), len(rivals)
        violations, errors = self._violations(column, rows), self._row_errors[rows]
        errors += origin.rows.norms[rows, None] * self._class_errors[column]
        least = violations[count:].min(1)
        self.entrants[column, held] = least <= _NEAR * origin.violations[column, held]

        combine = np.maximum if origin.capped else np.add
        self._losses[rows] = combine(self._losses[rows], np.maximum(violations + errors, 0))
        violations -= errors
        self._lowest[place][rivals] = violations[:count]
        masses = origin.shifts[column, held, None] * (held[:, None] != self._removed)
        self._held_pairing += column_dots(masses, violations[count:])

    def _look_outside(self, own: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """What all other entries add to each lane's loss."""
        origin, norms = self._origin, self._origin.rows.norms
        ceilings = self._levels - self._label_falls - self._row_errors
        ceilings[own] = np.inf
        known = self._entries.members | (origin.shifts > 0)
        # A lane that is not finite proves nothing, and must hide no entry from the others.
        rooms = np.where(known, np.inf, np.fmin.reduce(ceilings, 1) - origin.violations)
        levels = np.maximum(origin.violations.max(0), 0) * origin.capped
        added = np.zeros(len(self._removed))
        for column, lengths in enumerate(np.nan_to_num(self._lengths.long)):
            # Most lanes move a class little, so rows with more room need only the first few.
            order, done = np.argsort(-lengths), np.zeros(len(norms), bool)
            for first, last in ((_FEW, None), (0, _FEW)):
                if first >= len(order):
                    continue
                near = rooms[column] < norms * lengths[order[first]]
                rows, lanes, done = np.flatnonzero(near & ~done), order[:last], near
                if not len(rows):
                    continue
                violations = origin.violations[column, rows]
                limits = self._spans[column].scores(rows, lanes) + ceilings[rows].take(lanes, 1)
                limits -= norms[rows, None] * self._class_errors[column, lanes]
                close = ~(limits.min(1) - violations > _NEAR * abs(levels[rows] - violations))
                excess = np.maximum(violations[close, None] - limits[close], 0)
                added[lanes] += origin.high_costs[rows[close]] @ excess
                self.entrants[column, rows[close]] = True
        return added


def _sum_error(entries: Entries) -> float:
    return roundings(max(map(len, entries.by_class)))


def _flushed(origin: Origin) -> float:
    """More than all the terms of any sum here could lose to underflow."""
    return TINY * (origin.shifts.size + origin.rows.square_error / roundings(1)) ** 2


def _feasible(
    origin: Origin,
    entries: Entries,
    removed: np.ndarray,
    dual_changes: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Exactly feasible masses; the changes of the shifts that lead to them; and a bound on what
    the rounding of those changes does to V."""
    labels = np.flatnonzero(entries.pick(origin.is_label))
    shifts = entries.pick(origin.shifts)
    masses = shifts + dual_changes
    np.clip(masses, 0, origin.low_costs[entries.rows, None], out=masses)
    masses[labels] = masses[entries.of_rows(removed)] = 0
    if origin.capped:
        factors = origin.shrinkage(entries.row_sums(masses), origin.low_costs[entries.owners, None])
        for _, _, place in entries:
            masses[place] *= factors[entries.slots[place]]
    moves = masses - shifts
    moves[labels] = 0
    size = sum(origin.rows.norms[rows] @ abs(moves[place]) for _, rows, place in entries)
    slip = 2 * roundings(len(origin.shifts) + 4) * np.asarray(size)
    moves[labels] = -entries.row_sums(moves)[entries.slots[labels]]
    return masses, moves, slip


def _lengths(
    origin: Origin, entries: Entries, coefficients: np.ndarray, squares: list[np.ndarray]
) -> _Lengths:
    rows, sizes, totals = origin.rows, np.empty(np.shape(squares)), np.zeros(len(squares[0]))
    for column, members, place in entries:
        magnitudes = abs(coefficients[place])
        sizes[column], totals = rows.norms[members] @ magnitudes, totals + magnitudes.sum(0)
    relative = 4 * (max(rows.error, rows.square_error) + _sum_error(entries))
    error = relative * sizes**2 + _flushed(origin) * (1 + totals) ** 2
    return _Lengths(
        np.sqrt(np.maximum(squares - error, 0)), np.sqrt(squares + error), sizes, totals
    )
