"""Leaving out subjects and folds, and what is reported of the held-out scores."""

from pathlib import Path

import matplotlib.image
import numpy as np
import pandas as pd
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
from sklearn import metrics

from jaxmc.launch.config import plan
from jaxmc.launch.inputs.job import make_job

LOO = "--config.experiment=leave_one_out"
NAMED = "--config.data.train=a.csv --config.data.subject=who"
WHO = np.array([f"{n % 10:03}" for n in range(150)])


@pytest.fixture(autouse=True)
def table(launch):
    write_table("a.csv", iris_table(who=WHO, species=SPECIES[Y]))
    np.savez("a.npz", X=X, y=Y, who=WHO, fold=np.arange(150) // 5 % 10)


def refitted(groups):
    x, expected = standardised(), np.empty((150, 3))
    for out in (groups == group for group in set(groups)):
        expected[out] = logistic_regression(x[~out], Y[~out]).predict_proba(x[out])
    return expected


def probabilities():
    return pd.read_csv(OUT / "rows.csv").filter(like="probability_").to_numpy()


def test_subjects_agree_with_refits_and_scikit_learns_metrics(launch):
    printed = launch(f"{LOO} {NAMED} --config.loo.score_tol=1e-5")
    expected, found = refitted(WHO), results()
    np.testing.assert_allclose(probabilities(), expected, atol=1e-5)
    np.testing.assert_allclose(column("probability_virginica"), expected[:, 2], atol=1e-5)
    assert column("subject", str).tolist() == WHO.tolist()
    assert (found["left_out"], found["num_groups"], found["num_features"]) == ("subject", 10, 4)
    exact = {
        "error": np.mean(expected.argmax(1) != Y),
        "log_loss": metrics.log_loss(Y, expected),
        "brier": ((expected - np.eye(3)[Y]) ** 2).sum(1).mean(),
        "auc": metrics.roc_auc_score(Y, expected, multi_class="ovr"),
    }
    for name, value in exact.items():
        (low, high), (left, right) = map(
            found["metrics"][name].get, ["certified_ends", "sampling_interval"]
        )
        assert left < low - 1e-8 <= value <= high + 1e-8 < right
    confusion = metrics.confusion_matrix(Y, expected.argmax(1))
    assert found["metrics"]["confusion"] == confusion.tolist()
    np.testing.assert_array_equal(pd.read_csv(OUT / "confusion.csv", index_col=0), confusion)
    classes = pd.read_csv(OUT / "classes.csv", index_col="label")
    assert classes.index.tolist() == SPECIES.tolist()
    np.testing.assert_allclose(classes["precision"], confusion.diagonal() / confusion.sum(0))
    np.testing.assert_allclose(classes["recall_certified_low"], confusion.diagonal() / 50)
    assert "sampling interval, by subjects" in printed.out
    for name in ("confusion.png", "reliability.png"):
        assert matplotlib.image.imread(OUT / name).std() > 0
    # The theorems are about one row.
    assert found["bounds"] == {}
    assert "distance_bound" not in (OUT / "rows.csv").read_text()
    assert not (OUT / "distances.png").exists()


@pytest.mark.usefixtures("no_plots")
class TestRuns:
    @pytest.mark.parametrize(
        "flags", ["10", f"5 {NAMED}", "data --config.data.train=a.npz", "one_of_each_class"]
    )
    def test_folds_agree_with_refits(self, launch, flags):
        printed = launch(f"{LOO} --config.loo.folds={flags}")
        folds = column("fold", int)
        np.testing.assert_allclose(probabilities(), refitted(folds), atol=1e-2)
        counts = pd.crosstab(folds, Y).to_numpy()
        assert np.ptp(counts) == 0 or "data " in flags
        assert len(counts) == {"5": 5, "o": 50}.get(flags[0], 10) == results()["num_groups"]
        assert results()["metrics"]["sampled"] == ("subjects" if NAMED in flags else "rows")
        assert NAMED not in flags or len(set(zip(WHO, folds, strict=True))) == 10
        assert "warning" not in printed.err

    def test_chosen_rows_are_scored_without_their_whole_subject(self, launch):
        Path("who.txt").write_text("\n".join(WHO))
        launch(f"{LOO} --config.data.subject_file=who.txt --config.loo.rows=[70,83,133]")
        np.testing.assert_allclose(probabilities(), refitted(WHO)[[70, 83, 133]], atol=1e-2)

    def test_a_run_goes_on_only_with_the_same_subjects(self, launch):
        run = f"{LOO} --config.data.subject_file=who.txt"
        Path("who.txt").write_text("\n".join(WHO))
        assert "may be far off" in launch(f"{run} --config.loo.max_seconds=1e-9", 3).err
        Path("who.txt").write_text("\n".join(np.roll(WHO, 1)))
        assert "other data" in launch(run, 2).err
        Path("who.txt").write_text("\n".join(WHO))
        assert "may be far off" not in launch(run).err
        np.testing.assert_allclose(probabilities(), refitted(WHO), atol=1e-2)

    def test_a_sweep_tabulates_the_metrics_of_an_audit(self, launch):
        launch(f"--config.experiment=audit {NAMED} --config.sweep.model.C=0.1,1")
        loss = column("metrics.log_loss.certified_ends.high", table="sweep.csv")
        assert loss[0] > loss[1] >= metrics.log_loss(Y, refitted(WHO)) > loss[1] - 1e-2

    def test_an_error_above_chance_is_explained_and_the_remedy_works(self, launch):
        np.savez("noise.npz", X=np.random.default_rng(0).normal(size=X.shape) * 1e-3, y=Y)
        run = f"{LOO} --config.data.train=noise.npz --config.data.scale=none --overwrite"
        assert 'loo.folds = "one_of_each_class"' in launch(run).err
        assert (results()["loo_error"], len(results()["notes"])) == (1, 1)
        assert "guessing" not in launch(f"{run} --config.loo.folds=one_of_each_class").err
        assert results()["loo_error"] == pytest.approx(2 / 3, abs=0.1)
        assert "guessing" not in launch(f"{LOO} --overwrite").err


def job_of(**keys):
    return make_job(plan.load("iris.toml", {"experiment": "leave_one_out"} | keys).config)


def test_splits_keep_subjects_whole():
    keys = {"data.train": "a.csv", "data.subject": "who", "data.num_rows": "60"}
    sets = job_of(**keys, **{"data.test_rows": "20", "data.validation_rows": "0.1"}).sets
    names = [set(examples.data.columns["subject"]) for examples in sets.values()]
    assert [len(examples) for examples in sets.values()] == [60, 30, 15]
    assert sum(map(len, names)) == len(set.union(*names))


def test_leaks_and_lone_classes_are_warned_of():
    keys = {"data.train": "a.npz", "data.subject": "who"}
    (warning,) = job_of(**keys, **{"loo.folds": "data"}).groups.warnings
    assert "is in several folds" in warning
    test = job_of(**keys, **{"data.test_folds": "0"}).sets["test"]
    assert "5 of its subjects, such as '000', are in data.train" in test.data.notes[-1]
    Path("who.txt").write_text("\n".join(np.where(Y == 1, "x", WHO)))
    (warning,) = job_of(**{"data.subject_file": "who.txt"}).groups.warnings
    assert "such as 1, are in one subject only" in warning


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.data.subject_file=one.txt", "data.subject_file gives all training rows"),
        ("--config.data.subject_file=a.npz", "data.subject_file: "),
        ("--config.data.subject=who", "data.subject_file names a file of subjects"),
        ("--config.loo.groups=who", "data.subject names the column"),
        ("--config.loo.folds=151", "loo.folds is 151, and data.train has only 150 rows"),
        ("--config.loo.folds=data", "needs data.fold"),
        (f"{NAMED} --config.loo.folds=11", "only 10 subjects"),
        (f"{NAMED} --config.loo.folds=one_of_each_class", "would part the rows of a subject"),
        (f"{NAMED} --config.data.test_rows=140", "data.test_rows takes whole subjects"),
        (f"{NAMED} --config.data.subject_file=one.txt", "both set"),
    ],
)
def test_bad_groups_get_one_line(launch, flags, message):
    Path("one.txt").write_text("a\n" * 150)
    (line,) = launch(f"{LOO} {flags}", status=2).err.splitlines()
    assert message in line
    assert not OUT.exists()
