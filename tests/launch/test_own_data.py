"""Tables and archives through the launcher: weights, folds, and the `predict` experiment."""

from pathlib import Path

import numpy as np
import pytest
from launch.runs import (
    NAMES,
    OUT,
    SPECIES,
    X,
    Y,
    column,
    contents,
    iris_table,
    logistic_regression,
    results,
    standardised,
    write_libsvm,
    write_table,
)
from sklearn.metrics import balanced_accuracy_score

import jaxmc

pytestmark = pytest.mark.usefixtures("no_plots")

TABLE = "--config.data.train=iris.csv --config.solver.tol=1e-12"
NEW = Path("new")
PREDICT = "--config.experiment=predict --config.predict.model=out/model.npz --workdir new"
IDS = [f"00{n}" for n in range(150)]


@pytest.mark.parametrize(
    ("flag", "class_weight"), [("balanced", "balanced"), ("{virginica=3}", {"virginica": 3})]
)
def test_weights_agree_with_scikit_learn(launch, flag, class_weight):
    weights = np.random.default_rng(0).integers(0, 4, 150) * (1 + Y)
    write_table("iris.csv", iris_table(w=weights, id=IDS, species=SPECIES[Y]))
    data = f"{TABLE} --config.data.weight=w --config.data.test=iris.csv"
    printed = launch(f"{data} --config.model.class_weight={flag}")
    repeated = np.repeat(X, weights, axis=0)
    x = np.column_stack([(X - repeated.mean(axis=0)) / repeated.std(axis=0), np.ones(150)])
    rows = np.repeat(np.arange(150), weights)
    peer = logistic_regression(x[rows], SPECIES[Y][rows], class_weight=class_weight)
    model = jaxmc.load(OUT / "model.npz")
    assert (model.feature_names, model.labels) == (NAMES, tuple(SPECIES))
    np.testing.assert_allclose(jaxmc.probabilities(model, X), peer.predict_proba(x), atol=1e-5)
    found = results()
    assert found["test_error"] == pytest.approx(1 - peer.score(x, SPECIES[Y], weights))
    recall = balanced_accuracy_score(SPECIES[Y], peer.predict(x), sample_weight=weights)
    assert found["train_balanced_error"] == pytest.approx(1 - recall)
    assert column("id", str).tolist() == IDS
    assert "'species' is taken for data.label" in printed.err


def test_folds_choose_the_rows_and_keep_their_numbers(launch):
    fold = np.arange(300) % 2
    np.savez("iris.npz", X=np.repeat(X, 2, axis=0), y=np.repeat(Y, 2) * fold, fold=fold)
    data = "--config.data.train=iris.npz --config.data.train_folds=1 --overwrite"
    launch(f"{data} --config.experiment=leave_one_out --config.loo.rows=[299,5]")
    assert (column("row").tolist(), column("label").tolist()) == ([5, 299], [0, 2])
    assert results()["test_error"] == pytest.approx(2 / 3)
    flags = f"{data} --config.experiment=leave_one_out --config.loo.rows=[4]"
    assert "4, which is not trained on" in launch(flags, status=2).err
    assert "share a fold" in launch(f"{data} --config.data.test_folds=0,1", status=2).err
    assert "are 0, 1" in launch(f"{data} --config.data.test_folds=7", status=2).err


def test_other_weights_or_names_make_other_data(launch):
    write_table("iris.csv", iris_table(w=np.ones(150), y=Y))
    launch(f"{TABLE} --config.data.weight=w")
    write_table("iris.csv", iris_table(w=Y + 1, y=Y))
    assert "other data" in launch(f"{TABLE} --config.data.weight=w", status=2).err


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("name", ["new.csv", "new.svm", "new.npz"])
def test_predict_takes_any_format_with_or_without_labels(launch, name, labelled):
    write_table("iris.csv", iris_table(species=SPECIES[Y]))
    launch(TABLE)
    labels = {"y": SPECIES[Y]} if labelled else {}
    shuffled = {key.upper(): values for key, values in reversed(iris_table().items())}
    write_table("new.csv", labels | shuffled | {"id": IDS})
    write_libsvm("new.svm", X, labels.get("y", [""] * 150))
    np.savez("new.npz", X=X, **labels)
    launch(f"{PREDICT} --config.data.test={name}", start="--config out/config.toml")
    expected = logistic_regression(standardised(), Y).predict_proba(standardised())
    found = [column(f"probability_{label}", folder=NEW) for label in SPECIES]
    np.testing.assert_allclose(np.transpose(found), expected, atol=1e-5)
    np.testing.assert_array_equal(column("prediction", str, folder=NEW), column("prediction", str))
    np.testing.assert_allclose(column("lead", folder=NEW)[:50], column("margin")[:50])
    assert results(NEW).get("test_error") == (results()["train_error"] if labelled else None)
    assert set(contents(NEW)) == {"config.toml", "fingerprint.json", "results.json", "rows.csv"}


