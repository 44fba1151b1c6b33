"""The experiments that ask about test rows: influence and prediction sets."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from launch.runs import (
    NAMES,
    OUT,
    SPECIES,
    X,
    Y,
    iris_table,
    logistic_regression,
    results,
    standardised,
    write_table,
)

pytestmark = pytest.mark.usefixtures("no_plots")
FILES = "--config.data.train=a.csv --config.data.test=new.csv"
INFLUENCE, SETS = (f"--config.experiment={name}" for name in ("influence", "prediction_sets"))
# As many as iris has rows, so that the shipped configs share the compilations.
NEW = (X + np.random.default_rng(0).normal(size=X.shape) * 0.3).round(3)
LABELS = np.where(np.arange(150) % 7 == 0, "", SPECIES[Y])


@pytest.fixture(autouse=True)
def tables(launch):
    write_table("a.csv", iris_table(id=[f"t{n}" for n in range(150)], species=SPECIES[Y]))
    new = dict(zip(NAMES, NEW.T, strict=True)) | {"id": [f"q{n}" for n in range(150)]}
    write_table("new.csv", new | {"species": LABELS})
    write_table("bare.csv", new)


@pytest.fixture(scope="module")
def refits():
    """The probabilities of the new rows under the full fit, and of them and the removed row under
    each fit without a row."""
    x = standardised()
    new = np.column_stack([(NEW - X.mean(0)) / X.std(0), np.ones(150)])
    fits = [logistic_regression(np.delete(x, k, 0), np.delete(Y, k)) for k in range(150)]
    own = np.array([fit.predict_proba(x[[k]])[0, Y[k]] for k, fit in enumerate(fits)])
    without = np.array([fit.predict_proba(new) for fit in fits])
    return logistic_regression(x, Y).predict_proba(new), without, own


@pytest.mark.parametrize("flags", ["target=prediction", "tol=1e-4"])
def test_the_listed_rows_agree_with_refits(launch, refits, flags):
    printed = launch(f"{INFLUENCE} {FILES} --config.influence.top=3 --config.influence.{flags}")
    (full, without, _), lines = refits, pd.read_csv(OUT / "influence.csv")
    target = np.where((LABELS == "") | ("prediction" in flags), full.argmax(1), Y)
    exact = np.log(full / without)[:, np.arange(150), target].T
    query, row = lines["query_row"], lines["row"]
    assert lines["query_target"].tolist() == SPECIES[target[query]].tolist()
    assert (lines["query_id"] + lines["id"] == "q" + query.map(str) + "t" + row.map(str)).all()
    assert (abs(lines["loss_change"] - exact[query, row]) <= lines["error"] + 1e-7).all()
    gains = np.where(lines["effect"] == "helpful", 1, -1)[:, None] * exact[query]
    own = gains[np.arange(len(row)), row]
    assert (own[lines["sign_certified"]] > 0).all()
    assert ((gains > own[:, None] + 1e-7).sum(1)[lines["top_certified"]] < 3).all()
    assert len(lines) == 150 * 6 == results()["influence"]["num_listed"]
    assert "most harmful id" in printed.out
    if "tol" in flags:
        assert lines["error"].max() <= 1e-4
        assert lines["top_certified"].mean() > 0.5


def test_influence_that_is_out_of_time_exits_3(launch):
    keys = "--config.influence.tol=1e-9 --config.influence.max_seconds=1e-9"
    printed = launch(f"{INFLUENCE} {FILES} --config.data.test=bare.csv {keys}", status=3)
    assert "above influence.tol" in printed.err
    assert (results()["converged"], "test_error" in results()) == (False, False)


def test_sets_agree_with_refits(launch, refits):
    _, without, own = refits
    exact = (own[:, None, None] > without).sum(0) < 0.98 * 151
    launch(f"{SETS} {FILES} --config.prediction_sets.alpha=0.02")
    lines, found = pd.read_csv(OUT / "sets.csv"), results()["prediction_sets"]
    np.testing.assert_array_equal(lines[[f"in_{name}" for name in SPECIES]], exact)
    assert lines["set"].fillna("").tolist() == [" | ".join(SPECIES[row]) for row in exact]
    assert lines["covered"].isna().tolist() == (LABELS == "").tolist()
    coverage = exact[np.arange(150), Y][LABELS != ""].mean()
    assert [found["coverage"], *found["coverage_interval"]] == pytest.approx([coverage] * 3)
    assert found["mean_size"] == pytest.approx(exact.sum() / 150)
    assert found["mean_size"] > 1

    Path("who.txt").write_text("a\nb\n" * 75)
    bare = "--config.data.test=bare.csv --config.data.subject_file=who.txt --overwrite"
    assert "For new subjects it may be lower" in launch(f"{SETS} {FILES} {bare}").err
    assert "coverage" not in results()["prediction_sets"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (INFLUENCE, "needs rows to ask about; set data.test"),
        (f"{INFLUENCE} {FILES} --config.influence.rows=[150]", "influence.rows has 150"),
        (f"{INFLUENCE} {FILES} --config.model.norm_order=1", "model.norm_order: "),
        (f"{SETS} {FILES} --config.model.kernel=precomputed", 'cannot take model.kernel = "pre'),
        (f"{SETS} {FILES} --config.prediction_sets.alpha=0.006", "The least is 1/151"),
        (f"{SETS} {FILES} --config.model.class_weight={{setosa=2}}", "model.class_weight gives"),
        (f"{SETS} {FILES} --config.data.sequence=id", "is for rows and lists"),
    ],
)
def test_bad_input_gets_one_line(launch, flags, message):
    (line,) = launch(flags, status=2).err.splitlines()
    assert message in line
    assert not OUT.exists()
