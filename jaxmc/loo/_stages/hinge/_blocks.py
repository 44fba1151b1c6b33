"""The inverses of each class's matrix of cosines, on the entries that move."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from jaxmc.loo._lanes import on_threads
from jaxmc.loo._stages.hinge._entries import Entries, Origin

# The penalty, relative to a typical entry's squared distance from the span of its class's others.
_PENALTY = 0.7
_PROBE, _LEAST_PENALTY = 0.02, 0.08
_SAMPLED_CLASSES = 8
# All but an exact solve, which duplicate rows would rule out.
RIDGE = 3e-5


class Inverse(NamedTuple):
    """penalty·(K + penalty)⁻¹ for one class: `corner`, padded with zeros, plus edge·core·edgeᵀ.

    All chunks share the corner. The product adds the rows that only one of them has, which come
    last. The edge ends in an identity matrix, which is not stored.
    """

    corner: np.ndarray
    edge: np.ndarray
    core: np.ndarray

    @classmethod
    def of(cls, cosines: np.ndarray, penalty: float, dtype: DTypeLike) -> Self:
        corner = np.asarray(_inverted(cosines / penalty), dtype)
        return cls(corner, corner[:, :0], corner[:0, :0])

    def bordered(self, cosines: np.ndarray, penalty: float) -> Self:
        """The corner with further rows, given the cosines of all rows with those."""
        border, size = np.asarray(cosines / penalty, self.corner.dtype), len(self.corner)
        edge = -(self.corner @ border[:size])
        return type(self)(self.corner, edge, _inverted(border[size:] + border[:size].T @ edge))

    def apply(self, values: np.ndarray, out: np.ndarray) -> None:
        size = len(self.corner)
        np.matmul(self.corner, values[:size], out=out[:size])
        if len(self.core):
            np.matmul(self.core, self.edge.T @ values[:size] + values[size:], out=out[size:])
            out[:size] += self.edge @ out[size:]

    def without(self, rows: np.ndarray) -> Callable[[np.ndarray, Any, np.ndarray], None]:
        """`apply`, where some lanes each lack one of these rows. It takes those lanes second."""
        size, each = len(self.corner), np.arange(len(rows))
        columns = np.zeros((size + len(self.core), len(rows)), self.corner.dtype)
        inside = rows < size
        ends = np.zeros_like(columns[size:])
        ends[:, inside], ends[rows[~inside] - size, each[~inside]] = self.edge[rows[inside]].T, 1
        columns[size:] = self.core @ ends
        columns[:size] = self.edge @ columns[size:]
        columns[:size, inside] += self.corner[rows[inside]].T
        columns /= columns[rows, each]

        def apply(values: np.ndarray, lanes: Any, out: np.ndarray) -> None:
            self.apply(values, out)
            if len(rows):
                out[:, lanes] -= columns * out[rows, lanes]

        return apply


def _inverted(matrix: np.ndarray) -> np.ndarray:
    return np.linalg.inv(matrix + np.eye(len(matrix), dtype=matrix.dtype))


class Blocks(NamedTuple):
    """Entries, with each class's inverse at the penalty, and at `RIDGE` if repairs are wanted."""

    entries: Entries
    penalty: float
    inverses: list[Inverse]
    repairs: list[Inverse]

    @classmethod
    def of(cls, origin: Origin, entries: Entries, threads: int) -> Self:
        sample = entries.by_class[:: -(-len(entries.by_class) // _SAMPLED_CLASSES)]
        probes = _inverses(origin, sample, _PROBE, float, threads)
        ratios = np.concatenate([probe.corner.diagonal() for probe in probes])
        penalty = max(_PENALTY * _PROBE / float(np.median(np.append(ratios, 1))), _LEAST_PENALTY)
        inverses = _inverses(origin, entries.by_class, penalty, np.float32, threads)
        return cls(entries, penalty, inverses, [])

    def with_repairs(self, origin: Origin, threads: int) -> Self:
        return self._replace(
            repairs=_inverses(origin, self.entries.by_class, RIDGE, float, threads)
        )

    def steps(self, effort: float) -> int:
        """Steps that gain about as much whatever the penalty, which tells the conditioning."""
        return int(np.ceil(effort / self.penalty**0.5))

    def joined(self, origin: Origin, members: np.ndarray) -> Self:
        """With further entries."""
        entries = self.entries.joined(members)
        inverses, repairs = list(self.inverses), list(self.repairs)
        for column, rows, _ in entries:
            if len(new := rows[len(inverses[column].corner) :]):
                cosines = _cosines(origin, rows, new)
                inverses[column] = inverses[column].bordered(cosines, self.penalty)
                if repairs:
                    repairs[column] = repairs[column].bordered(cosines, RIDGE)
        return type(self)(entries, self.penalty, inverses, repairs)


def _inverses(
    origin: Origin, by_class: list[np.ndarray], penalty: float, dtype: DTypeLike, threads: int
) -> list[Inverse]:
    def inverse(rows: np.ndarray) -> Inverse:
        return Inverse.of(_cosines(origin, rows, rows), penalty, dtype)

    return list(on_threads(inverse, by_class, threads))


def _cosines(origin: Origin, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    norms = origin.rows.norms
    return origin.rows.gram(rows, others) / norms[rows, None] / norms[others]