def test_predict_counts_errors_among_the_rows_that_have_a_label(launch):
    launch()
    labels = np.where(np.arange(150) < 100, "", Y.astype(str))
    write_table("new.csv", iris_table(y=labels))
    launch(f"{PREDICT} --config.data.test=new.csv")
    assert results(NEW)["test_error"] == pytest.approx(np.mean(column("prediction")[100:] != 2))


def test_predict_applies_a_kernel_from_a_config_of_its_own(launch):
    x = standardised()[:, :4]
    np.savez("gram.npz", X=x @ x.T, y=Y)
    gram = "--config.model.kernel=precomputed --config.data.scale=none --config.data.train=gram.npz"
    for flags, test in [("--config.model.kernel=rbf", "iris"), (gram, "gram.npz")]:
        launch(f"{flags} --overwrite")
        text = f'experiment = "predict"\ndata.test = "{test}"\npredict.model = "out"'
        Path("new.toml").write_text(text)
        launch(start="--config new.toml --workdir new --overwrite")
        np.testing.assert_allclose(column("lead", folder=NEW)[:50], column("margin")[:50])
        assert results(NEW)["test_error"] == results()["train_error"]


def test_predict_never_destroys_its_model(launch):
    launch()
    before = contents()
    printed = launch(f"{PREDICT} --config.data.test=iris --workdir out --overwrite", status=2)
    assert "predict.model is in out" in printed.err
    flags = f"{PREDICT} --config.data.test=iris --config.predict.model=out --workdir out"
    assert "predict.model is in out" in launch(f"{flags} --overwrite", status=2).err
    assert contents() == before


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot be read"), (b"PK\x03\x04", "cut off"), (b"a", "not a")]
)
def test_a_bad_model_file_is_refused(launch, content, message):
    OUT.mkdir()
    if content:
        (OUT / "model.npz").write_bytes(content)
    (line,) = launch(f"{PREDICT} --config.data.test=iris", status=2).err.splitlines()
    assert message in line


def test_a_model_of_format_1_still_predicts(launch):
    path = Path(__file__).parents[1] / "data" / "format_1.npz"
    model = jaxmc.load(path)
    x = np.random.default_rng(0).normal(size=(20, len(model.scaling.shift)))
    np.savez("new.npz", X=x)
    launch(f"{PREDICT} --config.predict.model={path} --config.data.test=new.npz")
    expected = [str(model.labels[index]) for index in jaxmc.predict(model, x)]
    assert [text.lstrip("'") for text in column("prediction", str, folder=NEW)] == expected


def test_a_counter_is_an_id_and_a_model_that_has_one_as_a_feature_still_predicts(launch):
    write_table("iris.csv", {"No.": range(1, 151), "class": Y} | iris_table())
    assert "'No.' is taken for the id" in launch(TABLE).err
    assert jaxmc.load(OUT / "model.npz").feature_names == NAMES
    assert column("id", int).tolist() == list(range(1, 151))
    launch(f"{TABLE} --config.data.features=No.,{','.join(NAMES[:3])} --overwrite")
    assert jaxmc.load(OUT / "model.npz").feature_names == ("No.", *NAMES[:3])
    launch(f"{PREDICT} --config.data.test=iris.csv")
    np.testing.assert_allclose(column("lead", folder=NEW)[:50], column("margin")[:50])


def test_labels_kept_as_text_take_weights_and_are_predicted(launch):
    labels = np.array(["1.1", "1.10", "01"])[Y]
    write_table("iris.csv", iris_table(y=labels))
    printed = launch(f"{TABLE} --config.data.text_labels=true --config.model.class_weight={{01=2}}")
    assert "warning" not in printed.err
    assert jaxmc.load(OUT / "model.npz").labels == ("01", "1.1", "1.10")
    launch(f"{PREDICT} --config.data.test=iris.csv")
    assert column("label", str, folder=NEW).tolist() == labels.tolist()
    assert results(NEW)["test_error"] == results()["train_error"]


def test_a_file_of_labels_goes_with_its_own_features_only(launch):
    np.save("x.npy", X)
    np.save("y.npy", SPECIES[Y])
    assert "data.train_labels" in launch("--config.data.train=x.npy", status=2).err
    assert "file of features" in launch("--config.data.train_labels=y.npy", status=2).err
    keys = [f"--config.data.{k}=x.npy --config.data.{k}_labels=y.npy" for k in ("train", "test")]
    launch(" ".join(keys))
    peer = logistic_regression(standardised(), Y)
    assert results()["test_error"] == pytest.approx(1 - peer.score(standardised(), Y))
    launch(f"{PREDICT} --config.data.test=x.npy", start="--config out/config.toml")
    assert "test_error" not in results(NEW)


def test_a_libsvm_test_file_from_0_is_not_shifted(launch):
    x = X * [0, 1, 1, 1]
    np.savez("train.npz", X=x, y=Y)
    write_libsvm("test.svm", x, Y, base=0)
    flags = "--config.data.train=train.npz --config.data.test=test.svm"
    assert "set data.index_base" in launch(flags, status=2).err
    printed = launch(f"{flags} --config.data.index_base=0 --config.data.sheet=2")
    assert results()["test_error"] == results()["train_error"]
    assert "warning: data.sheet is not used" in printed.err
