"""The figure of a sweep: its summary against one axis, in a grid of panels."""

import io
import itertools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmc.launch.config.views import Figure
from jaxmc.launch.reports import plots, summary
from jaxmc.launch.reports.summary import Groups

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FILES = ["figure.png", "figure.pdf"]
# Okabe and Ito's colours. Markers repeat what they say, for print in grey.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "os^Dv<>P"
_DASHES: Any = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.handlelength": 3,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # Publishers refuse Type 3.
}


def render(spec: Figure, groups: Groups) -> dict[str, bytes]:
    """Each of FILES."""
    from matplotlib import rc_context

    files = {}
    text = repr((spec, groups.values.to_dict()))
    with plots.showing(text), rc_context(_STYLE):
        figure = draw(spec, groups)
        legends = [axes.get_legend() for axes in figure.axes if axes.get_legend()]
        cropping = {"bbox_inches": "tight", "bbox_extra_artists": legends}
        for name in FILES:
            kind, buffer = name.rpartition(".")[2], io.BytesIO()
            undated = {"CreationDate": None} if kind == "pdf" else None
            figure.savefig(buffer, format=kind, dpi=150, metadata=undated, **cropping)
            files[name] = buffer.getvalue()
    return files


def draw(spec: Figure, groups: Groups) -> Any:
    """A row of panels for each entry of `y`, and a column for each value of `panels`. Without
    `panels`, the rows are laid side by side."""
    from matplotlib.figure import Figure as Canvas

    drawing, rows = _Drawing(spec, groups), spec.rows()
    panels = _distinct(groups, [spec.panels] if spec.panels else [])
    shape = (len(rows), len(panels)) if spec.panels else (1, len(rows))
    canvas = Canvas(figsize=(0.5 + 2.6 * shape[1], 0.6 + 2.2 * shape[0]), layout="constrained")
    grid = canvas.subplots(*shape, squeeze=False, sharey="row" if spec.panels else False)
    for row, (name, columns) in zip(grid.reshape(len(rows), -1), rows.items(), strict=True):
        for axes, panel in zip(row, panels, strict=True):
            drawing.fill(axes, name, columns, panel)
            if spec.panels and axes in grid[0]:
                axes.set_title(drawing.describe([spec.panels], panel))
            if axes in grid[-1]:
                axes.set_xlabel(drawing.label(str(spec.x)))
        row[0].set_ylabel(drawing.label(name) + " (%)" * all(map(summary.is_rate, columns)))
    for row in grid:
        entries: dict[str, Any] = {}
        for axes in row:
            entries |= drawing.legends[axes]
        # The cross comes last.
        names = sorted(entries, key=lambda name: name == _Drawing.DOUBT)
        if names:
            handles = [entries[name] for name in names]
            legend = row[-1].legend(handles, names, loc="center left", bbox_to_anchor=(1.02, 0.5))
            legend.set_in_layout(False)  # It widens the page, and leaves the panels their size.
    return canvas


def suits_log(ticks: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) and value > 0 for value in ticks)


def _distinct(groups: Groups, axes: Sequence[str]) -> list[tuple]:
    return list(dict.fromkeys(map(tuple, groups.values[list(axes)].to_numpy())))


