"""Nested selection against scikit-learn's and against a loop over `select`, and resuming."""

import itertools
import shelve

import numpy as np
import pandas as pd
import pytest
from reference import exact, make_case
from scipy.special import log_softmax
from sklearn import model_selection as sk
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import jaxmc
from jaxmc.loo import _settling
from jaxmc.selection import SelectionWarning, _folds, _leave_one_out, _nested, _path, nested, select
from jaxmc.solvers import _loop

pytestmark = pytest.mark.filterwarnings("ignore:.*the best .* edge")

GRID, ROWS = [0.03, 1.0, 30.0], np.arange(30)
GROUPS = np.array(list("fbadce"))[ROWS // 5]
CASE = make_case("large_margin", shape=(30, 3, 4), seed=3)
X, Y = CASE.x * [1, 100, 0.01] + 5, CASE.y
X[7] = 9, 2000, 6  # The scaling of its fold differs much from the others'.
# The mask and the costs change nothing, and share compilations.
SHAPED = {"mask": np.ones((30, 4), bool), "cost": np.ones((30, 4))}
COMMON = {"loss": jaxmc.MaxEnt(), "C": GRID, "scaling": "standard", "intercept": True} | SHAPED


@pytest.fixture(autouse=True)
def one_lane(monkeypatch):
    monkeypatch.setattr(_folds, "_count_lanes", lambda problem, folds: 1)


def mean_log_probability(model, x, y):
    """scikit-learn's own log loss is capped at 36 for each row."""
    return log_softmax(model.decision_function(x), 1)[np.arange(len(y)), y].mean()


def test_it_agrees_with_scikit_learn():
    outer, inner = sk.StratifiedKFold(3, shuffle=True, random_state=1), sk.StratifiedKFold(2)
    frame, names = pd.DataFrame(X, index=ROWS[::-1]), np.array(list("wxyz"))[Y]
    result = nested(frame, names, outer=outer, folds=inner, metric="log_loss", tol=1e-12, **COMMON)

    model = LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    pipeline = make_pipeline(StandardScaler(), PolynomialFeatures(1), model)
    grid = {"logisticregression__C": GRID}
    search = sk.GridSearchCV(pipeline, grid, cv=inner, scoring=mean_log_probability)
    expected = np.zeros((30, 4))
    for fold, (train, test) in enumerate(outer.split(X, Y)):
        expected[test] = search.fit(X[train], Y[train]).predict_proba(X[test])
        assert (result.folds[test] == fold).all()
        assert result.table["C"][fold] == search.best_params_["logisticregression__C"]
        losses = -search.cv_results_["mean_test_score"]
        np.testing.assert_allclose(result.inner[fold]["log_loss"], losses, rtol=1e-4)
        assert result.table["error"][fold] == pytest.approx(
            np.mean(expected[test].argmax(1) != Y[test])
        )
    np.testing.assert_allclose(result.probabilities, expected, atol=1e-5)
    assert np.array_equal(result.prediction, expected.argmax(1))
    assert result.error_interval == (result.error,) * 2
    assert result.error == pytest.approx(np.mean(expected.argmax(1) != Y))
    low, high = result.metrics["log_loss_low"], result.metrics["log_loss_high"]
    assert low - 1e-9 <= -np.log(expected[ROWS, Y]).mean() <= high + 1e-9 < low + 0.01
    assert (result.labels, result.converged, result.certified) == (tuple("wxyz"), True, True)


@pytest.mark.filterwarnings("ignore:each of these classes")
@pytest.mark.parametrize(
    ("outer", "options"),
    [
        (3, {"C": None, "class_weight": "balanced"}),
        (3, {"groups": GROUPS}),
        (sk.GroupKFold(2), {"groups": GROUPS, "folds": 2}),
        (sk.ShuffleSplit(2, test_size=8, random_state=0), {"folds": 3, "seed": 5}),
        (3, {"folds": ROWS % 4, "need": "predictions", "scaling": "unit_norm"}),
        (sk.TimeSeriesSplit(2, test_size=4), {"folds": ROWS % 2}),
    ],
)
def test_each_fold_is_a_selection_that_never_saw_its_rows(outer, options):
    options = COMMON | {"weights": CASE.weights, "tol": 1e-12} | options
    result = nested(X, Y, outer=outer, **options)
    if isinstance(outer, int):
        splits = sk.PredefinedSplit(result.folds).split()
    else:
        splits = outer.split(X, Y, options.get("groups"))
    for fold, (train, test) in enumerate(splits):
        # The training rows come first, and then rows of no weight, to keep the compiled shape.
        train.sort()
        rows = np.pad(train, (0, 30 - len(train)))
        own = {k: v[rows] if isinstance(v, np.ndarray) else v for k, v in options.items()}
        own["weights"] = own["weights"] * (ROWS < len(train))  # noqa: SIM300
        if "seed" in options:
            folds = jaxmc.selection._splits.deal_rows(Y[train], 3, 5, CASE.weights[train] == 0)
            own["folds"] = np.pad(folds, (0, 30 - len(train)))
        alone = select(X[rows], Y[rows], **own)
        for name in ("C", "error", "balanced_error"):
            np.testing.assert_allclose(result.inner[fold][name], alone.table[name], atol=1e-12)
        assert result.table["C"][fold] == alone.C
        held = result.folds == fold
        assert np.array_equal(result.rows[held], np.sort(test))
        expected = jaxmc.scores(alone.model, X)[result.rows[held]]
        np.testing.assert_allclose(result.scores[held], expected, rtol=1e-5, atol=1e-5)
        assert result.score_error[held].max() < 1e-2
        if "groups" in options:
            assert not set(GROUPS[train]) & set(GROUPS[test])


def test_a_kernel_fits_its_gamma_within_each_fold_and_compiles_once():
    case = make_case("large_margin", shape=(50, 4, 4))
    case.x[0] *= 30
    common = {"loss": case.loss, "C": 1.0, "mask": case.mask, "cost": case.cost, "tol": 1e-12}
    common |= {"kernel": jaxmc.kernels.RBF("scale"), "folds": np.arange(50) % 2}
    outer = np.arange(50) // 19
    result = nested(case.x, case.y, outer=outer, **common)
    assert (result.probabilities, "log_loss" in result.metrics) == (None, False)
    compiled = _loop.solve_to.count_programs()
    nested(case.x, case.y, outer=np.arange(50) // 27, **common)
    assert _loop.solve_to.count_programs() == compiled
    for fold in range(3):
        kernel = jaxmc.kernels.RBF(1 / (4 * case.x[outer != fold].var()))
        alone = case.but(kernel=kernel, weights=1.0 * (outer != fold))
        expected = alone.predictions(scores := alone.phi @ exact(alone))
        assert np.array_equal(result.prediction[outer == fold], expected[outer == fold])
        own = (outer == fold)[:, None] & case.mask
        np.testing.assert_allclose(result.scores[own], scores[own], atol=1e-4)


def test_the_ends_hold_where_rough_fits_choose_other_points():
    options = COMMON | {"C": [0.1, 0.3, 1, 3, 10, 30], "weights": CASE.weights}
    options |= {"metric": "log_loss", "outer": 3, "scaling": "none"}
    truth = nested(CASE.x, Y, tol=1e-12, **options)
    rough = nested(CASE.x, Y, need="estimates", **options)
    with pytest.warns(SelectionWarning, match="in 3 of 3 outer folds.*Raise max_steps"):
        short = nested(CASE.x, Y, max_steps=1, **options)
    assert (truth.certified, rough.certified, short.converged) == (True, False, False)
    assert (rough.table["C"] != truth.table["C"]).any()
    for result, name in itertools.product([rough, short], ["error", "balanced_error", "log_loss"]):
        for ours, exact_ones in [(result.metrics, truth.metrics), (result.table, truth.table)]:
            for value in (ours[name], exact_ones[name]):
                assert np.all(ours[f"{name}_low"] - 1e-5 <= value)
                assert np.all(ours[f"{name}_high"] + 1e-5 >= value)


def test_a_point_contends_unless_another_provably_wins():
    table = {"C": np.array([1, 2, 3, 4, 1]), "error_low": np.array([2, 2, 1, 2, 3])}
    assert _nested._contenders(table | {"error_high": np.array([4, 2, 4, 2, 3])}, "error", 1) == [
        0,
        2,
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"outer": 1}, "outer must be an integer from 2"),
        ({"outer": None}, "outer must be an integer from 2"),
        ({"validation": (X, Y)}, "no validation"),
        ({"folds": [(ROWS[:9], ROWS[9:])]}, "inner folds cannot be"),
        ({"folds": [0, 1]}, "each of the 30 rows"),
        ({"folds": 25}, "within outer fold 0: folds must be an integer from 2 to the 24 rows"),
        ({"groups": ROWS % 2, "outer": 2}, "within outer fold 0: .* at least 2 groups"),
        ({"groups": GROUPS, "outer": ROWS % 2}, "outer does not keep the groups together"),
    ],
)
def test_bad_input_is_refused_before_any_fit(options, cause, monkeypatch):
    monkeypatch.delattr(_loop, "solve_to")
    with pytest.raises(ValueError, match=cause):
        nested(X, Y, **(COMMON | options))


