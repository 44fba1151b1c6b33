"""Holding out folds, by setting their weights to zero."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxmc import _inputs, hessians
from jaxmc.loo._lanes import batch_entries
from jaxmc.problems import FlatProblem
from jaxmc.problems._promotion import promoted
from jaxmc.selection._grid import Point
from jaxmc.selection._path import Settings, examiner, follow
from jaxmc.selection._training import Training
from jaxmc.selection._verdict import Trial, Verdict


def assign_folds(folds: Any, seed: int, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each row's fold, from 0. A number of folds deals out each class in a random order."""
    if np.ndim(folds):
        names = _inputs.as_floats(_inputs.per_row(folds, "folds", len(labels)), "folds", float)
        _inputs.require(names % 1 == 0, "folds", "integers", names)
        assigned = np.unique(np.ravel(folds), return_inverse=True)[1]
        if len(np.unique(assigned[weights > 0])) < 2:
            raise ValueError("folds must put the rows that have weight into at least 2 folds")
        return assigned
    most = np.count_nonzero(weights)
    if not _inputs.is_integer(folds) or not 2 <= folds <= most:
        raise ValueError(
            f"folds must be an integer from 2 to the {most} rows that have weight, or each row's "
            f"fold, but got {folds!r}"
        )
    if not _inputs.is_integer(seed) or seed < 0:
        raise ValueError(f"seed must be a non-negative integer, but got {seed!r}")
    shuffle = np.random.default_rng(int(seed)).permutation(len(labels))
    assigned = np.empty(len(labels), int)
    assigned[np.lexsort((shuffle, labels, weights == 0))] = np.arange(len(labels)) % int(folds)
    return assigned


def cross_validate(
    training: Training,
    problem: FlatProblem,
    folds: np.ndarray,
    path: list[Point],
    settings: Settings,
    progress: Callable[[int, int], Any],
) -> Iterator[Trial]:
    """The trial of each point, in which each row is judged by the fit without its fold."""
    count, shape = folds.max() + 1, (len(path), len(folds))
    lanes = 1 if training.preprocessing.adaptive else _count_lanes(problem, count)
    pooled = Verdict(np.zeros(shape, int), np.zeros(shape), np.zeros(shape))
    shortfalls: list[str | None] = [None] * len(path)
    fits: list[dict[int, dict[str, Any]]] = [{} for _ in path]
    for first in range(0, count, lanes):
        # The last batch repeats a fold, to keep its shape.
        batch = np.minimum(first + np.arange(lanes), count - 1)
        held = folds == (batch[:, None] if lanes > 1 else first)
        weights = np.where(held, 0, training.weights)
        if training.preprocessing.adaptive:
            part = promoted(training.prepare(weights).problem)
        else:
            part = training.weighted(problem, weights)
        trials = follow(part, path, examiner(part), held & (training.weights > 0), settings)
        for index, trial in enumerate(trials):
            for column, judged in zip(pooled, trial.verdict, strict=True):
                column[index, np.nonzero(held)[-1]] = judged[held]
            shortfalls[index] = shortfalls[index] or trial.shortfall
            for fold, line in zip(batch.tolist(), trial.fits, strict=True):
                fits[index][fold] = {"fold": fold} | line
            progress(first * len(path) + (index + 1) * len(set(batch)), int(count) * len(path))
    for index, shortfall in enumerate(shortfalls):
        verdict = Verdict(*(column[index] for column in pooled))
        yield Trial(verdict, shortfall, list(fits[index].values()))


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
