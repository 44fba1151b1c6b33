"""Data frames, Series and labels, at each way into the library."""

import dataclasses
import warnings

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from reference import make_case

import jaxmc
from jaxmc.selection import audit, select

pytestmark = pytest.mark.filterwarnings("ignore:the best .* edge")

CASE = make_case("max_ent", plain=True)
X, Y, NAMES = CASE.x, CASE.y, ["a", "b", "c", "d"]
FRAME = pd.DataFrame(X, columns=NAMES)
SHUFFLED = FRAME[["c", "a", "d", "b"]]
OPTIONS = {"loss": jaxmc.MaxEnt(), "C": 1.0}
COSTS = np.arange(16.0).reshape(4, 4)


def make_problem(x=X, y=Y, **options):
    return jaxmc.make_problem(x, y, **OPTIONS | options)


def model_of(problem):
    """With arbitrary parameters, which takes no solver."""
    params = np.random.default_rng(0).normal(size=problem.params_shape)
    fields = dict.fromkeys(field.name for field in dataclasses.fields(jaxmc.Solution))
    return jaxmc.make_model(problem, jaxmc.Solution(**fields | {"params": params}))


@pytest.mark.parametrize(
    "frame",
    [SHUFFLED, SHUFFLED.assign(note="text"), pa.Table.from_pandas(SHUFFLED), pd.DataFrame(X), X],
)
def test_a_saved_model_matches_columns_by_name(frame, tmp_path):
    jaxmc.save(model_of(make_problem(FRAME)), tmp_path / "model.npz")
    model = jaxmc.load(tmp_path / "model.npz")
    assert model.feature_names == tuple(NAMES)
    expected = X @ model.params
    np.testing.assert_allclose(jaxmc.scores(model, frame), expected)
    np.testing.assert_allclose(jax.jit(lambda m: jaxmc.scores(m, frame))(model), expected)
    np.testing.assert_allclose(jaxmc.scores(model, SHUFFLED.iloc[3]), expected[3])
    np.testing.assert_array_equal(jaxmc.predict(model, frame), expected.argmax(1))


@pytest.mark.parametrize("function", [jaxmc.scores, jaxmc.predict, jaxmc.probabilities])
@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (FRAME.rename(columns={"b": "B"}), "lacks columns that were trained on: 'b'"),
        (FRAME.drop(columns="d"), "lacks columns that were trained on: 'd'"),
        (FRAME[[*NAMES, "c"]], "several columns are called 'c'"),
        (pd.DataFrame(X[:, :3]), "x has 3 features"),
    ],
)
def test_columns_that_cannot_be_matched_are_refused(function, frame, cause):
    with pytest.raises(ValueError, match=cause):
        function(model_of(make_problem(FRAME)), frame)


def test_numbered_columns_are_matched_if_they_are_reordered():
    model = model_of(make_problem(pd.DataFrame(X)))
    for frame in (pd.DataFrame(X)[[2, 0, 3, 1]], FRAME):
        np.testing.assert_allclose(jaxmc.scores(model, frame), X @ model.params)


def test_frames_in_lists_and_sequences_are_matched():
    def lists(*frames):
        return jaxmc.Candidates([frame[3 * k : 3 * k + 3] for k, frame in enumerate(frames)])

    problem = make_problem(lists(FRAME, SHUFFLED), [0, 1])
    expected = make_problem(lists(X, X), [0, 1])
    jax.tree.map(np.testing.assert_array_equal, problem, expected)
    model = model_of(problem)
    scores = jaxmc.scores(model, lists(SHUFFLED, FRAME))
    np.testing.assert_allclose(scores.ravel(), X[:6] @ model.params)
    model = model_of(make_problem(jaxmc.Chain(FRAME, [15, 15])))
    scores = jaxmc.scores(model, jaxmc.Chain(SHUFFLED, [15, 15]))
    np.testing.assert_allclose(scores.reshape(30, 4), X @ model.params[:4])
    labelled = dataclasses.replace(model, labels=tuple("wxyz"))
    words = jaxmc.Chain(SHUFFLED[:3], [1, 2])
    (first, _), rest = jaxmc.predict(model, words).tolist()
    expected = [["wxyz"[first], None], ["wxyz"[index] for index in rest]]
    assert jaxmc.predict_labels(labelled, words).tolist() == expected


