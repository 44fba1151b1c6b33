"""The confusion matrix and the reliability diagram. matplotlib is imported only to draw."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmc.metrics._result import Evaluation, label_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Up to these many classes, the cells show their counts, and the axes name every class.
_COUNTED, _NAMED = 15, 40
_LISTED_PAIRS, _NAME_LENGTH = 15, 26
_AS_TEXT: Any = {"parse_math": False, "usetex": False}


def plot_confusion(evaluation: Evaluation, axes: "Axes | Figure | None" = None) -> "Axes":
    """Draws the confusion matrix, with each cell shaded by its share of the label's rows.

    With many classes the shades are logarithmic, so that single mistakes show, and the commonest
    mistakes are lettered in the matrix and named beside it.

    Args:
        evaluation: from `evaluate`.
        axes: where to draw. An empty `Figure` is given a size that suits the classes, as is the
            default, a new pyplot figure.
    """
    from matplotlib import colors, ticker

    counts, (low, high), _ = evaluation.confusion
    names, size = [_name(label) for label in evaluation.classes or ()], len(counts)
    totals = counts.sum(1, keepdims=True)
    shares = np.ma.masked_equal(counts / np.where(totals > 0, totals, 1), 0)
    longest = 0.075 * max(map(len, names))
    if size <= _NAMED:
        side = longest + (2.4 + 0.36 * size if size <= _COUNTED else 3.5 + 0.12 * size)
        axes = _canvas(axes, side + 1.4, side)
    else:
        axes = _canvas(axes, max(10 + 1.9 * longest, 11.8), 7.5)
        axes.set_anchor("W")
    linear, least = size <= _COUNTED, min(shares.min(), 0.1) / 8
    norm = colors.Normalize(0, 1) if linear else colors.LogNorm(least, 1)
    if size <= _NAMED:
        image: Any = axes.imshow(shares, cmap="Blues", norm=norm, interpolation="none")
        slant: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        style = _AS_TEXT | {"fontsize": 9 if linear else 8}
        axes.set_xticks(range(size), names, **style | (slant if longest > 0.2 else {}))
        axes.set_yticks(range(size), names, **style)
    else:
        # A cell may be smaller than a pixel, where an image would drop it.
        labels, predictions = np.nonzero(counts)
        marks: Any = {"marker": "s", "s": max(430 / size, 1.5) ** 2, "lw": 0, "cmap": "Blues"}
        image = axes.scatter(predictions, labels, c=shares.compressed(), norm=norm, **marks)
        axes.set(xlim=(-1, size), ylim=(size, -1), aspect="equal")
    index = " (index of the class)" * (size > _NAMED)
    axes.set(xlabel=f"held-out prediction{index}", ylabel=f"label{index}")
    percent = ticker.FuncFormatter(lambda share, _: f"{100 * share:g}%")
    bar = axes.inset_axes((1.03, 0, 0.03, 1))
    axes.figure.colorbar(image, cax=bar, format=percent, label="share of the label's rows")
    if size <= _COUNTED:
        _write_counts(axes, counts, ~np.isclose(low, high, rtol=1e-6, atol=0), shares.filled(0))
    elif size > _NAMED:
        _list_mistakes(axes, counts, names)
    title = f"error {100 * evaluation.error.value:.3g}% of {evaluation.num_rows} rows"
    if evaluation.open_rows:
        title += f"\n{evaluation.open_rows} predictions are open"
        title += "; * marks their cells" * (size <= _COUNTED)
    axes.set_title(title, fontsize=10)
    return axes


def _write_counts(axes: "Axes", counts: np.ndarray, open_cells: np.ndarray, shades: Any) -> None:
    for cell in zip(*np.nonzero((counts > 0) | open_cells), strict=True):
        text = _amount(counts[cell]) + "*" * int(open_cells[cell])
        colour = "white" if shades[cell] > 0.55 else "black"
        size = 9 if len(text) < 5 else 7
        axes.text(cell[1], cell[0], text, color=colour, ha="center", va="center", fontsize=size)


def _list_mistakes(axes: "Axes", counts: np.ndarray, names: list[str]) -> None:
    mistakes = counts - np.diag(np.diag(counts))
    worst = np.argsort(-mistakes, axis=None, kind="stable")[:_LISTED_PAIRS]
    pairs = [divmod(int(place), len(names)) for place in worst if mistakes.flat[place] > 0]
    lines = ["commonest mistakes: label → prediction"] if pairs else []
    for letter, (label, predicted) in zip("abcdefghijklmnopqrstuvwxyz", pairs, strict=False):
        amount = _amount(mistakes[label, predicted])
        lines.append(f"{letter}   {names[label]} → {names[predicted]}: {amount}")
        mark: Any = {"textcoords": "offset points", "color": "#d55e00", "fontsize": 9}
        side = 1 if predicted > label else -1
        place = {"ha": "center", "va": "center"}
        axes.annotate(letter, (predicted, label), (5 * side, 5 * side), **mark | place)
    style = _AS_TEXT | {"va": "top", "fontsize": 9, "linespacing": 1.8}
    axes.text(1.22, 1, "\n".join(lines), transform=axes.transAxes, **style)


def plot_reliability(evaluation: Evaluation, axes: "Axes | Figure | None" = None) -> "Axes":
    """Draws how often a class was the label, against its held-out probability.

    The class is the second of two, and otherwise the predicted one. Each point has its number of
    rows and its sampling interval.

    Args:
        evaluation: from `evaluate`.
        axes: where to draw, or an empty `Figure`; by default a new pyplot figure.
    """
    probability, frequency, interval, rows = evaluation.reliability
    axes = _canvas(axes, 5, 5.4)
    level = f"{100 * evaluation.confidence:g}% sampling interval"
    axes.plot([0, 1], [0, 1], "--", color="0.5", linewidth=1, label="calibrated")
    axes.vlines(probability, *interval, color="#0072b2", alpha=0.4, linewidth=2.5, label=level)
    axes.plot(probability, frequency, "o", color="#0072b2", label="bin, with its rows")
    for place, top, count in zip(probability, interval[1], rows, strict=True):
        axes.text(place, top + 0.01, str(count), ha="center", va="bottom", fontsize=7, color="0.3")
    classes = evaluation.classes or ()
    name = f"class {_name(classes[1])}" if len(classes) == 2 else "the prediction"
    axes.set_xlabel(f"held-out probability of {name}", **_AS_TEXT)
    axes.set_ylabel(f"share of rows in which {name} is right", **_AS_TEXT)
    axes.set(xlim=(-0.03, 1.05), ylim=(-0.03, 1.07), aspect="equal")
    axes.grid(alpha=0.3)
    where: Any = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 3}
    axes.legend(frameon=False, fontsize=8, columnspacing=1, **where)
    return axes


def _canvas(place: "Axes | Figure | None", width: float, height: float) -> "Axes":
    """The given axes, or new ones on a figure of these inches."""
    from matplotlib.figure import Figure

    if place is None:
        import matplotlib.pyplot as plt

        place = plt.figure()
    if not isinstance(place, Figure):
        return place
    place.set_size_inches(width, height)
    place.set_layout_engine("compressed")
    return place.add_subplot()


def _name(label: Any) -> str:
    text, half = label_text(label), _NAME_LENGTH // 2
    return text if len(text) <= _NAME_LENGTH else f"{text[:half]}…{text[1 - half :]}"


def _amount(weight: float) -> str:
    return f"{weight:.0f}" if weight >= 100 else f"{weight:.3g}"
