"""A hinge on dense rows, by the augmented Lagrangian of `solvers.Newton`, from a close start.

It runs on the host, where a step's shapes can follow the solution. Most rows have their dual at a
vertex of its set and stay there, so a step projects only those that it could move, and factorises
a matrix of the order of the free duals. It only proposes.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

# The first gain, over the rows' mean stiffness. A faster growth costs more steps than it spares.
_FIRST_GAIN, _GROWTH = 32.0, 2.5
# A subproblem ends once its squared gradient is below this multiple of the progress that it made.
_LOOSENESS = 4.0
_SEARCH_STEPS = 12
MAX_ORDER = 2048
"""Of a step's matrix."""


class Hinge(NamedTuple):
    """A problem in float64."""

    x: np.ndarray
    labels: np.ndarray
    margins: np.ndarray
    """(n, c): the violations of zero scores, which are -inf off the rivals."""
    capped: bool
    """For the max hinge. Its label then has a margin of 0, and a dual that brings the sum to 1."""

    def violations(self, params: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.margins[rows] + self.relative(self.x[rows] @ params, rows)

    def relative(self, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return scores - scores[np.arange(len(rows)), self.labels[rows], None]

    def combine(self, duals: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """V, of duals that have been multiplied by their rows' costs."""
        alphas = -duals
        alphas[np.arange(len(rows)), self.labels[rows]] += duals.sum(1)
        return self.x[rows].T @ alphas

    def project(self, points: np.ndarray) -> np.ndarray:
        if not self.capped:
            return points.clip(0, 1)
        sums = np.cumsum(np.sort(points)[:, ::-1], 1)
        levels = ((sums - 1) / np.arange(1, points.shape[1] + 1)).max(1, keepdims=True)
        return np.maximum(points - levels, 0)

    def slack(self, points: np.ndarray) -> np.ndarray:
        """How far any difference of a point's entries may move, before it leaves its vertex."""
        if not self.capped:
            return np.maximum(-points, points - 1).min(1)
        ranked = np.sort(points)
        return ranked[:, -1] - ranked[:, -2] - 1

    def directions(self, duals: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows and (c,) vectors b, so that a row's sum of b·bᵀ is its curvature in the scores."""
        classes = np.arange(duals.shape[1])
        if not self.capped:
            owners, free = np.nonzero((duals > 0) & (duals < 1))
            own = classes == self.labels[rows[owners], None]
            return rows[owners], (classes == free[:, None]) - own.astype(float)
        # Helmert's basis of the vectors on the dual's support that sum to zero.
        support = duals > 0
        owners, free = np.nonzero(support & (support.cumsum(1) > 1))
        earlier = support[owners] & (classes < free[:, None])
        counts = earlier.sum(1, keepdims=True)
        vectors = earlier - counts * (classes == free[:, None])
        return rows[owners], vectors / np.sqrt(counts * (counts + 1))


class Multipliers:
    """One fit. It has `stalled` once a further step would be too large, or lost in rounding."""

    def __init__(self, hinge: Hinge, costs: np.ndarray, params: np.ndarray, dual: np.ndarray):
        self._hinge, self._costs, self._rows = hinge, costs, np.flatnonzero(costs)
        self.params, self.dual = params.astype(float), dual.astype(float)
        if hinge.capped:
            self.dual[np.arange(len(dual)), hinge.labels] = np.maximum(1 - dual.sum(1), 0)
        self.steps, self.stalled = 0, not len(self._rows)
        self._slack = np.full(len(costs), np.inf)
        self._gradient = self._residual()
        stiffness = costs * np.einsum("id,id->i", hinge.x, hinge.x)
        self._gain = _FIRST_GAIN / max(stiffness.mean(), 1e-3)
        self._most_gain = 1e9 / max(stiffness.max(), 1e-3)

    def solve(self, radius: float, max_steps: int) -> None:
        """Goes on until a certificate should give that radius."""
        while not self.stalled and self.steps < max_steps and self.radius() > radius:
            self._minimise(max_steps)
            self._gain *= _GROWTH
            self.stalled = self.stalled or self._gain > self._most_gain

    def radius(self) -> float:
        """About that of a certificate."""
        hinge, rows = self._hinge, self._rows
        violations = hinge.violations(self.params, rows)
        losses = violations.max(1) if hinge.capped else violations.clip(0).sum(1)
        gains = (self.dual[rows] * np.where(self.dual[rows] > 0, violations, 0)).sum(1)
        return np.sqrt(abs(self._costs[rows] @ (losses - gains)) + (self._gradient**2).sum() / 4)

    def _residual(self) -> np.ndarray:
        rows = self._rows
        return self.params - self._hinge.combine(self._costs[rows, None] * self.dual[rows], rows)

    def _minimise(self, max_steps: int) -> None:
        """Newton's method, on the subproblem that is anchored at the present dual."""
        hinge, rows, costs, anchor = self._hinge, self._rows, self._costs, self.dual.copy()
        points = anchor[rows] + self._gain * hinge.violations(self.params, rows)
        self._slack[rows], self.dual[rows] = hinge.slack(points), hinge.project(points)
        self._gradient = self._residual()
        moved = ((self.dual - anchor) ** 2).sum(1)
        while self.steps < max_steps:
            self.steps += 1
            if (direction := self._direction()) is None:
                self.stalled = True
                return
            rows = self._step(direction, anchor)
            moved[rows] = ((self.dual[rows] - anchor[rows]) ** 2).sum(1)
            floor = 1e-26 * (self.params**2).sum() * self._gain
            if (self._gradient**2).sum() <= max(_LOOSENESS * costs @ moved / self._gain, floor):
                return

    def _direction(self) -> np.ndarray | None:
        curved = np.flatnonzero(self._slack < 0)
        rows, vectors = self._hinge.directions(self.dual[curved], curved)
        gradient, x = self._gradient, self._hinge.x[rows]
        vectors *= np.sqrt(self._gain * self._costs[rows, None])
        if min(len(rows), gradient.size) > MAX_ORDER or not np.isfinite(gradient).all():
            return None
        try:
            if len(rows) <= gradient.size:
                # Woodbury's formula.
                right = ((x @ gradient) * vectors).sum(1)
                amounts = _solve_plus_identity((x @ x.T) * (vectors @ vectors.T), right)
                return x.T @ (amounts[:, None] * vectors) - gradient
            matrix = np.concatenate([_block_row(x, vectors, j) for j in range(vectors.shape[1])])
            return -_solve_plus_identity(matrix, gradient.T.ravel()).reshape(gradient.T.shape).T
        except np.linalg.LinAlgError:
            return None

    def _step(self, direction: np.ndarray, anchor: np.ndarray) -> np.ndarray:
        """Nearly minimises along the direction, by regula falsi. Returns the rows that may move."""
        hinge, gain = self._hinge, self._gain
        scores = direction.T @ hinge.x.T
        reach = gain * (scores.max(0) - scores.min(0))
        rows = np.flatnonzero(self._slack <= reach)
        change, costs = hinge.relative(scores.T[rows], rows), self._costs[rows, None]
        first, old = anchor[rows] + gain * hinge.violations(self.params, rows), self.dual[rows]
        descent, square = -np.vdot(self._gradient, direction), np.vdot(direction, direction)
        length, low, high = 1.0, [0.0, -descent], [1.0, 0.0]
        for trial in range(_SEARCH_STEPS):
            if trial:
                length = low[0] + (high[0] - low[0]) * low[1] / (low[1] - high[1])
            points = first + length * gain * change
            new = hinge.project(points)
            slope = length * square + np.vdot(costs * (new - old), change) - descent
            enough = not trial or slope >= -0.2 * descent
            if not descent > 0 or (enough and slope <= 0.1 * descent):
                break
            near, far = (low, high) if slope < 0 else (high, low)
            near[:], far[1] = (length, slope), far[1] / (2 if trial else 1)
        self.params = self.params + length * direction
        self._gradient += length * direction - hinge.combine(costs * (new - old), rows)
        self._slack -= length * reach
        self._slack[rows], self.dual[rows] = hinge.slack(points), new
        return rows


def _block_row(x: np.ndarray, vectors: np.ndarray, column: int) -> np.ndarray:
    """That class's (d, c·d) part of Σ (b ⊗ x)(b ⊗ x)ᵀ, of which few terms have any."""
    terms = np.flatnonzero(vectors[:, column])
    x, vectors = x[terms], vectors[terms]
    products = (vectors[:, :, None] * x[:, None]).reshape(len(x), vectors.shape[1] * x.shape[1])
    return (vectors[:, column] * x.T) @ products


def _solve_plus_identity(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    if not len(right):
        return right
    matrix[np.diag_indices(len(matrix))] += 1
    factor = scipy.linalg.cho_factor(matrix.T, overwrite_a=True, check_finite=False)
    return scipy.linalg.cho_solve(factor, right, check_finite=False)
