"""Choosing the point of a grid with the least held-out error."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmc import _inputs, _names
from jaxmc.data.scaling import Method
from jaxmc.loo._demotion import demoted, demoted_solution
from jaxmc.loo._driver import require_need
from jaxmc.loo._lanes import one_blas_thread
from jaxmc.loo._refit import require_uniqueness
from jaxmc.losses import Loss
from jaxmc.models import make_model
from jaxmc.problems import chosen_regularizer
from jaxmc.problems._promotion import promoted
from jaxmc.regularizers import Regularizer
from jaxmc.regularizers._block_norm import has_beta_form
from jaxmc.selection._folds import assign_folds, cross_validate
from jaxmc.selection._grid import Point, SinglePoint, automatic_values, checked_values, make_path
from jaxmc.selection._leave_one_out import leave_each_out
from jaxmc.selection._path import Settings, records, shortfall
from jaxmc.selection._result import Selection, SelectionWarning
from jaxmc.selection._training import Training
from jaxmc.selection._validation import validate
from jaxmc.selection._verdict import HeldOut, Trial, error_rates
from jaxmc.solvers import Solver, _loop
from jaxmc.solvers._solve import solve

# Below this there is no room left to extend a grid of norm orders.
_LEAST_ORDER = 1.01


def select(
    x: Any,
    y: Any,
    *,
    loss: Loss,
    C: Any = None,
    norm_order: Any = 2.0,
    regularizer: Regularizer | None = None,
    folds: Any = None,
    seed: int = 0,
    validation: Any = None,
    metric: str = "error",
    scaling: Method = "none",
    intercept: bool = False,
    kernel: Any = None,
    weights: Any = None,
    class_weight: Any = None,
    mask: Any = None,
    cost: Any = None,
    class_cost: Any = None,
    num_classes: int | None = None,
    gram_budget: float = 2e9,
    solver: Solver | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    refine: bool = True,
    need: str = "predictions",
    progress: Callable[[int, int], Any] | None = None,
) -> Selection:
    """Chooses C and norm_order by exact leave-one-out, or else by `folds` or on `validation`.

    The arguments that are not listed here are those of `make_problem` and `solve`.

    Args:
        x: raw features: dense, SciPy sparse or `Candidates`. The model keeps a frame's names.
        y: labels of any kind. Integers from 0 are the classes' indices. Others are sorted, and
            become `model.labels`.
        C: the values to try. By default 11, over five decades that suit the features' size.
        norm_order: one value, or those to try with every C.
        regularizer: one to use at every C, in place of `norm_order`.
        folds: the number of stratified folds, or an integer for each row that names its fold.
        seed: shuffles the rows before they are dealt into folds.
        validation: `(x, y)`, `(x, y, weights)` or `(x, y, weights, mask)`, with raw features.
        metric: "error" or "balanced_error". The least C wins a tie, then the largest norm_order.
        scaling: "none", "standard", "max_abs" or "unit_norm". Each fold fits its own, and
            leave-one-out holds that of all rows fixed.
        intercept: adds a constant feature of 1, which for a kernel is K + 1.
        kernel: its gamma may be "scale", which is fitted to the rows as the scaling is.
        weights: of the rows, both in training and in the held-out error.
        class_weight: "balanced", or a factor for each class as a list, or by label as a
            dictionary or a Series. It acts in training only.
        refine: whether fits for `folds` or `validation` go on beyond `tol` to decide the held-out
            rows. Without it they are faster, and the errors' intervals are wider.
        need: that of leave-one-out. "estimates" makes no refit, so it is far faster on many
            features and classes, and the errors' intervals are wider.
        progress: called with the work done and the total, as it is done.

    Warns:
        SelectionWarning: if the choice is at the edge of the grid, or a fit did not converge.
    """
    if _inputs.is_traced(jax.tree.leaves((C, norm_order, regularizer, loss))) or _inputs.is_traced(
        x
    ):
        raise ValueError("select cannot be traced: under jit or vmap use jaxmc.solve")
    if folds is not None and validation is not None:
        raise ValueError("give folds or validation, not both")
    require_need(need)
    if need != "predictions" and (folds is not None or validation is not None):
        raise ValueError("need is for leave-one-out: give it without folds or validation")
    if metric not in ("error", "balanced_error"):
        raise ValueError(f'metric must be "error" or "balanced_error", but got {metric!r}')
    if tol is not None:
        tol = float(_inputs.as_scalar(tol, "tol", float, positive=False))
        _inputs.require(tol >= 0, "tol", "non-negative", tol)
    values = None if C is None else checked_values(C, "C")
    regularizer = chosen_regularizer(norm_order, regularizer)
    orders = checked_values(regularizer.norm_order, "norm_order")
    options = {"mask": mask, "cost": cost, "class_cost": class_cost, "num_classes": num_classes}
    # Whatever refuses a norm_order refuses the least.
    options |= (
        {"norm_order": orders[0]} if has_beta_form(regularizer) else {"regularizer": regularizer}
    )
    options |= {"loss": loss, "gram_budget": gram_budget}
    tables = _names.frames(x=x, mask=mask, cost=cost)
    _names.warn_of_row_order(**tables, y=y, weights=weights, folds=folds)
    training = Training(x, y, weights, class_weight, scaling, intercept, kernel, **options)
    has_classes = training.rows.places is None
    if metric == "balanced_error" and not has_classes:
        raise ValueError("candidate lists have no balanced error: a position is no class")

    prepared = training.prepare(training.weights)
    problem, labels = prepared.problem, np.asarray(prepared.problem.labels)
    _loop.resolve(problem, solver, max_steps)
    path = make_path(automatic_values(problem) if values is None else values, orders)
    for end in (path[0], path[-1]):
        end.of(problem)  # Refuses a C beyond the precision's range before anything is fitted.
    given, problem = problem, promoted(problem)
    if problem is not given:
        path, prepared = [SinglePoint(*point) for point in path], prepared._replace(problem=problem)
    common = (
        path,
        Settings(solver, tol, max_steps, refine, need),
        progress or (lambda done, total: None),
    )
    if validation is not None:
        method, held = "validation", validate(training, prepared, validation, *common)
    elif folds is not None:
        folds = assign_folds(folds, seed, labels, training.weights)
        trials = cross_validate(training, problem, folds, *common)
        method, held = "k_fold", HeldOut(labels, training.weights, trials)
    else:
        require_uniqueness(problem)
        trials = leave_each_out(problem, training.weights > 0, *common)
        method, held = "leave_one_out", HeldOut(labels, training.weights, trials)

    with one_blas_thread():
        table, predictions, fits, best, chosen = _tabulate(path, held, metric, has_classes)
    point, solution = path[best], chosen.solution
    if solution is None or (chosen.loo is not None and tol is not None):
        began = time.perf_counter()
        solution = solve(point.like(problem), solver, tol=tol, max_steps=max_steps, init=solution)
        fits += [point._asdict() | line for line in records(solution, began)]
        if cause := shortfall(solution):
            _warn(f"the final fit did not converge. {cause}")
    if edge := _edge(path, point):
        _warn(edge)
    loo = chosen.loo
    if problem is not given:
        both = point.of(given), point.of(problem)
        solution, loo = demoted_solution(solution, *both), loo and demoted(loo, *both, np.inf)
    problem = dataclasses.replace(
        point.of(given),
        feature_names=training.rows.names if prepared.scaling is None else None,
        class_labels=training.labels,
    )
    model = make_model(problem, solution)
    return Selection(
        table=table,
        best=best,
        method=method,
        metric=metric,
        predictions=predictions,
        folds=folds,
        at_edge=bool(edge),
        fits=fits,
        problem=problem,
        solution=solution,
        model=dataclasses.replace(
            model, scaling=prepared.scaling, feature_names=training.rows.names
        ),
        loo=loo,
    )


def _tabulate(
    path: list[Point], held: HeldOut, metric: str, has_classes: bool
) -> tuple[dict[str, np.ndarray], np.ndarray, list[dict[str, Any]], int, Trial]:
    """The table, the predictions, the fits' lines, and the best point with its trial."""
    lines, predictions, failures, fits = [], [], [], []
    leader: tuple[tuple[float, float], int, Trial] | None = None
    for index, (point, trial) in enumerate(zip(path, held.trials, strict=True)):
        rates = error_rates(trial.verdict, held, has_classes)
        lines.append(point._asdict() | rates | {"converged": trial.shortfall is None})
        predictions.append(trial.verdict.prediction)
        fits += [point._asdict() | line for line in trial.fits]
        if trial.shortfall:
            failures.append(
                f"C = {point.C:g}, norm_order = {point.norm_order:g}: {trial.shortfall}"
            )
        if leader is None or (rates[metric], point.C) < leader[0]:
            leader = (rates[metric], point.C), index, trial
    if failures:
        summary = f"{len(failures)} of {len(path)} points did not converge, so trust only their"
        _warn(f"{summary} intervals. At {failures[0]}")
    assert leader is not None
    table = {name: np.array([line[name] for line in lines]) for name in lines[0]}
    return table, np.array(predictions), fits, *leader[1:]


def _edge(path: list[Point], best: Point) -> str | None:
    """What to say if the grid could go on from the best point."""
    for name, floor, ceiling in [("C", 0, np.inf), ("norm_order", _LEAST_ORDER, 2)]:
        value, tried = getattr(best, name), {getattr(point, name) for point in path}
        for end, word, room in [(min, "least", value > floor), (max, "largest", value < ceiling)]:
            if len(tried) > 1 and value == end(tried) and room:
                return (
                    f"the best {name}, {value:g}, is the {word} that was tried: extend the grid "
                    "beyond that edge."
                )
    return None


def _warn(message: str) -> None:
    _names.warn(message, SelectionWarning)
