"""What a user can see of a stored thing, through public names alone.

The release's view is the values.json of the stored archive. The tests compare today's with it.
"""

import dataclasses
import inspect

import jax
import numpy as np
import pandas as pd
import scipy.sparse

import jaxmc

NAMES = ["sepal length", "sepal width", "petal length", "petal width"]
NEW_ROWS = np.array([[5.0, 3.4, 0.0, 0.2], [6.1, 2.8, 4.2, 1.3], [6.9, 3.1, 5.8, 2.3]])
_OF_SOLUTION = "params dual primal_value dual_value gap steps status converged"
_OF_LOO = """rows scores margin score_error loss loss_error distance distance_error prediction
certified converged refitted error error_interval"""


def plain(value):
    """As JSON holds it. A loss, a kernel or a solver is its class's name and its parameters."""
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"class": type(value).__name__.lstrip("_")} | plain(fields)
    if isinstance(value, dict):
        return {str(key): plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    return value.__name__ if inspect.isfunction(value) else np.asarray(value).tolist()


def attributes(thing, names):
    return {name: plain(getattr(thing, name)) for name in names.split()}


def new_rows(name):
    """The input for the fixture of this name."""
    if "precomputed" in name:
        return np.cos(np.arange(90.0).reshape(3, 30))
    if "candidates" in name:
        return jaxmc.Candidates(np.stack([NEW_ROWS, -NEW_ROWS]), np.tri(3, dtype=bool)[1:])
    if "chain" in name:
        return jaxmc.Chain(NEW_ROWS[:, :2] - 4, np.array([1, 2]))
    if "frame" in name:
        return pd.DataFrame(NEW_ROWS, columns=NAMES)
    return scipy.sparse.csr_array(NEW_ROWS) if "sparse" in name else NEW_ROWS


def of_model(model, x):
    seen = attributes(model, "labels feature_names index_base cost_sensitive")
    seen |= {"loss": model.loss.name, "dtype": str(model.params.dtype)}
    if not isinstance(model.loss, jaxmc.Composite):
        seen["loss"] = plain(model.loss)
    seen |= {"scores": plain(jaxmc.scores(model, x)), "predict": plain(jaxmc.predict(model, x))}
    if isinstance(model.loss, jaxmc.MaxEnt) and not model.cost_sensitive:
        seen["probabilities"] = plain(jaxmc.probabilities(model, x))
    return seen


def of_estimator(estimator, x):
    seen = {"parameters": plain(estimator.get_params())}
    if not hasattr(estimator, "classes_"):
        return seen
    seen |= attributes(estimator, "classes_ n_features_in_ n_iter_")
    for name in ("coef_", "intercept_", "feature_names_in_"):
        if hasattr(estimator, name):
            seen |= attributes(estimator, name)
    for name in ("decision_function", "predict", "predict_proba"):
        if hasattr(estimator, name):
            seen[name] = plain(getattr(estimator, name)(x))
    parts = {"model_": estimator.model_, "solution_": estimator.solution_, "loo_": estimator.loo_}
    return seen | {name: of(part, x) for name, part in parts.items() if part is not None}


def of_selection(selection, x):
    names = "table best method metric predictions folds at_edge C norm_order converged certified"
    problem, solution = selection.problem, selection.solution
    seen = attributes(selection, names) | {"model": of_model(selection.model, x)}
    seen["objective"] = plain(jax.jit(jaxmc.primal_objective)(problem, solution.params))
    return seen | ({} if selection.loo is None else {"loo": of(selection.loo, x)})


def of(thing, x):
    """`x` is the input to predict on."""
    if isinstance(thing, jaxmc.sklearn.Classifier):
        return of_estimator(thing, x)
    if isinstance(thing, jaxmc.Solution):
        return attributes(thing, _OF_SOLUTION)
    if isinstance(thing, jaxmc.LeaveOneOut):
        return attributes(thing, _OF_LOO) | {"solution": of(thing.solution, x)}
    if isinstance(thing, jaxmc.selection.Selection):
        return of_selection(thing, x)
    if isinstance(thing, jaxmc.selection.Audit):
        return attributes(thing, "rows label suggested margin margin_error disputed certified")
    return of_model(thing, x)


def arguments(function):
    """Each public parameter as "name", "name=default" or, if keyword-only, "*name=default"."""
    listed = []
    for name, parameter in inspect.signature(function).parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not variadic and not name.startswith("_"):
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            listed.append("*" * (parameter.kind == parameter.KEYWORD_ONLY) + name + default)
    return listed
