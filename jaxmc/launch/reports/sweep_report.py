"""The findings of a sweep: a line for each point and each fit, the summary and the figure."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from jaxmc.launch.config import schema
from jaxmc.launch.config.plan import Plan
from jaxmc.launch.reports import figure, fits, summary
from jaxmc.launch.reports.report import Report, to_columns

FILES = ["sweep.csv", "summary.csv", fits.FILE, *figure.FILES]
_SHOWN_LINES, _SHOWN_REMARKS = 60, 5
_RATES = ("train_error", "loo_error", "validation_error", "test_error")
# What is the same at every point, or is text.
_NOT_TABULATED = {"format_version", "versions", "device", "num_devices", "num_processes"}
_NOT_TABULATED |= {"source", "quantity", "work", "ran_on"}


def report(plan: Plan, results: Mapping[str, dict[str, Any]], resumed: int) -> Report:
    """From the results.json of each point, by its name."""
    lines, fit_lines = [], []
    for point, (name, fields) in zip(plan.points, results.items(), strict=True):
        values = {"point": name} | {key: _cell(value) for key, value in point.values.items()}
        lines.append(values | dict(_flat(fields)) | values)
        fit_lines += [values | line for line in fits.lines_of(fields)]
    failed = [line for line in lines if "failure" in line]
    short = sum(not line.get("converged", True) for line in lines) - len(failed)
    shortfalls = [f"point {x['point']} failed: {x['failure']}" for x in failed[:_SHOWN_REMARKS]]
    if (more := len(failed) - _SHOWN_REMARKS) > 0:
        shortfalls.append(f"so did {more:,} more; sweep.csv has the reasons.")
    if short:
        shortfalls.append(f"{short:,} of {len(lines):,} points did not converge; see sweep.csv.")
    warnings = [
        f"point {name}: {warning}"
        for name, fields in results.items()
        for warning in fields.get("warnings", [])
    ]
    if (more := len(warnings) - _SHOWN_REMARKS) > 0:
        warnings[_SHOWN_REMARKS:] = [f"the points' results.json files have {more:,} more warnings."]
    tables = {"sweep.csv": to_columns(lines)}
    tables["sweep.csv"].setdefault("failure", [None] * len(lines))
    if fit_lines:
        tables[fits.FILE] = to_columns(fit_lines)
    counts = {"total": len(lines), "resumed": resumed, "failed": len(failed), "unconverged": short}
    overview = Report(
        results={"converged": not shortfalls, "points": counts},
        tables=tables,
        summary=[("points", ", ".join(f"{count:,} {name}" for name, count in counts.items()))],
        shortfalls=shortfalls,
        warnings=warnings,
    )
    return _with_summary(overview, plan)


def _with_summary(overview: Report, plan: Plan) -> Report:
    spec, drawing, present = plan.views.summary, plan.views.figure, overview.tables["sweep.csv"]
    listed = spec.columns or [name for name in _RATES if name in present]
    drawn = [
        name.removesuffix(summary.DIFFERENCE) for row in drawing.rows().values() for name in row
    ]
    columns, axes = list(dict.fromkeys(listed + drawn)), plan.axes
    groups = summary.summarise(present, axes, columns, spec)
    warnings = [
        f"sweep.csv has no column {name}; the nearest is {schema.nearest(name, present)}."
        for name in columns
        if name not in present
    ]
    header = [("summary", f"mean ± standard error over {spec.over}")] * (spec.over in axes)
    if spec.baseline:
        named = ", ".join(f"{axis} = {value}" for axis, value in spec.baseline.items())
        header.append(("differences", f"paired, from {named}"))
    table = groups.to_table([name for name in listed if name in present])
    if (more := len(groups.values) - _SHOWN_LINES) > 0:
        header.append(("not shown", f"the last {more:,} lines of summary.csv"))
    ticks = [value for value in groups.values.get(drawing.x, ()) if value != ""]
    if "x" in (drawing.log or ()) and not figure.suits_log(ticks):
        warnings.append("figure.log is not used for x, which has more than positive numbers.")
    has_figure = drawing.x is not None and groups.mean.notna().any(axis=None)
    return overview.extended(
        tables={"summary.csv": groups.to_columns()},
        files=figure.render(drawing, groups) if has_figure else {},
        summary=header,
        details=[table[: 1 + _SHOWN_LINES]],
        warnings=warnings,
    )


def _flat(results: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in results.items():
        if key in _NOT_TABULATED:
            continue
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif key.endswith(("interval", "ends")) and value:
            yield from zip((f"{prefix}{key}.low", f"{prefix}{key}.high"), value, strict=True)
        elif not isinstance(value, list) and value is not None:
            yield prefix + key, value


def _cell(value: Any) -> Any:
    return "" if value is None else json.dumps(value) if isinstance(value, list | dict) else value
