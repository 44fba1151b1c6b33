"""Means, standard errors and paired differences over one axis of a sweep."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmc.launch.config.views import Summary

DIFFERENCE = "_difference"


class Groups(NamedTuple):
    """Frames with a row for each group of points that differ only in the axis of repeats.

    Attributes:
        values: of the other axes; "" where an axis's key does not apply.
        counts: the `repeats` that gave results, the `unconverged` among them, and the `failed`.
        mean: of each column, and of each column + DIFFERENCE; NaN unless every repeat has a number,
            since a mean of the others would be biased.
        error: the standard error; NaN for one repeat.
        doubtful: whether a mean rests on an unconverged point, here or in the baseline.
    """

    values: pd.DataFrame
    counts: pd.DataFrame
    mean: pd.DataFrame
    error: pd.DataFrame
    doubtful: pd.DataFrame

    def to_columns(self) -> dict[str, list[Any]]:
        """Those of summary.csv."""
        columns = {**self.values, **self.counts}
        for name in self.mean:
            columns |= {name: self.mean[name], f"{name}_se": self.error[name]}
        return {name: [None if pd.isna(x) else x for x in columns[name]] for name in columns}

    def to_table(self, columns: Sequence[str]) -> list[list[str]]:
        """For the terminal: these columns, and their differences."""
        names = [name for name in self.mean if name.removesuffix(DIFFERENCE) in columns]
        header = ["difference" if name.endswith(DIFFERENCE) else name for name in names]
        table = [[*self.values, *header, ""]]
        for at, (repeats, unconverged, failed) in self.counts.iterrows():
            counts = {"not converged": unconverged, "failed": failed}
            remarks = [f"{n} of {repeats + failed} {what}" for what, n in counts.items() if n]
            if self.doubtful.loc[at].any() and not unconverged:
                remarks.append("its baseline has not converged")
            cells = [_text(name, self.mean[name][at], self.error[name][at]) for name in names]
            table.append([*map(str, self.values.loc[at]), *cells, ", ".join(remarks)])
        return table


def summarise(
    sweep: Mapping[str, list[Any]], axes: Sequence[str], columns: Sequence[str], spec: Summary
) -> Groups:
    """The groups of the columns of sweep.csv, in the order of their first points."""
    points, kept = pd.DataFrame(sweep, dtype=object), [axis for axis in axes if axis != spec.over]
    group = points.groupby(kept, sort=False).ngroup() if kept else pd.Series(0, points.index)
    done = points["failure"].isna()
    short = done & (points["converged"].eq(False) if "converged" in points else False)
    numbers, doubts = pd.DataFrame(index=points.index), pd.DataFrame(index=points.index)
    base = _baselines(points[list(axes)], spec.baseline) if spec.baseline else None
    for name, column in points.reindex(columns=columns).items():
        numbers[name] = [float(x) if isinstance(x, int | float) else np.nan for x in column]
        doubts[name] = short
        if base is not None:
            numbers[name + DIFFERENCE] = numbers[name] - numbers[name].reindex(base).to_numpy()
            doubts[name + DIFFERENCE] = short | short.reindex(base, fill_value=False).to_numpy()
    counts = pd.DataFrame({"repeats": done, "unconverged": short, "failed": ~done})
    counts, repeats = counts.groupby(group).sum(), numbers.where(done, axis=0).groupby(group)
    is_whole = repeats.count().eq(counts["repeats"], axis=0)
    mean, error = repeats.mean().where(is_whole), repeats.sem().where(is_whole)
    values = points.loc[~group.duplicated(), kept].reset_index(drop=True)
    return Groups(values, counts, mean, error, doubts.groupby(group).any() & mean.notna())


def _baselines(points: pd.DataFrame, baseline: Mapping[str, Any]) -> np.ndarray:
    """For each point, the baseline's point with its values of the other axes; else −1."""
    is_base = (points[list(baseline)] == pd.Series(baseline, dtype=object)).all(axis=1).to_numpy()
    others, base = points.drop(columns=list(baseline)).to_numpy(), np.full(len(points), -1)
    # By the axes that apply to them: one max hinge is the baseline of every maxent scale.
    applies = others != ""
    for axes in dict.fromkeys(map(tuple, applies[is_base])):
        values = list(map(tuple, others[:, list(axes)]))
        alike = np.flatnonzero(is_base & (applies == axes).all(axis=1))
        index = {values[at]: int(at) for at in alike}
        base = np.where(base < 0, [index.get(value, -1) for value in values], base)
    return np.where(is_base, -1, base)


def is_rate(name: str) -> bool:
    """Whether a column is a share of rows, and so is shown in percent."""
    name = name.removesuffix(DIFFERENCE)
    return name.endswith("error") and not name.endswith(("score_error", "distance_error"))


def _text(name: str, mean: float, error: float) -> str:
    sign = "+" if name.endswith(DIFFERENCE) else ""
    specs = (".2%", ".2%") if is_rate(name) else (".4g", ".2g")
    margin = "" if np.isnan(error) else f" ± {error:{specs[1]}}"
    return "" if np.isnan(mean) else f"{mean:{sign}{specs[0]}}{margin}"
