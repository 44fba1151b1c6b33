"""Hinge refits and estimates on the entries that are near to moving, a class at a time.

The lanes of a chunk share their entries, which grow by those that any of them needs. All of this
runs on the host, where each class's matrix can have its own size without a compilation.
"""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from jaxmc.loo._ball import Ball
from jaxmc.loo._lanes import CHUNK, count_threads
from jaxmc.loo._questions import Questions
from jaxmc.loo._stages._base import Pass, Run, Stage
from jaxmc.loo._stages.hinge._entries import Entries, Origin
from jaxmc.loo._stages.hinge._lanes import Iterate, Lanes
from jaxmc.loo._stages.hinge._pivoting import can_pivot
from jaxmc.loo._stages.hinge._splitting import Blocks
from jaxmc.losses import MaxHinge, SumHinge
from jaxmc.problems import Certificate, FlatProblem, Reading

_ENTRIES_PER_FREE_PAIR = 1.25
_FURTHER_ENTRIES = 256
# The blocks may hold this many numbers, or as many as the data.
MAX_NUMBERS = 1.5e8
_KEPT_NUMBERS = 2**26
# Small blocks get more steps for an estimate, up to this many multiplications for each row.
_ESTIMATE_WORK, _MOST_ESTIMATE_STEPS = 2 * 10**7, 100
# The efforts, for `Blocks.steps`, of an estimate and of each pass's rounds.
_ESTIMATE_EFFORT = 2
_EFFORTS = [(3, 7), (14,), (28,), *[(56,)] * 12]
# After this many passes, a row goes to the next stage unless a pass shrinks its ball to this share.
_PATIENCE, _PROGRESS = 3, 0.95


class _Shared:
    """What both stages use."""

    def __init__(self, problem: FlatProblem, full: Certificate) -> None:
        self.origin = Origin(problem, full)
        self.entries = Entries.of(self.origin.nearest(_ENTRIES_PER_FREE_PAIR, _FURTHER_ENTRIES))
        self.numbers = sum(len(rows) ** 2 for rows in self.entries.by_class)
        self.fits = self.numbers <= max(MAX_NUMBERS, self.origin.rows.stored)

    @functools.cached_property
    def blocks(self) -> Blocks:
        return Blocks.of(self.origin, self.entries)


def blocks_fit(run: Run) -> bool:
    """Whether this is a hinge with a block for each class, and there is room for their matrices."""
    if not run.is_plain(SumHinge, MaxHinge) or run.problem.features.joint:
        return False
    return run.shared(_Shared).fits


def _by_class(run: Run, index: np.ndarray) -> np.ndarray:
    """Rows of one class disturb the same entries, so their lanes have most in common."""
    labels = run.shared(_Shared).origin.labels[run.questions.scored[index]]
    return index if run.ledger.hurried else index[np.argsort(labels, kind="stable")]


class ClassEstimate(Stage):
    """A few steps, with no look at the other entries."""

    name = "class_estimate"
    refits = False
    guesses = True

    def applies(self, run: Run) -> bool:
        return run.options.estimates and blocks_fit(run)

    def passes(self, run: Run) -> Iterator[Pass]:
        shared, pending = run.shared(_Shared), run.ledger.pending()
        origin, blocks = shared.origin, shared.blocks
        affordable = min(_ESTIMATE_WORK // (shared.numbers + 1), _MOST_ESTIMATE_STEPS)
        steps = max(blocks.steps(_ESTIMATE_EFFORT), affordable)

        @np.errstate(all="ignore")
        def kernel(chunk: Questions, count: int) -> Ball:
            lanes = Lanes(origin, blocks, chunk.scored[:count], [])
            lanes.advance(steps, rough=True)
            unknown = np.full(count, np.inf, run.problem.dtype)
            reading = Reading(lanes.scores().astype(unknown.dtype), unknown, {})
            return Ball(reading, np.zeros_like(unknown), unknown, unknown < 0)

        # The removal of a row without mass changes nothing.
        pending = pending[origin.shifts.any(0)[run.questions.scored[pending]]]
        yield Pass(kernel, _by_class(run, pending), CHUNK, count_threads(run.problem))


class ClassRefit(Stage):
    name = "class_refit"

    def applies(self, run: Run) -> bool:
        """Where pivoting does not, and the error of a product is known."""
        if not (run.options.max_steps > 0 and blocks_fit(run)) or can_pivot(run):
            return False
        return bool(np.isfinite(run.shared(_Shared).origin.rows.error))

    def passes(self, run: Run) -> Iterator[Pass]:
        # Going by parts bounds the iterates that are kept between passes.
        pending = _by_class(run, run.ledger.pending())
        part = max(_KEPT_NUMBERS // max(len(run.shared(_Shared).entries.rows), 1), 4 * CHUNK)
        for first in range(0, len(pending), part):
            yield from _finish(run, pending[first : first + part])


def _finish(run: Run, index: np.ndarray) -> Iterator[Pass]:
    """Each pass gives its rows a few rounds. Those that it leaves open share the next one's chunks,
    for as long as their balls shrink."""
    shared, threads = run.shared(_Shared), count_threads(run.problem)
    blocks, left = shared.blocks, int(run.options.max_steps)
    iterates: dict[int, Iterate] = {}

    def kernel(rounds: list[int], chunk: Questions, count: int) -> Ball:
        removed = chunk.scored[:count]
        starts = [iterates.pop(row) for row in removed if row in iterates]
        with np.errstate(all="ignore"):
            lanes = Lanes(shared.origin, blocks, removed, starts)
            ball = _refit(run, lanes, rounds, rough=not starts)
        iterates.update(zip(lanes.removed, lanes.iterates(), strict=True))
        return ball

    for number, efforts in enumerate(_EFFORTS):
        totals = np.minimum(np.cumsum([0, *map(blocks.steps, efforts)]), left)
        rounds, left = [steps for steps in np.diff(totals) if steps], left - totals[-1]
        if not (rounds and len(index)):
            return
        chunks = threads * -(-len(index) // (threads * CHUNK))
        before = run.ledger.balls(index).reading.score_error
        yield Pass(functools.partial(kernel, rounds), index, -(-len(index) // chunks), threads)
        shrank = run.ledger.balls(index).reading.score_error < _PROGRESS * before
        going = run.ledger.is_open[index] & (shrank | (number < _PATIENCE))
        index = index[going & np.isin(run.questions.scored[index], list(iterates))]


def _refit(run: Run, lanes: Lanes, rounds: list[int], rough: bool) -> Ball:
    """Each lane's last ball. It leaves the lanes that need more."""
    places, balls = np.arange(len(lanes.removed)), None
    for number, steps in enumerate(rounds):
        if number:
            lanes.admit()
        lanes.advance(steps, rough)
        ball = lanes.certify(run.problem.dtype)
        balls = ball if balls is None else balls
        for old, new in zip(jax.tree.leaves(balls), jax.tree.leaves(ball), strict=True):
            old[places] = new
        error = ball.reading.score_error
        certified = run.problem.is_certified(lanes.removed, ball.reading, np)
        going = np.isfinite(error) & ~(certified & (error <= run.options.score_tol))
        lanes.keep(going)
        if not len(places := places[going]):
            break
    assert balls is not None
    return balls
