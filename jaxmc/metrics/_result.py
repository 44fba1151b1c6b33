"""What `evaluate` returns, as objects, as a table and as plain data."""

import dataclasses
import decimal
import math
from typing import Any, NamedTuple, Self

import numpy as np

from jaxmc.metrics._scores import Ends

# A table of more classes than this shows only as many, with the lowest recall.
_SHOWN_CLASSES = 12


class Metric(NamedTuple):
    """Each entry is a float, or an array by class. NaN marks what is not defined."""

    value: Any
    """That of the held-out scores as they were computed."""
    certified_ends: tuple[Any, Any]
    """The value for the exact held-out fits, on these same rows, provably lies in here."""
    sampling_interval: tuple[Any, Any]
    """An approximate confidence interval for the value on new rows. It is no bound."""

    @classmethod
    def of(cls, ends: Ends, interval: tuple[Any, ...]) -> Self:
        value, low, high, left, right = (a if np.ndim(a) else float(a) for a in (*ends, *interval))
        return cls(value, (low, high), (left, right))


class Reliability(NamedTuple):
    """Stated probabilities against what happened, in the bins that have rows. Not certified."""

    probability: np.ndarray
    frequency: np.ndarray
    sampling_interval: tuple[np.ndarray, np.ndarray]
    rows: np.ndarray


def _metric(name: str, doc: str) -> Any:
    return property(lambda evaluation: evaluation[name], doc=doc)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """The metrics of held-out scores. One that this problem lacks raises `ValueError`."""

    metrics: dict[str, Metric]
    """Those that it has, by name."""
    unavailable: dict[str, str]
    """Why it lacks each of the others."""
    classes: tuple[Any, ...] | None
    """The label of each class; None for candidate lists."""
    num_rows: int
    """The held-out rows that have weight."""
    num_groups: int | None
    """Their groups; None if the sampling intervals take the rows as independent."""
    open_rows: int
    """Those for which the exact fit might predict more than one class."""
    top_k: int
    confidence: float
    auc_score: str
    """What AUC ranks the rows by: "probability", or "lead" over the best other class."""
    bins: Reliability | None
    """`reliability`, where there are probabilities."""

    error = _metric("error", "The share of wrong predictions.")
    top_k_error = _metric("top_k_error", "The share of labels outside the `top_k` best classes.")
    log_loss = _metric("log_loss", "The mean of -ln Pr(label).")
    brier = _metric("brier", "The mean of Σ_j (Pr(j) - [j is the label])², halved for two classes.")
    auc = _metric("auc", "The mean of `class_auc` over the classes that have rows.")
    class_auc = _metric("class_auc", "The area under each class's ROC curve against the rest.")
    precision = _metric("precision", "Of the rows predicted as each class, the share that are it.")
    recall = _metric("recall", "Of each class's rows, the share that are predicted as it.")
    confusion = _metric("confusion", "(labels, predictions): the weight of the rows in each cell.")

    def __getitem__(self, name: str) -> Metric:
        if name in self.unavailable:
            raise ValueError(f"there is no {name}: {self.unavailable[name]}.")
        if name not in self.metrics:
            raise KeyError(f"there is no metric {name!r}, only {', '.join(self.metrics)}")
        return self.metrics[name]

    @property
    def reliability(self) -> Reliability:
        """Of the second of two classes, and otherwise of the predicted class or candidate."""
        if self.bins is None:
            raise ValueError(f"there is no reliability diagram: {self.unavailable['log_loss']}.")
        return self.bins

    def to_dict(self) -> dict[str, Any]:
        """Plain data for strict JSON: NaN and infinity become None."""
        fields = dict(vars(self))
        return _plain(fields | {"reliability": fields.pop("bins")})

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [self._overall(), self._by_class(), self._notes()]))

    def _overall(self) -> str:
        names = {"error": "error", "top_k_error": f"top-{self.top_k} error", "log_loss": "log loss"}
        names |= {"brier": "Brier score", "auc": f"AUC by {self.auc_score}"}
        if self.top_k == 1:
            del names["top_k_error"]
        title = f"{self.num_rows} held-out row" + "s" * (self.num_rows > 1)
        title += f" in {self.num_groups} groups" * (self.num_groups is not None)
        title += f", {self.open_rows} with an open prediction" * (self.open_rows > 0)
        lines = [["", "value", "certified ends", f"{100 * self.confidence:g}% sampling interval"]]
        lines += [[text, *_cells(self[n])] for n, text in names.items() if n in self.metrics]
        return f"{title}\n{_aligned(lines)}"

    def _by_class(self) -> str:
        if self.classes is None:
            return ""
        shown, title = np.arange(len(self.classes)), ""
        if len(shown) > _SHOWN_CLASSES:
            title = f"the {_SHOWN_CLASSES} of {len(shown)} classes with the lowest recall\n"
            shown = np.argsort(self.recall.value, kind="stable")[:_SHOWN_CLASSES]
        kinds = ["certified", "sampling"]
        lines = [["class", "precision", *kinds, "recall", *kinds]]
        for j in shown:
            cells = _cells(self.precision, j, 3) + _cells(self.recall, j, 3)
            lines.append([label_text(self.classes[j]), *cells])
        return title + _aligned(lines)

    def _notes(self) -> str:
        units = "rows" if self.num_groups is None else "groups"
        return (
            "Certified ends are proved to hold the exact held-out fits' value on these rows.\n"
            f"Sampling intervals are approximate: they take the {units} as independent draws, and\n"
            "ignore that the fits share rows, any tuning on these rows, and the certified ends."
        )


def label_text(label: Any) -> str:
    """On one line."""
    return str(label) if str(label).isprintable() else repr(str(label))


def _cells(metric: Metric, index: Any = (), digits: int = 4) -> list[str]:
    def text(numbers: Any, rounding: str) -> str:
        number = float(np.asarray(numbers)[index])
        if not math.isfinite(number):
            return str(number)
        with decimal.localcontext(rounding=rounding):
            return f"{decimal.Decimal(repr(number)):.{digits}f}"

    ranges = (
        f"[{text(low, decimal.ROUND_FLOOR)}, {text(high, decimal.ROUND_CEILING)}]"
        for low, high in (metric.certified_ends, metric.sampling_interval)
    )
    cells = [text(metric.value, decimal.ROUND_HALF_EVEN), *ranges]
    return ["-" if "nan" in cell else cell for cell in cells]


def _aligned(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _plain(value: Any) -> Any:
    if isinstance(value, Metric | Reliability):
        value = value._asdict()
    if isinstance(value, np.ndarray | np.number):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else str(value)
