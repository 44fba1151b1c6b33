"""The held-out error of selection itself."""

import inspect
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit

from jaxmc.losses import Loss
from jaxmc.metrics._scores import Scores, why_no_probabilities
from jaxmc.selection._checkpoints import Checkpoints
from jaxmc.selection._folds import pooled
from jaxmc.selection._path import examiner, follow
from jaxmc.selection._result import NestedSelection, is_certified, warn
from jaxmc.selection._select import Search, beyond_edge, select
from jaxmc.selection._splits import LeftOut, Splits
from jaxmc.selection._verdict import HeldOut, Trial, measure

# The units of progress in an outer fold.
_STEPS = 100


def nested(
    x: Any, y: Any, *, outer: Any = 5, groups: Any = None, **options: Any
) -> NestedSelection:
    """Runs `select` on the training rows of each outer fold, and judges its model on the others.

    The scaling, a kernel's "scale", the class weights, the automatic grid and the choice of C and
    norm_order never see the rows on which they are judged.

    Args:
        x: raw features, as for `select`.
        y: labels of any kind.
        outer: the outer folds, in any form that `select` takes as `folds`.
        groups: a number or text for each row. A group stays together in both loops.
        options: those of `select`, except `validation`. `folds` is then for the inner loop, and
            `seed` for both.

    Warns:
        SelectionWarning: if a choice is at the edge of its grid, or a fit did not converge.
    """
    bound = inspect.signature(select).bind(x, y, groups=groups, **options)
    bound.apply_defaults()
    if options.get("validation") is not None:
        raise ValueError("nested takes no validation: its inner loop holds out training rows")
    search, seed = Search(**bound.arguments), bound.arguments["seed"]
    splits = search.sample.split(outer, seed, "outer")
    inner = search.sample.within(splits, options.get("folds"), seed)
    weights, count = search.training.weights, len(inner)

    trials, choices = [], []
    for fold, holding in enumerate(inner):

        def progress(done: int, total: int, fold: int = fold) -> None:
            search.progress(fold * _STEPS + (_STEPS - 1) * done // total, count * _STEPS)

        kept, held = splits.weights(fold, weights), splits.held(fold)
        saved = search.checkpoints.within(kept, holding, held)
        trial, choice = _outer_fold(search, kept, holding, held, progress, saved)
        trials.append(trial._replace(fits=[{"outer_fold": fold} | line for line in trial.fits]))
        choices.append(choice)
        search.progress((fold + 1) * _STEPS, count * _STEPS)
    return _result(search, splits, trials, choices)


def _outer_fold(
    search: Search,
    weights: np.ndarray,
    holding: Splits | LeftOut,
    held: np.ndarray,
    progress: Callable[[int, int], Any],
    checkpoints: Checkpoints,
) -> tuple[Trial, dict[str, Any]]:
    """The verdict on the `held` rows, and how its point was chosen.

    They stay in the problem with no weight, so all outer folds have one shape and one compilation.
    """
    earlier, notes = checkpoints.load_trial(), checkpoints.within("choice").load()
    if earlier is not None and notes is not None:
        return earlier, json.loads(notes["choice"].item())
    choice = search.choose(weights, holding, progress, checkpoints)
    problem, point = choice.prepared.problem, choice.path[choice.best]
    precise = why_no_probabilities(problem) is None
    settings = search.settings._replace(scores=True, precise=precise)
    common = [point], examiner(problem), (held,), search.training.weights, settings
    (trial,) = follow(problem, *common, Checkpoints(None), choice.trial.solution)
    fits = choice.fits + [point._asdict() | line for line in trial.fits]
    trial = Trial(trial.verdict, trial.shortfall or choice.shortfall, fits)
    table = {name: column.tolist() for name, column in choice.table.items()}
    summary = {"table": table, "best": choice.best, "edge": beyond_edge(choice.path, point)}
    checkpoints.within("choice").save({"choice": json.dumps(summary)})
    checkpoints.save_trial(trial)
    return trial, summary


def _result(
    search: Search, splits: Splits, trials: list[Trial], choices: list[dict[str, Any]]
) -> NestedSelection:
    problem, metric = search.whole.problem, search.metric
    loss = None if why_no_probabilities(problem) else problem.loss

    def rates(trial: Trial, rows: np.ndarray) -> dict[str, float]:
        held = HeldOut(search.sample.labels[rows], search.training.weights[rows], ())
        return measure(trial.verdict, held, search.has_classes, loss)

    tables = [{name: np.array(v) for name, v in choice["table"].items()} for choice in choices]
    lines = []
    for fold, (trial, choice, table) in enumerate(zip(trials, choices, tables, strict=True)):
        best = choice["best"]
        line = {"fold": fold, "C": table["C"][best], "norm_order": table["norm_order"][best]}
        line |= {f"inner_{metric}": table[metric][best]} | rates(trial, splits.held(fold))
        line |= {"certified": is_certified(table, metric, best), "at_edge": bool(choice["edge"])}
        lines.append(line | {"converged": trial.shortfall is None})
    for causes in ([trial.shortfall for trial in trials], [choice["edge"] for choice in choices]):
        if folds := [fold for fold, cause in enumerate(causes) if cause]:
            share = f"{len(folds)} of {len(causes)} outer folds"
            warn(f"in {share}, as in fold {folds[0]}, {causes[folds[0]]}")
    whole = pooled(trials, splits.folds)
    assert whole.verdict.scores is not None
    return NestedSelection(
        table={name: np.array([line[name] for line in lines]) for name in lines[0]},
        metrics=rates(whole, splits.rows),
        rows=splits.rows,
        folds=splits.folds,
        scores=whole.verdict.scores,
        score_error=whole.verdict.score_error,
        prediction=whole.verdict.prediction,
        probabilities=None if loss is None else _probabilities(whole.verdict.scores, loss),
        labels=search.training.labels,
        inner=tables,
        fits=whole.fits,
    )


def _probabilities(scores: np.ndarray, loss: Loss) -> np.ndarray:
    return expit(Scores.of(scores, np.zeros(len(scores)), scores != -np.inf).log_odds(loss).value)
