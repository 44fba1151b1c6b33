"""Means, standard errors and paired differences over one axis of a sweep."""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxmc.launch.config.views import Summary

Line = Mapping[str, Any]
"""Of sweep.csv. An axis whose key does not apply to the point has ""."""
DIFFERENCE = "_difference"


class Estimate(NamedTuple):
    """One repeat has no standard error."""

    mean: float
    error: float | None


class Group(NamedTuple):
    """The points that differ only in the axis of repeats.

    Attributes:
        repeats: those that gave results, of which `unconverged` fell short.
        estimates: by column, and by column + DIFFERENCE; only where every repeat has a number.
        doubtful: the estimates that rest on an unconverged point, here or in the baseline.
    """

    values: dict[str, Any]
    repeats: int
    unconverged: int
    failed: int
    estimates: dict[str, Estimate]
    doubtful: set[str]


def summarise(
    lines: Sequence[Line], axes: Sequence[str], columns: Sequence[str], spec: Summary
) -> list[Group]:
    """The groups, in the order of their first points."""
    kept, members = [axis for axis in axes if axis != spec.over], collections.defaultdict(list)
    for line in lines:
        members[tuple(line[axis] for axis in kept)].append(line)
    baselines = _Baselines(lines, axes, spec.baseline or {})
    groups = []
    for values, points in members.items():
        done = [line for line in points if "failure" not in line]
        bases = [baselines.of(line) for line in done]
        short = sum(not line.get("converged", True) for line in done)
        estimates, doubtful = {}, set()
        for column in columns:
            own, other = _numbers(done, column), _numbers(bases, column)
            if own:
                estimates[column] = _estimate(own)
            if own and other:
                differences = [a - b for a, b in zip(own, other, strict=True)]
                estimates[column + DIFFERENCE] = _estimate(differences)
                if not all(base.get("converged", True) for base in bases):
                    doubtful.add(column + DIFFERENCE)
        named, failed = dict(zip(kept, values, strict=True)), len(points) - len(done)
        doubtful = set(estimates) if short else doubtful
        groups.append(Group(named, len(done), short, failed, estimates, doubtful))
    return groups


class _Baselines:
    """Finds the baseline's point that has a given point's values of all other axes."""

    def __init__(self, lines: Sequence[Line], axes: Sequence[str], baseline: Line) -> None:
        others = [axis for axis in axes if axis not in baseline]
        # By the axes that apply to them: one max hinge is the baseline of every maxent scale.
        self._found: dict[tuple[str, ...], dict[tuple, Line]] = collections.defaultdict(dict)
        for line in lines:
            if baseline and all(line[axis] == value for axis, value in baseline.items()):
                used = tuple(axis for axis in others if line[axis] != "")
                self._found[used][tuple(line[axis] for axis in used)] = line

    def of(self, line: Line) -> Line:
        """Empty for a point that has none, or is one."""
        for used, points in self._found.items():
            if (found := points.get(tuple(line[axis] for axis in used))) is not None:
                return {} if found is line else found
        return {}


def _numbers(lines: Sequence[Line], column: str) -> list[float]:
    """None at all unless each line has one: a mean of the others would be biased."""
    values = [line.get(column, "") for line in lines]
    return list(map(float, values)) if all(isinstance(v, int | float) for v in values) else []


def _estimate(values: list[float]) -> Estimate:
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return Estimate(statistics.fmean(values), error)


def names(columns: Sequence[str], spec: Summary) -> list[str]:
    """Those of the estimates, in order."""
    endings = ["", DIFFERENCE] if spec.baseline else [""]
    return [column + ending for column in columns for ending in endings]


def to_lines(groups: Sequence[Group], shown: Sequence[str]) -> list[dict[str, Any]]:
    """The lines of summary.csv."""
    lines = []
    for group in groups:
        line = group.values | {k: getattr(group, k) for k in ("repeats", "unconverged", "failed")}
        for name in shown:
            line[name], line[f"{name}_se"] = group.estimates.get(name, (None, None))
        lines.append(line)
    return lines


def to_table(groups: Sequence[Group], shown: Sequence[str]) -> list[list[str]]:
    """For the terminal."""
    header = ["difference" if name.endswith(DIFFERENCE) else name for name in shown]
    table = [[*groups[0].values, *header, ""]]
    for group in groups:
        total = group.repeats + group.failed
        counts = {"not converged": group.unconverged, "failed": group.failed}
        remarks = [f"{count} of {total} {what}" for what, count in counts.items() if count]
        if group.doubtful and not group.unconverged:
            remarks.append("its baseline has not converged")
        cells = [_text(name, group.estimates.get(name)) for name in shown]
        table.append([*map(str, group.values.values()), *cells, ", ".join(remarks)])
    return table


def is_rate(name: str) -> bool:
    """Whether a column is a share of rows, and so is shown in percent."""
    name = name.removesuffix(DIFFERENCE)
    return name.endswith("error") and not name.endswith(("score_error", "distance_error"))


def _text(name: str, estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    sign = "+" if name.endswith(DIFFERENCE) else ""
    specs = (".2%", ".2%") if is_rate(name) else (".4g", ".2g")
    error = "" if estimate.error is None else f" ± {estimate.error:{specs[1]}}"
    return f"{estimate.mean:{sign}{specs[0]}}{error}"
