"""The record of each fit that an experiment makes, for fits.csv."""

from collections.abc import Iterable, Mapping
from typing import Any

import jaxmc
from jaxmc.launch.reports.report import Report, to_columns
from jaxmc.solvers import Solution
from jaxmc.solvers._record import record

FILE = "fits.csv"


def line(name: str, solution: Solution) -> dict[str, Any]:
    return {"fit": name, **record(solution)}


def with_fits(report: Report, lines: Iterable[Mapping[str, Any]]) -> Report:
    """The report with all the fits of an experiment that makes several."""
    lines = list(lines)
    return report.extended(results={"fits": lines}, tables={FILE: to_columns(lines)})


def with_further_fit(report: Report, name: str, solution: Solution) -> Report:
    """Adds a second fit to the report on a first, which has converged only if this one has."""
    report = with_fits(report, [*lines_of(report.results), line(name, solution)])
    if solution.converged:
        return report
    advice = jaxmc.Status(int(solution.status)).advice
    shortfall = f"the {name} fit did not converge. {advice}"
    return report.extended(results={"converged": False}, shortfalls=[shortfall])


def lines_of(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those of any results.json."""
    if "fits" in results or "status" not in results:
        return results.get("fits", [])
    return [{"fit": "full"} | {k: results[k] for k in ("primal_value", "gap", "steps", "status")}]
