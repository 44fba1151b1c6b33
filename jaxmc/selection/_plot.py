"""Held-out error against C. matplotlib is imported only to make a new figure."""

from typing import TYPE_CHECKING

import numpy as np

from jaxmc.selection._result import Selection

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot(selection: Selection, axes: "Axes | None" = None, *, legend: bool = True) -> "Axes":
    """Draws the selection's metric against C, with a line for each norm_order.

    Args:
        selection: from `select`.
        axes: where to draw; by default a new pyplot figure.
        legend: false leaves the labelled lines for a legend of your own.
    """
    if axes is None:
        import matplotlib.pyplot as plt

        axes = plt.subplots(layout="constrained")[1]
    table, metric = selection.table, selection.metric
    values, orders = table["C"], table["norm_order"]
    factor, unit, widest = (1, "", np.inf) if metric == "log_loss" else (100, "%", 100)
    error, low, high = (factor * table[metric + end] for end in ("", "_low", "_high"))
    for order in np.unique(orders)[::-1]:
        line = orders == order
        axes.plot(values[line], error[line], "o-", markersize=4, label=f"norm_order {order:g}")
    if (failed := ~table["converged"]).any():
        axes.plot(values[failed], error[failed], "kx", markersize=9, label="not converged")
    chosen = f"chosen: C = {selection.C:.3g}, {error[selection.best]:.3g}{unit}"
    axes.plot(selection.C, error[selection.best], "ko", markersize=12, mfc="none", label=chosen)
    # The limits follow the estimates, since one wide interval would flatten every line.
    limits = axes.get_ylim()
    if (wide := (high > low) & (high - low < widest)).any():
        ends = values[wide], low[wide], high[wide]
        axes.vlines(*ends, color="0.5", linewidth=3, alpha=0.5, label="certified range")
    if (unknown := high - low >= widest).any():
        axes.plot(values[unknown], error[unknown], "wo", markersize=2, zorder=3)
        axes.plot([], [], "ko", markersize=4, mfc="none", label="no certified range")
    name = f"{_method(selection)} {metric.replace('_', ' ')}" + " (%)" * bool(unit)
    axes.set(xscale="log", xlabel="C", ylabel=name, ylim=limits)
    axes.grid(alpha=0.3)
    if legend:
        axes.legend(frameon=False)
    return axes


def _method(selection: Selection) -> str:
    if selection.folds is not None:
        return f"{selection.folds.max() + 1}-fold"
    return selection.method.replace("_", "-")