class _Drawing:
    """Each combination of the remaining axes is a series, and has a colour. Its columns differ by
    their dashes and markers, and by colour if there is only one series."""

    DOUBT = "not all converged"

    def __init__(self, spec: Figure, groups: Groups) -> None:
        self.spec, self.groups, self.x = spec, groups, str(spec.x)
        others = (axis for axis in groups.values if axis not in (spec.x, spec.panels))
        self.axes = [axis for axis in others if len(_distinct(groups, [axis])) > 1]
        self.series = _distinct(groups, self.axes)
        self.ticks = [value for (value,) in _distinct(groups, [self.x]) if value != ""]
        self.is_numeric = all(type(value) in (int, float) for value in self.ticks)
        self.legends: dict[Axes, dict[str, Any]] = {}

    def label(self, name: str) -> str:
        """A key or a column is known by its last part."""
        return self._text(name, re.sub(r"^([a-z_]+\.)+(?=\w+$)", "", name))

    def _text(self, name: str, shown: str) -> str:
        return (self.spec.labels or {}).get(name, re.sub(r"(?<=[^\W_])_(?=[^\W_])", " ", shown))

    def describe(self, axes: Sequence[str], values: tuple) -> str:
        """A name speaks for itself, and a number needs its axis."""
        return ", ".join(
            self._text(value, value)
            if isinstance(value, str)
            else f"{self.label(axis)} = {str(value).lower().removesuffix('.0')}"
            for axis, value in zip(axes, values, strict=True)
            if value != ""
        )

    def fill(self, axes: "Axes", name: str, columns: list[str], panel: tuple) -> None:
        """Draws one panel."""
        from matplotlib.lines import Line2D

        entries, dashes = self.legends.setdefault(axes, {}), {}
        # Columns of one label look alike. Side by side, the rows share one legend.
        rows = [columns] if self.spec.panels else self.spec.rows().values()
        shared = list(dict.fromkeys(map(self.label, itertools.chain(*rows))))
        labels = list(dict.fromkeys(map(self.label, columns)))
        unit = 100 if all(map(summary.is_rate, columns)) else 1
        values, mean = self.groups.values, self.groups.mean
        fixed = values[[*self.axes, *filter(None, [self.spec.panels])]].to_numpy()
        for (index, series), column in itertools.product(enumerate(self.series), columns):
            has_mean = column in mean and mean[column].notna()
            is_member = (fixed == np.array([*series, *panel], object)).all(axis=1)
            chosen = values[self.x][is_member & has_mean]
            if chosen.empty:
                continue
            place = labels.index(self.label(column))
            kind = index if self.axes else shared.index(self.label(column))
            is_both = bool(self.axes) and len(labels) > 1
            style: Any = {
                "color": _COLOURS[kind % len(_COLOURS)],
                "marker": _MARKERS[(place if is_both else kind) % len(_MARKERS)],
                "linestyle": _DASHES[place % len(_DASHES)] if self.is_numeric else "",
            }
            slot = (index + (place + 0.5) / len(labels)) / len(self.series)
            self._line(axes, chosen, column, unit, 0.5 * slot - 0.25, style)
            if self.axes:
                swatch = {"color": style["color"], "linewidth": 4} if is_both else style
                entries[self.describe(self.axes, series)] = Line2D([], [], **swatch)
                style = style | {"color": "#555555"}
            if len(columns) > 1:
                dashes[self.label(column)] = Line2D([], [], **style)
        entries |= dashes
        if any(column.endswith(summary.DIFFERENCE) for column in columns):
            axes.axhline(0, color="black", linewidth=0.6)
        self._scale(axes, name in (self.spec.log or ()))

    def _line(
        self, axes: "Axes", values: Any, column: str, unit: int, offset: float, style: Any
    ) -> None:
        """`values` has the x of each group that is on the line."""
        if values.iloc[0] == "":  # The key of x does not apply to this series.
            axes.axhline(unit * self.groups.mean[column][values.index[0]], **style | {"marker": ""})
            return
        places = values.sort_values() if self.is_numeric else values.map(self.ticks.index) + offset
        x, chosen = places.to_numpy(float), places.index
        mean, error = (unit * of[column][chosen] for of in (self.groups.mean, self.groups.error))
        axes.errorbar(x, mean, np.nan_to_num(error), elinewidth=0.8, **style)
        if (doubt := self.groups.doubtful[column][chosen]).any():
            (crosses,) = axes.plot(x[doubt], mean[doubt], "kx", markersize=8, zorder=3)
            self.legends[axes][self.DOUBT] = crosses

    def _scale(self, axes: "Axes", log_y: bool) -> None:
        from matplotlib import ticker

        if log_y and any((np.asarray(line.get_ydata(), float) > 0).any() for line in axes.lines):
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_major_formatter("{x:g}")
            low, high = axes.get_ylim()
            steps = (1, 2, 5) if high < 300 * low else (1,)
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=steps))
            axes.yaxis.set_minor_formatter(ticker.NullFormatter())
        if not self.is_numeric:
            names = [self.describe([self.x], (value,)) for value in self.ticks]
            slant: Any = {"rotation": 40, "ha": "right"} if sum(map(len, names)) > 30 else {}
            axes.set_xticks(range(len(names)), names, **slant)
            axes.set_xlim(-0.5, len(names) - 0.5)
        elif "x" in (self.spec.log or ()) and suits_log(self.ticks):
            axes.set_xscale("log")
            shown = sorted(self.ticks)[:: -(-len(self.ticks) // 6)]
            axes.set_xticks(shown, [f"{value:g}" for value in shown])
            axes.set_xticks([], minor=True)
