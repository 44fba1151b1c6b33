"""The inputs on which a loss is tried."""

from typing import Any, NamedTuple

import numpy as np

from jaxmc._inputs import namespace
from jaxmc._numerics.rounding import is_double


class Inputs(NamedTuple):
    """Rows of many sizes, with ties, zeros and missing rivals. The first has no rival."""

    violations: Any
    points: Any
    """For `prox` and `project`, with the same rivals."""
    steps: Any
    moves: Any
    """From -1 to 1, and 0 off the rivals."""
    moderate: Any
    """Whether the row's entries are small enough that no method may overflow."""
    untied: Any
    """Whether the row is moderate, and unlikely to lie on a kink."""


def draw(num_classes: int, dtype: np.dtype, masked: bool) -> Inputs:
    """The same inputs on every call."""
    # Fewer rows for many classes, so that the check stays quick.
    rng, rows = np.random.default_rng(0), int(np.clip(2**14 // num_classes, 64, 512))
    shape, column, digits = (rows, num_classes), (rows, 1), 6 if is_double(dtype) else 4
    index = np.arange(rows)[:, None]
    moderate, tied = index % 2 == 0, index % 8 < 2

    def values(least: float) -> np.ndarray:
        entries = rng.uniform(-2, 2, shape)
        # From a row with every margin violated to one with few or none.
        entries -= rng.choice([-2, 0, 0, 1, 2 - 8 / num_classes, 2], column)
        powers = np.where(
            moderate, rng.uniform(least, 0, column), rng.uniform(-digits, digits, column)
        )
        return np.where(
            tied, np.round(2 * entries) / 2 * 2 ** np.round(3 * powers), entries * 10**powers
        )

    rivals = np.arange(num_classes) != rng.integers(num_classes, size=column)
    if masked:
        rivals &= rng.random(shape) < rng.choice([1, 1, 1, 0.7, 2 / num_classes], column)
        rivals[0] = False
    numbers = (
        np.where(rivals, values(-0.5), -np.inf),
        np.where(rivals, values(-np.log10(num_classes)), -np.inf),
        10 ** (rng.uniform(-1, 1, rows) * np.where(moderate[:, 0], 1, digits / 2)),
        np.where(rivals, rng.uniform(-1, 1, shape), 0),
    )
    violations, points, steps, moves = (array.astype(dtype) for array in numbers)
    return Inputs(violations, points, steps, moves, moderate[:, 0], (moderate & ~tied)[:, 0])


def sample_costs(cost: Any, count: int) -> Any:
    """Rows of a problem's costs. Those with the least and the greatest get an eighth each."""
    xp = namespace(cost)
    cost, share = xp.asarray(cost), count // 8
    extremes = xp.stack([cost.min(1).argmin(), cost.max(1).argmax()]).repeat(share)
    spaced = np.linspace(0, len(cost) - 1, count - 2 * share).astype(int)
    return cost[xp.concatenate([spaced, extremes])]
