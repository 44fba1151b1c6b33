"""Scaled rows, with the interface through which experiments see every kind of example."""

import dataclasses
import functools
from typing import Any

import numpy as np

import jaxmc
from jaxmc.data.dataset import Dataset, class_indices
from jaxmc.models._model import Label, Model
from jaxmc.selection._weights import balanced

ALL = slice(None)


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """n rows. The subclasses in `kinds` are for examples of several lines.

    Attributes:
        data: as it was read.
        classes: the model's labels.
        x: the scaled features of each line. Sparse ones stay so, unless they are centred or a
            kernel takes them.
    """

    data: Dataset
    classes: tuple[Label, ...]
    x: Any

    def __len__(self) -> int:
        return len(self.data.offsets) - 1

    @functools.cached_property
    def y(self) -> np.ndarray:
        """What `make_problem` takes; −1 for a label that is absent, or unknown to the model."""
        return class_indices(self.data.labels or [None] * len(self), self.classes)

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """(n,) sample weights."""
        weights = self.data.per_example("weight")
        return np.ones(len(self)) if weights is None else weights

    def arrange(self, x: Any) -> Any:
        """What the library takes for these features of each line."""
        return x

    def arguments(self) -> dict[str, Any]:
        """Further arguments of `make_problem`."""
        return {"num_classes": len(self.classes)}

    def scores(self, model: Model | None) -> np.ndarray:
        """(n, c) scores under a model of scaled lines. A linear one's need no compilation."""
        if model is None:
            return np.full((len(self), len(self.classes)), np.nan)
        if model.support is None:
            return self.x @ np.asarray(model.params, np.float64)
        return np.asarray(jaxmc.scores(model, self.x), np.float64)

    def predict(self, model: Model | None) -> np.ndarray:
        """Like `y`."""
        return best(self.scores(model))

    def names(self, values: np.ndarray, chosen: Any = ALL) -> np.ndarray:
        """Values like those of `y` for the chosen examples, in the user's words."""
        return np.array([*self.classes, None], object)[values]

    def labels(self, chosen: Any = ALL) -> np.ndarray:
        return np.array(self.data.labels, object)[chosen]

    def identify(self, chosen: Any = ALL) -> dict[str, Any]:
        """The first columns of a table of the chosen examples."""
        data = self.data
        columns = {"row": data.rows, "group": data.per_example("group")}
        if "id" in data.columns and not data.varies("id").any():
            columns["id"] = data.per_example("id")
        columns["weight"] = data.per_example("weight")
        found = {name: column[chosen] for name, column in columns.items() if column is not None}
        return found if data.labels is None else found | {"label": self.labels(chosen)}

    def is_wrong(self, prediction: np.ndarray, chosen: Any = ALL) -> np.ndarray:
        y = self.y[chosen]
        return (prediction != y) | (y < 0)

    def errors(self, prediction: np.ndarray, chosen: Any = ALL) -> dict[str, float]:
        """The weighted error rates of the chosen examples that have their labels."""
        wrong, weights = self.is_wrong(prediction, chosen), self._counted[chosen]
        if self.data.kind != "rows":
            return {"error": rate(wrong, weights)}
        even = balanced(self.y[chosen] + 1, weights) if weights.any() else weights
        return {"error": rate(wrong, weights), "balanced_error": rate(wrong, even)}

    @functools.cached_property
    def _counted(self) -> np.ndarray:
        has_label = np.array([label is not None for label in self.data.labels or ()])
        return self.weights * np.logical_and.reduceat(has_label, self.data.offsets[:-1])

    def outcome(self, prediction: np.ndarray, chosen: Any = ALL) -> dict[str, Any]:
        """The first columns of rows.csv."""
        return self.identify(chosen) | {"prediction": self.names(prediction, chosen)}

    def counts(self) -> dict[str, int]:
        """What there is, by its plural."""
        return {"rows": len(self)}


def best(scores: np.ndarray) -> np.ndarray:
    """Each row's best-scoring index. A row whose scores overflow has none, and gets −1."""
    return np.where(np.isfinite(scores.max(axis=1)), scores.argmax(axis=1), -1)


def margins(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each row's score at `y`, less the best other."""
    is_label = np.arange(scores.shape[1]) == y[:, None]
    return scores[is_label] - np.where(is_label, -np.inf, scores).max(axis=1)


def rate(counted: np.ndarray, weights: np.ndarray) -> float:
    """The weighted share of what is counted; NaN if there is no weight."""
    return float(np.average(counted, weights=weights)) if weights.any() else np.nan
