"""The `fit` experiment, and the part of every report that describes the full fit."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

import jaxmc
from jaxmc import bounds
from jaxmc.launch import plots, progress
from jaxmc.launch.job import Job, Split
from jaxmc.launch.report import Report
from jaxmc.solvers import Solution

PLOTS = ("margins.png",)


def run(job: Job) -> Report:
    """Fits the model, and reports on each training row."""
    solution = solve(job)
    report = describe(job, solution)
    scores = job.train.x @ np.asarray(solution.params, np.float64)
    margin, prediction = margins(scores, job.train.y), scores.argmax(axis=1)
    # By strong convexity, the exact solution is within this radius of the one found.
    radius = np.sqrt(2 * float(solution.gap) / float(job.problem.lam))
    columns = identify(job, np.arange(len(scores)), prediction) | {
        "margin": margin,
        "loss": np.asarray(_losses(job.problem, scores)),
        "certified": margins(scores, prediction) > radius * np.asarray(job.problem._reach),
    }
    draw = functools.partial(plots.training_margins, margin=margin)
    return dataclasses.replace(report, columns=columns, plots={"margins.png": draw})


def solve(job: Job) -> Solution:
    """The full fit, on the host."""
    table = job.config.solver
    with progress.bar("fitting", total=1, unit="fit") as update:
        solution = jaxmc.solve(job.problem, job.solver, tol=table.tol, max_steps=table.max_steps)
        solution = jax.device_get(solution)
        update(1, 1)
    return solution


@jax.jit
def _losses(problem: jaxmc.Problem, scores: jax.Array) -> jax.Array:
    return problem.loss(scores, problem.labels, mask=problem.mask, cost=problem.cost)


def margins(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The score of each row's label, less that of its best rival."""
    is_label = np.arange(scores.shape[1]) == y[:, None]
    return scores[is_label] - np.where(is_label, -np.inf, scores).max(axis=1)


def identify(job: Job, rows: np.ndarray, prediction: np.ndarray) -> dict[str, Any]:
    """The first columns of rows.csv, in the user's labels."""
    classes = np.array(job.classes, dtype=object)
    return {"row": rows, "label": classes[job.train.y[rows]], "prediction": classes[prediction]}


def describe(job: Job, solution: Solution, loo: jaxmc.LeaveOneOut | None = None) -> Report:
    """A report on the full fit and the bounds, as yet without rows or plots."""
    status = jaxmc.Status(int(solution.status))
    converged = status == jaxmc.Status.CONVERGED
    params = np.asarray(solution.params, np.float64)
    lam, (num_rows, width) = float(job.problem.lam), job.train.x.shape
    results: dict[str, Any] = {
        "num_rows": num_rows,
        "num_features": width - job.scaling.intercept,
        "labels": job.classes,
        "lam": lam,
        "primal_value": float(solution.primal_value),
        "dual_value": float(solution.dual_value),
        "gap": float(solution.gap),
        "steps": int(solution.steps),
        "status": status.name.lower(),
        "converged": converged,
    }
    summary = [
        (
            "data",
            "{num_rows:,} rows, {num_features:,} features, ".format(**results)
            + f"{len(job.classes):,} classes",
        ),
        ("model", f"{job.problem.loss.name}, C = {1 / (lam * num_rows):.6g}, lam = {lam:.6g}"),
        ("objective", "{primal_value:.8g}, gap {gap:.2g}, {status}".format(**results)),
    ]
    model = None
    if np.isfinite(params).all():
        model = dataclasses.replace(
            jaxmc.make_model(job.problem, solution),
            scaling=job.scaling,
            labels=job.classes,
            index_base=job.index_base,
        )
    for name, split in [("train", job.train), ("test", job.test)]:
        if split is not None:
            results[f"{name}_error"] = error = _error(split, params) if model else np.nan
            summary.append((f"{name} error", f"{error:.2%}"))
    applicable = bounds.applicable(job.problem, solution, loo) if model else {}
    results["bounds"] = {name: record(bound) for name, bound in applicable.items()}
    shortfalls = [] if converged else [f"the fit did not converge. {status.advice}"]
    return Report(model, results, {}, {}, summary, shortfalls)


def _error(split: Split, params: np.ndarray) -> float:
    return float(np.mean((split.x @ params).argmax(axis=1) != split.y))


def record(bound: bounds.Bound) -> dict[str, Any]:
    """A bound's entry in results.json."""
    fields = "source quantity kind value terms measured measured_interval error_bound vacuous"
    return {field: getattr(bound, field) for field in fields.split()}