def test_names_compile_nothing_and_never_pass_to_another_problem():
    traces = []
    same = jax.jit(lambda problem: traces.append(None) or problem)
    for x in (FRAME, SHUFFLED, X):
        assert same(make_problem(x)).feature_names is None
    assert len(traces) == 1
    problem = make_problem(FRAME)
    assert dataclasses.replace(problem, lam=2.0).feature_names == tuple(NAMES)
    batch = jax.eval_shape(jax.vmap(lambda C: model_of(make_problem(FRAME, C=C))), np.ones(2))
    assert batch.feature_names == tuple(NAMES)


@pytest.mark.parametrize(
    ("call", "classes"),
    [
        (lambda **given: make_problem(y=Y + 1, **given), "class 0 has"),
        (lambda **given: make_problem(y=Y + (Y > 1), **given), "class 2 has"),
        (lambda **given: make_problem(jaxmc.Chain(X, [20, 10]), Y + 1, **given), "class 0 has"),
    ],
)
def test_a_class_without_rows_is_warned_of_unless_it_was_counted(call, classes):
    with pytest.warns(UserWarning, match=f"{classes} no rows.*num_classes=5") as caught:
        assert call().num_classes == 5
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        call(num_classes=5)


def test_a_position_that_is_never_chosen_is_no_missing_class():
    with warnings.catch_warnings(action="error"):
        make_problem(jaxmc.Candidates([X[:3], X[3:6]]), [2, 2])


@pytest.mark.parametrize(
    "given",
    [
        {"y": pd.Series(Y)},
        {"weights": pd.Series(np.ones(30))},
        {"mask": pd.DataFrame(np.ones((30, 4), bool))},
        {"cost": pd.DataFrame(np.ones((30, 4)))},
    ],
)
def test_rows_in_another_order_are_warned_of(given):
    with warnings.catch_warnings(action="error"):
        make_problem(FRAME, **given)
        make_problem(FRAME.set_axis(range(100, 130)), **given)
    with pytest.warns(UserWarning, match=f"{next(iter(given))} has the index of x in another"):
        make_problem(FRAME[::-1], **given)


def test_tables_of_classes_are_read_by_their_labels():
    table, order = pd.DataFrame(COSTS), [2, 0, 3, 1]
    named = pd.DataFrame(COSTS, NAMES, NAMES).iloc[:, order]
    for class_cost in (table.iloc[::-1, order], table.rename(columns=str).iloc[order, ::-1], named):
        np.testing.assert_array_equal(make_problem(class_cost=class_cost).cost, COSTS[Y])
    cost = pd.DataFrame(COSTS[Y])[order]
    np.testing.assert_array_equal(make_problem(cost=cost).cost, COSTS[Y])
    np.testing.assert_array_equal(
        jaxmc.losses.sum_hinge(X, Y, cost=cost), jaxmc.losses.sum_hinge(X, Y, cost=COSTS[Y])
    )
    model = dataclasses.replace(model_of(make_problem()), labels=tuple("wxyz"))
    mask = pd.Series([True, False, False, False], list("ywxz"))
    assert set(jaxmc.predict_labels(model, X, mask)) == {"y"}


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["ant", "bee", "cat", "dog"]),
        np.array([-1, 1, 2, 7]),
        np.array([0.5, 1, 1.5, 2]),
        np.array(["01", "1", "9", "10"], object),
        np.arange(4).astype("datetime64[D]").astype("datetime64[ns]"),
    ],
)
def test_select_and_audit_take_labels_of_any_kind(labels):
    expected = select(X, Y, class_weight=[1, 2, 3, 4], validation=(X[:9], Y[:9]), **OPTIONS)
    y, class_weight = pd.Series(labels[Y]), dict(zip(labels[::-1], [4, 3, 2, 1], strict=True))
    if labels.dtype.kind != "M":
        class_weight = pd.Series(class_weight)
    validation = SHUFFLED[:9], y[:9]
    chosen = select(FRAME, y, class_weight=class_weight, validation=validation, **OPTIONS)
    np.testing.assert_array_equal(chosen.predictions, expected.predictions)
    np.testing.assert_equal(chosen.table, expected.table)
    predicted = labels[jaxmc.predict(expected.model, X)]
    np.testing.assert_array_equal(jaxmc.predict_labels(chosen.model, SHUFFLED), predicted)
    report, numbered = audit(chosen.problem), audit(expected.problem)
    np.testing.assert_array_equal(report.label, labels[Y[report.rows]])
    np.testing.assert_array_equal(report.suggested, labels[numbered.suggested])


