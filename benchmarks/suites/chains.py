"""Label sequences: maximum entropy against CRFsuite, and both losses against single tokens."""

import functools
import itertools
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.special

import jaxmc
from benchmarks import memory, ours
from benchmarks.datasets import Data
from benchmarks.table import Row
from benchmarks.timing import Effort, Timed, in_turns, later_calls, timed

# CRFsuite's default, and two that need fewer iterations.
_MEMORIES = (6, 24, 96)


def against_crfsuite(data: Data, effort: Effort, C: float) -> Row:
    """The same objective on both sides, each to within the same share of its optimum."""
    tol = ours.TOL["max_ent"]
    fit = functools.partial(_fit, data, "max_ent", tol, C)
    first, solution = fit()
    peak = memory.peak_bytes()
    least = float(_fit(data, "max_ent", tol / 100, C).result.dual_value)

    def excess(who: str, params: Any) -> float:
        found = _log_loss(data, C, np.asarray(params)) / least - 1
        # The peer's weights are read back with six decimals.
        if not 0 <= found <= 1.01 * tol:
            raise RuntimeError(f"{who} is {found:.1e} above the optimum")
        return found

    peer = _Crfsuite(data, C)
    settings = [(pairs, peer.iterations_to(least * (1 + tol), pairs)) for pairs in _MEMORIES]
    later, *others = in_turns(effort, fit, *(functools.partial(peer.fit, *s) for s in settings))
    other, (pairs, iterations) = min(zip(others, settings, strict=True))
    params, error = peer.evaluate(pairs, iterations)
    notes = (
        f"{solution.steps} steps, {excess('jaxmc', solution.params):.1e} above the optimum, "
        f"{_errors(data, 'max_ent', C, solution)}; CRFsuite with {pairs} pairs: {iterations} "
        f"iterations, {excess('CRFsuite', params):.1e}, test error {error:.2%}"
    )
    return Row(first, later, other, later / other, peak, notes)


def max_hinge(data: Data, effort: Effort, C: float, tol: float) -> Row:
    """CRFsuite has no such loss."""
    fit = functools.partial(_fit, data, "max_hinge", tol, C)
    first, solution = fit()
    peak = memory.peak_bytes()
    notes = f"{solution.steps} steps to a gap of {tol:.0e}, "
    notes += _errors(data, "max_hinge", C, solution)
    return Row(first, later_calls(effort, first, fit), None, "no peer", peak, notes)


def _words(data: Data) -> Data:
    return Data(jaxmc.Chain(data.x, data.lengths), data.y)


def _fit(data: Data, loss: str, tol: float, C: float) -> Timed:
    return ours.fit(_words(data), loss, tol, C=C)


def _errors(data: Data, loss: str, C: float, solution: jaxmc.Solution) -> str:
    """The share of wrong test labels, and that of the ordinary classifier with the same loss."""
    model = jaxmc.make_model(ours.make_problem(_words(data), loss, C), solution)
    decoded = np.asarray(jaxmc.predict(model, jaxmc.Chain(data.x_test, data.lengths_test)))
    single = jax.device_get(ours.fit(data, loss, 1e-3, C=C).result.params)
    chain, alone = (
        np.mean(labels != data.y_test)
        for labels in (decoded[decoded >= 0], (data.x_test @ single).argmax(1))
    )
    return f"test error {chain:.2%} ({alone:.2%} token by token)"


def _pieces(values: np.ndarray, lengths: Any) -> list[np.ndarray]:
    return np.split(values, np.cumsum(lengths)[:-1])


def _log_loss(data: Data, C: float, params: np.ndarray) -> float:
    """P at margin 0, in NumPy, by which both sides are judged."""
    emissions, transitions = np.split(params, [data.x.shape[1]])
    total = np.vdot(params, params) / (2 * C)
    words = _pieces(data.x @ emissions, data.lengths), _pieces(data.y, data.lengths)
    for scores, labels in zip(*words, strict=True):
        message = scores[0]
        for row in scores[1:]:
            message = row + np.logaddexp.reduce(message[:, None] + transitions)
        total += scipy.special.logsumexp(message) - scores[np.arange(len(labels)), labels].sum()
        total -= transitions[labels[:-1], labels[1:]].sum()
    return float(total / len(words[1]))


class _Crfsuite:
    """L-BFGS on Σ loss + ‖W‖²/(2C), with a weight for every feature and label, and for every pair
    of labels. Handing it the data is not timed."""

    def __init__(self, data: Data, C: float) -> None:
        import pycrfsuite

        self._data, self._tagger = data, pycrfsuite.Tagger()
        self._trainer = pycrfsuite.Trainer("lbfgs", verbose=False)
        for tokens, labels in zip(*(_pieces(v, data.lengths) for v in data[:2]), strict=True):
            self._trainer.append(self._items(tokens), list(map(str, labels)))
        self._trainer.set_params(
            {
                "c2": 1 / (2 * C),
                "feature.possible_states": True,
                "feature.possible_transitions": True,
                "delta": 1e-9,
                "epsilon": 1e-9,
            }
        )

    @staticmethod
    def _items(tokens: np.ndarray) -> list[dict[str, float]]:
        return [{str(k): float(row[k]) for k in np.flatnonzero(row)} for row in tokens]

    def fit(self, pairs: int, iterations: int, path: str = "") -> Timed:
        """Without a path, no model is written."""
        self._trainer.set_params({"num_memories": pairs, "max_iterations": iterations})
        return timed(lambda: self._trainer.train(path))

    def iterations_to(self, value: float, pairs: int) -> int:
        """The fewest that reach this P."""
        self.fit(pairs, 100_000)
        for record in self._trainer.logparser.iterations:
            if record["loss"] <= value * len(self._data.lengths):
                return record["num"]
        raise RuntimeError(f"CRFsuite with {pairs} pairs stops short of the optimum")

    def evaluate(self, pairs: int, iterations: int) -> tuple[np.ndarray, float]:
        """Its weights in our layout, and the share of test labels that its tagger gets wrong."""
        data, (_, width) = self._data, self._data.x.shape
        with tempfile.TemporaryDirectory() as folder:
            self.fit(pairs, iterations, path := str(Path(folder) / "model"))
            with self._tagger.open(path):
                weights = self._tagger.info()
                words = _pieces(data.x_test, data.lengths_test)
                tags = [self._tagger.tag(self._items(tokens)) for tokens in words]
        params = np.zeros((width + data.y.max() + 1, data.y.max() + 1))
        for offset, part in ((0, weights.state_features), (width, weights.transitions)):
            for (row, label), weight in part.items():
                params[offset + int(row), int(label)] = weight
        labels = np.array(list(map(int, itertools.chain(*tags))))
        return params, float(np.mean(labels != data.y_test))
