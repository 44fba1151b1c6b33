"""A table in its own units, through selection, the estimator and the launcher."""

import warnings

import numpy as np
import pytest
import scipy.sparse
from launch.conftest import launch, no_plots  # noqa: F401
from launch.runs import OUT, column, results, write_table
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import jaxmc
from jaxmc.sklearn import Classifier

RNG = np.random.default_rng(0)
X = np.column_stack([RNG.integers(1990, 2020, 100), RNG.normal(size=100)])
Y = np.digitize(X[:, 0] + RNG.normal(size=100), [2000, 2010])


def peer(C=1.0):
    return LogisticRegression(C=C, solver="newton-cholesky", tol=1e-12)


def free(**options):
    return Classifier("max_ent", fit_intercept="free", tol=1e-13, **options)


def test_probabilities_are_those_of_logistic_regression(tmp_path):
    weights = np.arange(100) % 3
    centred = X - [2005, 0]
    expected = peer().fit(centred, Y, weights).predict_proba(centred)
    for x in (centred, scipy.sparse.csr_array(centred), centred + 1500, X):
        fitted = free(warm_start=True).fit(x, Y, weights)
        assert abs(fitted.predict_proba(x) - expected).max() < 1e-6
    assert np.allclose(X @ fitted.coef_.T + fitted.intercept_, fitted.decision_function(X))
    assert fitted.fit(X, Y, weights).n_iter_ <= 1
    jaxmc.save(fitted.model_, tmp_path / "model.npz")
    assert abs(jaxmc.probabilities(jaxmc.load(tmp_path / "model.npz"), X) - expected).max() < 1e-6


def test_true_warns_only_where_it_hurts():
    for loss in ("max_ent", "max_hinge"):
        with pytest.warns(UserWarning, match='fit_intercept="free"'):
            assert Classifier(loss).fit(X, Y).score(X, Y) < 0.7
        with warnings.catch_warnings(action="error"):
            assert Classifier(loss, fit_intercept="free").fit(X, Y).score(X, Y) > 0.9
            assert Classifier(loss).fit(X - X.mean(0), Y).score(X - X.mean(0), Y) > 0.9


def test_a_rare_class_keeps_its_share():
    rare, x = np.where(np.arange(100) < 2, 2, Y % 2), X[:, 1:]
    assert free(C=0.02).fit(x, rare).predict_proba(x)[:, 2].mean() == pytest.approx(0.02, abs=1e-6)
    with pytest.warns(UserWarning, match="rare class"):
        assert Classifier("max_ent", C=0.02).fit(x, rare).predict_proba(x)[:, 2].mean() > 0.1


@pytest.mark.filterwarnings("ignore:the best C")
def test_selection_decides_every_held_out_row():
    options, folds = (
        {"loss": jaxmc.MaxEnt(), "C": [0.01, 1], "intercept": "free"},
        np.arange(100) % 4,
    )
    centred = X - [2005, 0]
    by_folds = jaxmc.selection.select(X, Y, folds=folds, **options)
    validated = jaxmc.selection.select(X, Y, validation=(X[:40] + 1, Y[:40]), **options)
    for at, C in enumerate(options["C"]):
        expected = cross_val_predict(peer(C), centred, Y, cv=PredefinedSplit(folds))
        assert np.array_equal(by_folds.predictions[at], expected)
        expected = peer(C).fit(centred, Y).predict(centred[:40] + 1)
        assert np.array_equal(validated.predictions[at], expected)
    for found in (by_folds, validated):
        assert np.array_equal(found.table["error_low"], found.table["error_high"])
        assert np.mean(jaxmc.predict(found.model, X) == Y) > 0.9
    lone = np.where(np.arange(100) == 0, 2, Y.clip(0, 1))
    with pytest.raises(ValueError, match="infinite at every point"):
        jaxmc.selection.select(X, lone, folds=folds, metric="log_loss", **options)
    with pytest.raises(ValueError, match='True, False or "free"'):
        jaxmc.selection.select(X, Y, **options | {"intercept": "Free"})


@pytest.mark.usefixtures("no_plots")
def test_the_launcher_takes_the_key(launch):  # noqa: F811
    write_table("years.csv", {"year": X[:, 0], "noise": X[:, 1], "label": Y})
    flags = "--config.data.train=years.csv --config.data.scale=none --overwrite"
    assert 'data.intercept = "free"' in "".join(launch(flags))
    flags += " --config.data.intercept=free"
    launch(f"{flags} --config.solver.tol=1e-12")
    assert column("certified", str).tolist() == ["true"] * 100
    launch(f"{flags} --config.experiment=leave_one_out")
    error, row = results()["loo_error"], np.argmin(column("margin"))
    assert results()["train_error"] <= error < 0.2
    centred, others = X - [2005, 0], np.arange(100) != row
    scores = peer().fit(centred[others], Y[others]).decision_function(centred)[row]
    margin = scores[Y[row]] - np.delete(scores, Y[row]).max()
    assert abs(column("margin")[row] - margin) <= column("score_error")[row] + 1e-7
    launch(f"{flags} --config.experiment=select --config.select.C=[1]")
    assert results()["selection"]["error"] == pytest.approx(error)
    expected = peer().fit(centred, Y).predict_proba(centred)
    assert abs(jaxmc.probabilities(jaxmc.load(OUT / "model.npz"), X) - expected).max() < 1e-3
    printed = launch(f"{flags} --config.experiment=leave_one_out --config.model.loss=max_hinge", 2)
    assert "data.intercept: leave-one-out with a free intercept needs" in printed.err