def test_select_warns_once_and_reads_a_series_by_its_index(tmp_path):
    y, folds = np.maximum(Y, 1), pd.Series(np.arange(30) % 2)[::-1]
    class_weight = pd.Series({3: 9.0, 1: 2.0})
    with pytest.warns(UserWarning, match="index|no rows") as caught:
        chosen = select(
            FRAME, y, folds=folds, scaling="max_abs", class_weight=class_weight, **OPTIONS
        )
    assert [str(warning.message)[:13] for warning in caught] == ["folds has the", "y numbers 4 c"]
    assert {warning.filename for warning in caught} == {__file__}
    np.testing.assert_array_equal(chosen.problem.weights, np.array([1, 2, 1, 9])[y])
    jaxmc.save(chosen.model, tmp_path / "model.npz")
    saved = jaxmc.load(tmp_path / "model.npz")
    np.testing.assert_array_equal(jaxmc.scores(saved, SHUFFLED), jaxmc.scores(chosen.model, X))


TEXT = np.array(NAMES)[Y].tolist()


def test_a_problem_of_text_labels_is_that_of_their_sorted_indices():
    costs = pd.DataFrame(COSTS, NAMES, NAMES).iloc[::-1, [1, 0, 3, 2]]
    problem = make_problem(y=pd.Series(TEXT), class_cost=costs)
    jax.tree.map(np.testing.assert_array_equal, problem, make_problem(class_cost=COSTS))
    model = model_of(problem)
    expected = np.array(NAMES)[(X @ model.params).argmax(1)]
    np.testing.assert_array_equal(jaxmc.predict_labels(model, X), expected)
    report = audit(make_problem(y=TEXT))
    assert report.label.tolist() == [TEXT[row] for row in report.rows]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        *(
            ({"y": [*TEXT[:-1], missing]}, "y must be a label, but row 29")
            for missing in (None, np.nan, pd.NA, pd.NaT)
        ),
        ({"y": np.where(np.arange(30) == 2, np.nan, Y)}, "y must be a label, but row 2"),
        ({"y": pd.Series([*TEXT[:-1], 1])}, "y mixes kinds"),
        ({"y": ["a"] * 30}, "at least 2 classes"),
        ({"num_classes": 5}, "y must hold 5 classes"),
        ({"class_weight": {0: 2}}, "class_weight has the key 0"),
        ({"validation": (X[:2], ["a", "e"])}, "validation: y must be among the labels.*row 1"),
        ({"validation": (FRAME.add_prefix("_"), TEXT)}, "validation: x lacks columns"),
    ],
)
def test_select_refuses_what_it_cannot_match(given, cause):
    with pytest.raises(ValueError, match=cause):
        select(**{"x": FRAME, "y": TEXT} | OPTIONS | given)
