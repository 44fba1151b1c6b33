"""Examples of several lines, and the choice among the kinds of example."""

import functools
from typing import Any

import numpy as np
import scipy.sparse

import jaxmc
from jaxmc.data.dataset import Dataset, class_indices
from jaxmc.launch.inputs.examples import ALL, Examples, rate
from jaxmc.models._model import Label, Model, Scaling


class Grouped(Examples):
    """Examples that are runs of lines."""

    @functools.cached_property
    def mask(self) -> np.ndarray:
        """(n, k): the places that a line fills."""
        lengths = self.data.lengths
        return np.arange(lengths.max()) < lengths[:, None]

    def spread(self, values: np.ndarray, padding: Any) -> np.ndarray:
        """(n, k, ...) from a value for each line."""
        padded = np.full(self.mask.shape + values.shape[1:], padding, values.dtype)
        padded[self.mask] = values
        return padded


class Lists(Grouped):
    """Candidate lists. `y` is a position in the list."""

    @functools.cached_property
    def y(self) -> np.ndarray:
        if self.data.labels is None:
            return np.full(len(self), -1)
        return np.flatnonzero(self.data.labels) - self.data.offsets[:-1]

    def arrange(self, x: Any) -> Any:
        return jaxmc.Candidates(x, self.mask)

    def arguments(self) -> dict[str, Any]:
        cost = self.data.columns.get("cost")
        return {} if cost is None else {"cost": self.spread(cost, 0)}

    def scores(self, model: Model | None) -> np.ndarray:
        params = np.full(self.x.shape[1], np.nan) if model is None else model.params
        return self.spread(self.x @ np.asarray(params, np.float64), -np.inf)

    def names(self, values: np.ndarray, chosen: Any = ALL) -> np.ndarray:
        names = values.astype(object)
        if "alternative" in self.data.columns:
            names = self.data.columns["alternative"][self.data.offsets[:-1][chosen] + values]
        return np.where(values < 0, None, names)  # type: ignore[call-overload]

    def labels(self, chosen: Any = ALL) -> np.ndarray:
        return self.names(self.y[chosen], chosen)

    def counts(self) -> dict[str, int]:
        return {"lists": len(self), "candidates": self.x.shape[0]}


class Sequences(Grouped):
    """Label sequences. `y` is (n, T), with −1 at the padding."""

    @functools.cached_property
    def y(self) -> np.ndarray:
        labels = self.data.labels or [None] * self.x.shape[0]
        return self.spread(class_indices(labels, self.classes), -1)

    def arrange(self, x: Any) -> Any:
        return jaxmc.Chain(x, self.data.lengths)

    def predict(self, model: Model | None) -> np.ndarray:
        if model is None:
            return np.full(self.mask.shape, -1)
        return np.asarray(jaxmc.predict(model, self.arrange(self.x)))

    def names(self, values: np.ndarray, chosen: Any = ALL) -> np.ndarray:
        return self._joined(Examples.names(self, values), chosen)

    def labels(self, chosen: Any = ALL) -> np.ndarray:
        return self._joined(self.spread(Examples.labels(self), None)[chosen], chosen)

    def _joined(self, labels: np.ndarray, chosen: Any) -> np.ndarray:
        rows = (row[:length] for row, length in zip(labels, self.data.lengths[chosen], strict=True))
        texts = (" ".join("?" if label is None else str(label) for label in row) for row in rows)
        return np.array(list(texts), object)

    def _count_wrong(self, prediction: np.ndarray, chosen: Any) -> np.ndarray:
        return (Examples.is_wrong(self, prediction, chosen) & self.mask[chosen]).sum(axis=1)

    def is_wrong(self, prediction: np.ndarray, chosen: Any = ALL) -> np.ndarray:
        return self._count_wrong(prediction, chosen) > 0

    def errors(self, prediction: np.ndarray, chosen: Any = ALL) -> dict[str, float]:
        lengths = self.data.lengths[chosen]
        shares = self._count_wrong(prediction, chosen) / lengths
        token_error = rate(shares, self._counted[chosen] * lengths)
        return super().errors(prediction, chosen) | {"token_error": token_error}

    def outcome(self, prediction: np.ndarray, chosen: Any = ALL) -> dict[str, Any]:
        columns = super().outcome(prediction, chosen) | {"length": self.data.lengths[chosen]}
        if self.data.labels is not None:
            columns["wrong_tokens"] = self._count_wrong(prediction, chosen)
        return columns

    def counts(self) -> dict[str, int]:
        return {"sequences": len(self), "tokens": self.x.shape[0]}


_KINDS = {"rows": Examples, "lists": Lists, "sequences": Sequences}


def make_examples(
    key: str, data: Dataset, classes: tuple[Label, ...], scaling: Scaling, dense: bool, dtype: str
) -> Examples:
    """Scales the data set `data.<key>`, and makes it `dense` if that is asked for."""
    x = data.x.toarray() if dense and scipy.sparse.issparse(data.x) else data.x
    with np.errstate(over="ignore", invalid="ignore"):
        x = scaling(x).astype(dtype, copy=False)
        lengths = (
            x.power(2).sum(axis=1) if scipy.sparse.issparse(x) else np.einsum("nd,nd->n", x, x)
        )
    if not (finite := np.isfinite(lengths)).all():
        row = data.positions("line")[np.argmin(finite)]
        raise ValueError(
            f"data.{key}: the squared length of row {row} overflows {dtype}; set data.scale, or "
            "correct the row."
        )
    return _KINDS[data.kind](data, classes, x)
