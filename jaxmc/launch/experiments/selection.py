"""The `select` experiment: C and norm_order by held-out error, and the final fit."""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import numpy as np

from jaxmc import selection
from jaxmc.data.dataset import class_indices, find_classes
from jaxmc.launch.config import Config
from jaxmc.launch.experiments import fit
from jaxmc.launch.inputs import job as jobs
from jaxmc.launch.inputs import problem
from jaxmc.launch.inputs.job import BadDataError, Job
from jaxmc.launch.reports import fits
from jaxmc.launch.reports.report import Report, format_interval
from jaxmc.launch.runtime import progress
from jaxmc.launch.runtime.site import Site
from jaxmc.problems._make_problem import _regularization
from jaxmc.selection._folds import assign_folds

_METHODS = {"leave_one_out": "leave-one-out", "k_fold": "k-fold", "validation": "validation"}


def prepare(config: Config) -> Job:
    """The job of a fit, once what `select` would refuse has been refused."""
    job = jobs.prepare(config)
    train, table = job.train, config.select
    if table.metric == "balanced_error" and not train.classes:
        raise ValueError('select.metric cannot be "balanced_error": a list has no classes.')
    try:
        for value in table.C or ():
            _regularization(None, value, len(train), np.dtype(config.dtype))
        if (folds := _folds(job)) is not None:
            assign_folds(folds, config.seed, train.y, train.weights)
    except ValueError as error:
        raise problem.in_config_words("[select]", error) from None
    if config.model.C is None and config.model.lam is None:
        return job
    unused = "model.C and model.lam are not used; select.C has the values to try"
    return dataclasses.replace(job, notes=[*job.notes, unused])


def files(job: Job) -> list[str]:
    return [*fit.files(job), "selection.csv", "selection.png", fits.FILE]


def run(job: Job, site: Site) -> Report:
    """Tries every point, and reports on them and on the fit of all training rows at the best."""
    del site
    # The report says the same in the words of the config.
    with warnings.catch_warnings(action="ignore", category=selection.SelectionWarning):
        found = _select(job)
    model = dataclasses.replace(job.config.model, norm_order=found.norm_order)
    config = dataclasses.replace(job.config, model=model)
    final = dataclasses.replace(job, config=config, problem=found.problem)
    report = fit.report_on(final, jax.device_get(found.solution))

    best = {name: column[found.best] for name, column in found.table.items()}
    results = {"method": found.method, "metric": found.metric, **best, "at_edge": found.at_edge}
    results |= {"certified": found.certified, "converged": found.converged}
    lines = [{"fit": "held_out" if "fold" in line else "full"} | line for line in found.fits]
    if found.method == "k_fold":  # Only there does the final fit start from nothing.
        results["fit_seconds"] = lines[-1]["seconds"]
    rows = report.tables["rows.csv"]
    if found.method != "validation":
        rows = rows | {"held_out_prediction": job.train.names(found.predictions[found.best])}
    if found.folds is not None:
        is_given = config.select.folds == "data"
        rows = rows | {"fold": job.train.data.per_example("fold") if is_given else found.folds}
    chosen = np.arange(len(found.predictions)) == found.best
    metric = f"{_METHODS[found.method]} {found.metric.replace('_', ' ')}"
    choice = f"C = {found.C:g}, norm_order = {found.norm_order:g}"
    shortfalls = []
    if failed := np.count_nonzero(~found.table["converged"]):
        shortfalls.append(
            f"{failed} of {len(chosen)} points did not converge, so trust only their ranges in "
            "selection.csv. Raise solver.max_steps, or scale the data. An exact tie between two "
            "classes is never decided."
        )
    return fits.with_fits(report, lines).extended(
        results={"selection": results, "converged": found.converged}
        | ({"loo_error": best["error"]} if found.loo is not None else {}),
        tables={"rows.csv": rows, "selection.csv": found.table | {"chosen": chosen}},
        plots={"selection.png": functools.partial(selection.plot, found, legend=False)},
        summary=[("selected", f"{choice}, by a {metric} of {best[found.metric]:.2%}")],
        details=[_table(found, bool(job.train.classes))],
        warnings=[_edge(found)] if found.at_edge else [],
        shortfalls=shortfalls,
    )


def _edge(found: selection.Selection) -> str:
    values = np.unique(found.table["C"])
    key = "C" if len(values) > 1 and found.C in values[[0, -1]] else "norm_order"
    value = getattr(found, key)
    return f"the best {key}, {value:g}, is at the edge of the grid; extend select.{key} beyond it."


def _folds(job: Job) -> Any:
    if job.config.select.folds != "data":
        return job.config.select.folds
    if (names := job.train.data.per_example("fold")) is None:
        raise ValueError('folds = "data" needs data.fold, the column that has each row\'s fold.')
    return class_indices(names.tolist(), find_classes(names))


def _select(job: Job) -> selection.Selection:
    config, train, held = job.config, job.train, job.validation
    validation = None
    if held is not None:
        # A label that training lacks is an error at every point, so it cannot help to choose.
        validation = held.arrange(held.data.x), held.y.clip(0), held.weights * (held.y >= 0)
    try:
        with progress.bar("selecting", total=1, unit="") as update:
            return selection.select(
                train.arrange(train.data.x),
                train.y,
                C=config.select.C,
                norm_order=config.select.norm_order or config.model.norm_order,
                folds=_folds(job),
                seed=config.seed,
                validation=validation,
                metric=config.select.metric,
                scaling=config.data.scale,
                intercept=config.data.intercept and bool(train.classes),
                kernel=problem.make_kernel(config.model),
                weights=train.weights,
                class_weight=problem.class_factors(config.model, train.classes),
                solver=job.solver,
                tol=config.solver.tol,
                max_steps=config.solver.max_steps,
                refine=config.select.refine,
                progress=update,
                **problem.shared_arguments(config, train),
            )
    except ValueError as error:
        raise BadDataError(*problem.in_config_words("[select]", error).args) from None


def _table(found: selection.Selection, has_classes: bool) -> list[list[str]]:
    """Each rate is shown as its certified range, or as an estimate where it has none."""
    table, metrics = found.table, ["error", "balanced_error"][: 1 + has_classes]
    lines = [["C", "norm_order", *(metric.replace("_", " ") for metric in metrics), ""]]
    for at, (value, order) in enumerate(zip(table["C"], table["norm_order"], strict=True)):
        line = [f"{value:g}", f"{order:g}"]
        for metric in metrics:
            ends = table[f"{metric}_low"][at], table[f"{metric}_high"][at]
            is_open = ends[1] - ends[0] >= 1
            line.append(
                f"about {table[metric][at]:.2%}" if is_open else format_interval(ends, ".2%")
            )
        remarks = ["chosen"] * (at == found.best) + ["not converged"] * (not table["converged"][at])
        lines.append([*line, ", ".join(remarks)])
    return lines