@pytest.fixture
def work(monkeypatch):
    """A list that grows with each fit for a fold, and each time that rows are left out."""
    calls = []

    def count(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: calls.append(name) or function(*a, **k))

    count(_path, "_trial")
    count(_settling, "settle")
    monkeypatch.setattr(_leave_one_out, "count_threads", lambda problem: 2)
    return calls


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (select, {}),
        (select, {"groups": GROUPS}),
        (select, {"folds": 3}),
        (select, {"validation": (X, Y, None, SHAPED["mask"])}),
        (nested, {"outer": 2}),
        (nested, {"outer": 3, "folds": 2}),
    ],
)
def test_an_interrupted_selection_goes_on(function, options, work, tmp_path):
    def interrupt(done, total):
        if done > 0.6 * total:
            raise KeyboardInterrupt

    def run(x=X, **more):
        work.clear()
        with shelve.open(tmp_path / "progress") as saved:
            return function(x, Y, checkpoints=saved, **(COMMON | options | more))

    options = options | {"metric": "log_loss"}
    expected, whole = function(X, Y, **(COMMON | options)), len(work)
    with pytest.raises(KeyboardInterrupt):
        run(progress=interrupt)
    for most in (whole // 2, 0):
        calls = []
        result = run(progress=lambda *call, calls=calls: calls.append(call))
        assert len(work) <= most
        assert calls[-1][0] == calls[-1][1]
        assert len(result.fits) - len(expected.fits) in (0, "validation" in options)
        for name, column in expected.table.items():
            np.testing.assert_allclose(result.table[name], column, atol=1e-2 * ("loss" in name))
    for other in ({"x": X + (ROWS == 3)[:, None]}, {"loss": jaxmc.MaxEnt(scale=2.0)}):
        run(**other)
        assert len(work) == whole
