"""Holding out folds, by setting their weights to zero."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxmc import hessians
from jaxmc.loo._lanes import batch_entries
from jaxmc.problems import FlatProblem
from jaxmc.problems._promotion import promoted
from jaxmc.selection._checkpoints import Checkpoints
from jaxmc.selection._grid import Point
from jaxmc.selection._path import Settings, examiner, follow
from jaxmc.selection._splits import Splits
from jaxmc.selection._training import Training
from jaxmc.selection._verdict import Trial


def cross_validate(
    training: Training,
    problem: FlatProblem,
    weights: np.ndarray,
    splits: Splits,
    path: list[Point],
    settings: Settings,
    progress: Callable[[int, int], Any],
    checkpoints: Checkpoints,
) -> Iterator[Trial]:
    """The trial of each point, in which each held-out row is judged by the fit of its fold."""
    count = len(splits.trained)
    lanes = 1 if training.preprocessing.adaptive else _count_lanes(problem, count)
    parts: list[list[Trial]] = [[] for _ in path]
    for first in range(0, count, lanes):
        # The last batch repeats a fold, to keep its shape.
        batch = np.minimum(first + np.arange(lanes), count - 1)
        size, own = len(set(batch)), np.isin(splits.folds, batch)
        held = splits.folds[own] - first, splits.rows[own]
        kept = np.array([splits.weights(fold, weights) for fold in batch])
        if lanes == 1:
            kept, held = kept[0], held[1:]  # type: ignore[assignment]
        if training.preprocessing.adaptive:
            part = promoted(training.prepare(kept).problem)
        else:
            part = training.weighted(problem, kept)
        saved = checkpoints.within(batch)
        trials = follow(part, path, examiner(part), held, weights, settings, saved)
        for index, trial in enumerate(trials):
            lines = [{"fold": first + lane} | line for lane, line in enumerate(trial.fits[:size])]
            parts[index].append(Trial(trial.verdict, trial.shortfall, lines))
            progress(first * len(path) + (index + 1) * size, count * len(path))
    return (pooled(trials, splits.folds // lanes) for trials in parts)


def pooled(trials: list[Trial], owners: np.ndarray) -> Trial:
    """One trial from several. `owners` says which of them judged each row."""
    order = np.argsort(np.argsort(owners, kind="stable"))
    verdict = jax.tree.map(lambda *each: np.concatenate(each)[order], *(t.verdict for t in trials))
    shortfall = next((trial.shortfall for trial in trials if trial.shortfall), None)
    return Trial(verdict, shortfall, [line for trial in trials for line in trial.fits])


def _count_lanes(problem: FlatProblem, folds: int) -> int:
    """The folds to vmap at once, in batches of even size.

    Lanes wait for the slowest, and take both sides of every branch. On a CPU that pays only
    while the operations of a single fit are too small to be efficient.
    """
    width, classes = problem.features.width, problem.num_classes
    matrix = hessians.solving_entries(problem)
    entries = 16 * (problem.num_rows + width) * classes + 4 * matrix
    fitting = max(batch_entries(problem, 2**21) // entries, 1)
    return int(-(-folds // -(-folds // fitting)))
