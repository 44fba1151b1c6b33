"""The `select` and `audit` experiments, against refits with scikit-learn."""

import matplotlib.image
import numpy as np
import pytest
from launch.runs import (
    OUT,
    SPECIES,
    X,
    Y,
    column,
    iris_table,
    logistic_regression,
    results,
    standardised,
    write_table,
)
from sklearn.preprocessing import StandardScaler

import jaxmc

SELECT = "--config.experiment=select"
GRID = [0.001, 0.1, 10]
PATH = f"{SELECT} --config.select.C=0.001,0.1,10"


def table(name, kind=float):
    return column(name, kind, "selection.csv")


def held_out(train, test, C):
    """The predictions of a fit that has its own scaling."""
    x = np.column_stack([StandardScaler().fit(X[train]).transform(X), np.ones(150)])
    return logistic_regression(x[train], Y[train], C=C).predict(x[test])


def test_leave_one_out_chooses_and_the_final_model_is_saved(launch):
    printed = launch(PATH)
    assert table("C").tolist() == GRID
    assert table("chosen", str).tolist() == ["false", "false", "true"]
    assert "edge" in printed.err.splitlines()[-1]
    found, x = results()["selection"], standardised()
    assert (found["C"], found["at_edge"], found["certified"]) == (10, True, True)
    assert found["error"] == pytest.approx(np.mean(column("held_out_prediction") != Y))
    assert results()["loo_error"] == found["error"] == table("error").min()
    for k in np.argsort(column("margin"))[:6]:
        refit = logistic_regression(np.delete(x, k, axis=0), np.delete(Y, k), C=10)
        assert refit.predict(x[[k]]) == column("held_out_prediction")[k]
    expected = logistic_regression(x, Y, C=10).predict_proba(x)
    model = jaxmc.load(OUT / "model.npz")
    np.testing.assert_allclose(jaxmc.probabilities(model, X), expected, atol=1e-2)
    assert "model.C" in results()["fitted_to_data"]
    assert matplotlib.image.imread(OUT / "selection.png").std() > 0


@pytest.mark.usefixtures("no_plots")
class TestHeldOut:
    @pytest.mark.parametrize("folds", ["3", "data --config.data.fold=site"])
    def test_each_fold_fits_its_own_scaling(self, launch, folds):
        write_table("iris.csv", iris_table(site=["a", "b"] * 75, y=Y))
        data = f"--config.data.train=iris.csv --config.data.features={','.join(iris_table())}"
        launch(f"{PATH} {data} --config.select.folds={folds}")
        fold = column("fold", str)
        assert set(fold) == ({"0", "1", "2"} if folds == "3" else {"a", "b"})
        for C, error in zip(GRID, table("error"), strict=True):
            wrong = [held_out(fold != f, fold == f, C) != Y[fold == f] for f in set(fold)]
            assert error == pytest.approx(np.concatenate(wrong).mean())

    def test_a_validation_file_with_the_automatic_grid(self, launch):
        rows = np.arange(60, 120)
        write_table("held.csv", {key: values[rows] for key, values in iris_table(y=Y).items()})
        metric = "--config.select.metric=balanced_error"
        launch(f"{SELECT} --config.data.validation=held.csv {metric}")
        assert len(table("C")) == 11
        for at in (0, 5):
            wrong = held_out(np.arange(150), rows, table("C")[at]) != Y[rows]
            assert table("balanced_error")[at] == pytest.approx(
                wrong[:40].mean() / 2 + wrong[40:].mean() / 2
            )
        assert results()["validation_balanced_error"] == pytest.approx(
            table("balanced_error").min()
        )

    def test_points_that_stop_short_exit_3(self, launch):
        printed = launch(f"{PATH} --config.select.folds=2 --config.solver.max_steps=1", status=3)
        assert "points did not converge" in printed.err
        assert results()["converged"] is False


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.select.folds=151", "from 2 to the 150 rows"),
        ("--config.select.folds=data", "needs data.fold"),
        ("--config.select.norm_order=1,2", "select.norm_order: leave-one-out needs"),
        ("--config.select.C=1e-45 --config.dtype=float32", "finite in float32"),
    ],
)
def test_a_bad_selection_is_refused_before_it_starts(launch, flags, message):
    (line,) = launch(f"{SELECT} {flags}", status=2).err.splitlines()
    assert message in line


def test_the_audit_puts_flipped_labels_first_and_suggests_the_true_ones(launch):
    labels = SPECIES[Y]
    labels[[7, 140]] = "virginica", "setosa"
    write_table("iris.csv", iris_table(id=[f"=plant {n}" for n in range(150)], species=labels))
    flags = "--config.experiment=audit --config.data.train=iris.csv --config.loo.need=predictions"
    printed = launch(flags)

    def ranked(name, kind=str):
        return column(name, kind, "audit.csv")

    first = zip(ranked("row", int)[:2], ranked("id"), ranked("suggested"), strict=False)
    assert set(first) == {(7, "'=plant 7", "setosa"), (140, "'=plant 140", "virginica")}
    np.testing.assert_array_equal(ranked("margin", float), np.sort(column("margin")))
    assert ranked("margin_error", float).max() <= 1e-2
    assert results()["num_disputed"] == np.sum(ranked("disputed") == "true") >= 2
    assert "=plant 140" in printed.out
    assert matplotlib.image.imread(OUT / "audit.png").std() > 0
