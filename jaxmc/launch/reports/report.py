"""An experiment's findings, and its forms as JSON, CSV and text."""

import csv
import dataclasses
import io
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxmc.data.dataset import parse_label
from jaxmc.models import Model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxmc.launch.reports.plots import Page

# A spreadsheet takes text that starts with one of these for a formula. The apostrophe, which
# prevents that, is listed too so that the escape can be undone.
_ESCAPED_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """An experiment's findings.

    Attributes:
        results: the fields of results.json.
        model: None if nothing was fitted, or the fit is not finite.
        tables: for each CSV file's name, its columns.
        plots: for each file name, a function that draws on an Axes, or a Page.
        summary: (name, text) lines for the terminal.
        shortfalls: one message for each thing that did not converge.
        warnings: further messages, which leave the exit status at 0.
        notes: explanations of the results.
        details: tables for the terminal, as lines of cells under a header.
        files: further files, as they are written.
    """

    results: dict[str, Any]
    model: Model | None = None
    tables: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    plots: dict[str, "Callable[[Axes], None] | Page"] = dataclasses.field(default_factory=dict)
    summary: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    shortfalls: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    details: list[Sequence[Sequence[str]]] = dataclasses.field(default_factory=list)
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)

    def extended(self, **additions: Any) -> "Report":
        """The report with entries added to the named lists and dictionaries."""
        merged: dict[str, Any] = {}
        for name, more in additions.items():
            old = getattr(self, name)
            merged[name] = old | more if isinstance(old, dict) else [*old, *more]
        return dataclasses.replace(self, **merged)


def to_json(results: Mapping[str, Any]) -> str:
    """Strict JSON: a number that is not finite becomes null.

    >>> json.loads(to_json({"gap": np.float32("inf"), "steps": np.int32(3)}))
    {'gap': None, 'steps': 3}
    """

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            value = value.tolist()
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(plain(results), indent=2, allow_nan=False) + "\n"


def to_csv(columns: Mapping[str, Any]) -> str:
    """One line for each row, under a header. Numbers keep all their digits; None is empty."""

    def cell(value: Any) -> Any:
        if isinstance(value, bool):
            return "true" if value else "false"
        is_risky = isinstance(value, str) and value.startswith(_ESCAPED_STARTS)
        return f"'{value}" if is_risky and isinstance(parse_label(value), str) else value

    cells = [map(cell, np.asarray(column, dtype=object).tolist()) for column in columns.values()]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *zip(*cells, strict=True)])
    return text.getvalue()


def to_columns(lines: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The columns of these lines, with None where a line has no entry."""
    keys = dict.fromkeys(key for line in lines for key in line)
    return {key: [line.get(key) for line in lines] for key in keys}


def to_lines(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The reverse of `to_columns`."""
    return [dict(zip(columns, line, strict=True)) for line in zip(*columns.values(), strict=True)]


def numbers(values: Mapping[str, float]) -> list[tuple[str, str]]:
    """Named numbers as a table for the terminal."""
    return [(name.replace("_", " "), f"{value:.6g}") for name, value in values.items()]


def to_table(lines: Sequence[Sequence[str]]) -> str:
    """Left-aligned columns. Users' text cannot break a line or steer the terminal."""
    lines = [["".join(c if c.isprintable() else " " for c in cell) for cell in x] for x in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def to_text(report: Report) -> str:
    """The summary and the details, the bounds on leave-one-out, and those on the risk."""
    bounds = report.results.get("bounds", {}).values()
    parts = list(map(to_table, [report.summary, *report.details]))
    if loo := [bound for bound in bounds if bound["kind"] != "risk"]:
        caveat = "\nThese count each row with its class weight, and the errors above do not."
        parts.append(_loo_table(loo) + caveat * ("class_weight" in report.results))
    if risk := [bound for bound in bounds if bound["kind"] == "risk"]:
        parts.append(_risk_table(risk, report.results["fitted_to_data"]))
    return "\n\n".join(parts)


def _risk_table(bounds: list[dict[str, Any]], fitted: list[str]) -> str:
    delta = float(bounds[0]["terms"]["delta"])
    lines = [(f"bound, each with probability 1 - {delta:g}", "value", "error on new rows at most")]
    lines += [(bound["source"], f"{bound['value']:.4g}", _error_bound(bound)) for bound in bounds]
    caveat = f"\nThese take {' and '.join(fitted)} for fixed, not fitted to the training rows."
    return to_table(lines) + (caveat if fitted else "")


def _error_bound(bound: dict[str, Any]) -> str:
    if bound["error_bound"] is None:
        return "-"
    return "vacuous" if bound["vacuous"] else f"{bound['error_bound']:.2%}"


def _loo_table(bounds: list[dict[str, Any]]) -> str:
    lines = [("bound", "on", "measured", "at most", "LOO error at most")]
    for bound in bounds:
        measured = "-"
        if bound["measured_interval"] is not None:
            measured = format_interval(bound["measured_interval"], ".4g")
        elif bound["measured"] is not None:
            measured = f"{bound['measured']:.4g}"
        error = _error_bound(bound)
        lines.append((bound["source"], bound["quantity"], measured, f"{bound['value']:.4g}", error))
    return to_table(lines)


def format_interval(ends: Sequence[float], spec: str) -> str:
    """Both ends, or one number where they agree to the digits shown.

    >>> format_interval((0.04, 0.05), ".0%"), format_interval((1.0001, 1.0002), ".3g")
    ('4% to 5%', '1')
    """
    return " to ".join(dict.fromkeys(format(end, spec) for end in ends))
