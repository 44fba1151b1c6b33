"""The fits without each training row: first by the screens, and then by the engine's refits."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax import Array

from jaxmc._new_rows._screens import Scores, Screens
from jaxmc._numerics.rounding import is_double
from jaxmc.loo._driver import checked_seconds, polish
from jaxmc.loo._lanes import count_threads, in_chunks, on_cpu
from jaxmc.loo._removals import Balls, Reader, Removals
from jaxmc.loo._settling import solve_removals
from jaxmc.loo._stages.sets._descent import set_ups_from
from jaxmc.problems import FlatProblem
from jaxmc.solvers import Solution

# The scores in one chunk of a screen, on a CPU and elsewhere.
_CHUNK_SCORES = 2**19, 2**24
# The most refits that one call reads, and the most of their parameters.
_READ, _READ_ENTRIES = 16, 2**20
# The full fit's scores are polished to a tenth of these. A hinge gains its last digits slowly.
_SMOOTH_TOL, _HINGE_TOL = 1e-3, 1e-2


class Fits:
    """Polishes the full solution, and runs a client's kernels over the removals, a chunk at a time.

    Attributes:
        screens: what those kernels share.
    """

    def __init__(
        self, problem: FlatProblem, new: FlatProblem, solution: Solution | None, max_seconds: Any
    ) -> None:
        if not isinstance(solution, Solution | None):
            raise ValueError(f"solution must come from solve, but got a {type(solution).__name__}")
        self.problem, self.new, self._solution = problem, new, solution
        self._deadline = time.monotonic() + checked_seconds(max_seconds)
        tol = _SMOOTH_TOL if problem.loss.smooth else _HINGE_TOL
        self.polish(tol if is_double(problem.dtype) else None)

    def polish(self, score_tol: float | None) -> None:
        """Brings the training rows' scores under the full fit to a tenth of this tolerance."""
        self._solution, full = polish(self.problem, self._solution, score_tol, None, None)
        self.screens = Screens.of(self.problem, self.new, full)
        metric = self.screens.metric
        self._set_ups = {} if metric is None else set_ups_from(self.problem, metric.inverse)

    @property
    def timed_out(self) -> bool:
        return time.monotonic() >= self._deadline

    def screen(self, kernel: Callable[[np.ndarray], Any]) -> Iterator[tuple[np.ndarray, Any]]:
        """Each chunk of training rows, with the results of `kernel` on them."""
        problem, rows = self.problem, np.arange(self.problem.num_rows)
        size = _CHUNK_SCORES[not on_cpu(problem)] // int(np.prod(self.new.dual_shape))
        size = min(max(size, 16), 256 if on_cpu(problem) else 2048, len(rows))
        return in_chunks(lambda chunk, _: kernel(chunk), rows, size, count_threads(problem))

    def refit(
        self,
        rows: np.ndarray,
        kernel: Callable[[np.ndarray, np.ndarray, np.ndarray, int], Any],
        keep: Callable[[np.ndarray, np.ndarray, Any], None],
        wanted: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        """Refits without each of these rows, in about this order, until `wanted(rows)` is an
        infinite radius. `kernel(rows, centers, radii, count)` reads a padded chunk of balls, and
        `keep(rows, radii, results)` gets what it found."""
        size = int(np.clip(_READ_ENTRIES // self.screens.full.params.size, 1, _READ))

        class Client(Reader):
            screens = False

            def read(self, index: np.ndarray, balls: Balls) -> None:
                for start in range(0, len(index), size):
                    count = min(size, len(index) - start)
                    padded = start + np.minimum(np.arange(size), count - 1)
                    chunk, radii = rows[index[padded]].astype(np.int32), balls.radii[padded]
                    results = kernel(chunk, balls.centers[padded], radii, count)
                    results = [np.asarray(result)[:count] for result in results]
                    keep(chunk[:count], radii[:count], results)

            def wanted(self, index: np.ndarray) -> np.ndarray:
                return wanted(rows[index])

        if len(rows) and not self.timed_out:
            options: Any = {"deadline": self._deadline, "set_ups": self._set_ups}
            solve_removals(
                self.problem, self.screens.full, Removals.one_each(rows), Client(), **options
            )

    def shortfall(self) -> str:
        """Why refits may have ended short of what was wanted, and the remedy."""
        if self.timed_out:
            return "max_seconds ran out"
        if is_double(self.problem.dtype):
            return "the refits reached the rounding floor or their limit of steps"
        remedy = 'use float64, or jax.config.update("jax_enable_x64", True)'
        return f"float32 proves no more: {remedy}"


def in_ball(new: FlatProblem, center: Array, radius: Array) -> Scores:
    """The new rows' scores for all parameters within `radius` of `center`."""
    return Scores.of(new, new.features.bounded_scores(center), radius * new.reach)
