"""Groups, splitters and the log loss, against refits that share no code with jaxmc."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from reference import exact_solver, make_case
from scipy.special import softmax
from sklearn import model_selection as sk
from sklearn.metrics import log_loss

import jaxmc
from jaxmc.selection import _folds, audit, plot, select
from jaxmc.solvers import _loop

pytestmark = pytest.mark.filterwarnings("ignore:the best .* edge")

GRID, ROWS = [0.03, 1.0, 30.0], np.arange(30)
GROUPS = np.array(list("ebadc"))[ROWS // 2 % 5]
# Without costs, a margin leaves probabilities.
CASE = make_case("large_margin").but(cost=np.ones((30, 4)))


@pytest.fixture(autouse=True)
def one_lane(monkeypatch):
    monkeypatch.setattr(_folds, "_count_lanes", lambda problem, folds: 1)


def choose(case=CASE, **options):
    given = {name: getattr(case, name) for name in ("loss", "weights", "mask", "cost")}
    return select(case.x, case.y, **(given | {"C": GRID} | options))


def held_out(C, splits):
    """The rows of all test sets in order, and their masked scores."""
    solve = exact_solver(CASE.but(C=C))
    weights = [CASE.weights * np.bincount(train, minlength=30) for train, _ in splits]
    scores = [CASE.x[test] @ solve(w) for w, (_, test) in zip(weights, splits, strict=True)]
    rows = np.concatenate([test for _, test in splits])
    order = np.argsort(rows, kind="stable")
    return rows[order], np.where(CASE.mask[rows], np.concatenate(scores), -np.inf)[order]


def exact_log_loss(rows, scores):
    shares = softmax(3 * scores, 1)
    odds = shares * (1 - (1 - np.exp(-2.1)) * shares)
    odds /= odds.sum(1, keepdims=True)
    return log_loss(CASE.y[rows], odds, sample_weight=CASE.weights[rows], labels=range(4))


def assert_exact(selection, splits):
    for at, C in enumerate(GRID):
        rows, scores = held_out(C, splits)
        weights = CASE.weights[rows]
        assert (selection.predictions[at] == scores.argmax(1))[weights > 0].all()
        error = np.average(scores.argmax(1) != CASE.y[rows], weights=weights)
        for end in ("", "_low", "_high"):
            assert selection.table[f"error{end}"][at] == pytest.approx(error, abs=1e-12)
    assert selection.converged
    return rows


def by_group(groups):
    return list(sk.LeaveOneGroupOut().split(CASE.x, groups=groups))


def test_each_group_is_left_out():
    selection = choose(groups=GROUPS.tolist())
    assert (selection.method, selection.folds) == ("leave_one_group_out", None)
    assert_exact(selection, by_group(GROUPS))


@pytest.mark.parametrize("folds", [2, sk.GroupKFold(3), GROUPS], ids=["number", "splitter", "text"])
def test_folds_keep_groups_together(folds):
    selection = choose(folds=folds, groups=GROUPS)
    assert len(set(zip(GROUPS, selection.folds, strict=True))) == 5
    assert np.array_equal(assert_exact(selection, by_group(selection.folds)), selection.rows)


@pytest.mark.parametrize(
    "splitter",
    [
        sk.StratifiedKFold(3, shuffle=True, random_state=0),
        sk.RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
        sk.ShuffleSplit(3, train_size=15, test_size=10, random_state=0),
        sk.TimeSeriesSplit(2, gap=2),
        sk.PredefinedSplit(ROWS % 3 - 1),
    ],
    ids=lambda splitter: type(splitter).__name__,
)
def test_any_splitter_is_followed(splitter):
    selection = choose(folds=splitter)
    rows = assert_exact(selection, list(splitter.split(CASE.x, CASE.y)))
    assert np.array_equal(selection.rows, rows)


def test_with_a_need_folds_are_left_out_as_groups():
    splitter = sk.PredefinedSplit(ROWS % 3 - 1)
    selection = choose(folds=splitter, need="predictions")
    assert np.array_equal(assert_exact(selection, list(splitter.split())), selection.loo.rows)
    assert (selection.method, len(selection.fits)) == ("k_fold", len(GRID))


def test_pairs_may_be_masks_repeat_rows_and_share_lanes(monkeypatch):
    monkeypatch.setattr(_folds, "_count_lanes", lambda problem, folds: 2)
    resampled = np.random.default_rng(0).choice(20, 30)
    splits = [(resampled, ROWS[20:]), (ROWS[10:], ROWS[:10]), (ROWS[:15], ROWS[15:])]
    selection = choose(folds=iter([splits[0], (ROWS >= 10, ROWS < 10), splits[2]]))
    assert_exact(selection, splits)
    assert [line.get("fold") for line in selection.fits] == [0, 1, 2] * 3 + [None]


@pytest.mark.parametrize(
    ("options", "width"),
    [
        ({}, 0.03),
        ({"groups": GROUPS}, 0.03),
        ({"folds": GROUPS, "tol": 0.1}, 0.03),
        ({"validation": tuple(a[20:] for a in (CASE.x, CASE.y, CASE.weights, CASE.mask))}, 0.03),
        ({"folds": GROUPS, "tol": 0.1, "refine": False}, np.inf),
        ({"need": "predictions"}, np.inf),
        ({"need": "estimates"}, np.inf),
        ({"need": "estimates", "groups": GROUPS}, np.inf),
        ({"need": "estimates", "folds": GROUPS}, np.inf),
    ],
)
def test_the_log_loss_lies_between_its_ends(options, width):
    splits = by_group(GROUPS if {"groups", "folds"} & set(options) else ROWS)
    if "validation" in options:
        splits = [(ROWS, ROWS[20:])]
    selection = choose(metric="log_loss", **options)
    truth = np.array([exact_log_loss(*held_out(C, splits)) for C in GRID])
    value, low, high = (selection.table[f"log_loss{end}"] for end in ("", "_low", "_high"))
    assert ((low - 1e-6 <= truth) & (truth <= high + 1e-6)).all()
    assert ((low <= value) & (value <= high) & (high - low <= width)).all()
    assert selection.best == value.argmin()
    if width < np.inf or selection.certified:
        assert selection.best == truth.argmin()
    assert selection.converged
    axes = plot(selection, Figure().subplots())
    np.testing.assert_allclose(axes.lines[0].get_ydata(), value)
    assert axes.get_ylabel().endswith("log loss")


@pytest.mark.parametrize("options", [{"groups": GROUPS}, {"folds": sk.KFold(3)}])
def test_the_audit_holds_out_groups_and_folds(options):
    report = audit(CASE.problem(), **options)
    _, scores = held_out(1.0, by_group(options.get("groups", ROWS // 10)))
    margin = scores[ROWS, CASE.y] - np.where(CASE.rivals, scores, -np.inf).max(1)
    np.testing.assert_allclose(report.margin, margin[report.rows], atol=1e-2)
    assert np.array_equal(report.disputed, margin[report.rows] < 0)


def test_the_audit_refuses_what_it_cannot_follow():
    problem = CASE.problem()
    for splitter in (sk.ShuffleSplit(), sk.RepeatedKFold(), sk.TimeSeriesSplit()):
        with pytest.raises(ValueError, match="hold no row out twice"):
            audit(problem, folds=splitter)
    with pytest.raises(ValueError, match="without loo"):
        audit(problem, jaxmc.leave_one_out(problem), groups=GROUPS)


def test_a_class_in_one_group_warns():
    with pytest.warns(UserWarning, match="one group only: 0"):
        choose(groups=np.where(CASE.y == 0, "z", GROUPS), C=1.0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"groups": ["a"] * 30}, "at least 2 groups"),
        ({"groups": CASE.weights > 0, "folds": 2}, "at least 2 groups"),
        ({"groups": GROUPS[1:]}, "groups must have one number or text for each of the 30"),
        ({"groups": [None, *GROUPS[1:]]}, "groups has a missing value in row 0"),
        ({"groups": GROUPS, "folds": 6}, "from 2 to the 5 groups"),
        ({"groups": GROUPS, "folds": ROWS % 2}, "both trains and tests on group '[a-e]'"),
        ({"groups": GROUPS, "validation": (CASE.x, CASE.y)}, "groups or validation"),
        ({"folds": sk.GroupKFold()}, "groups"),
        ({"folds": "five"}, "folds must be an integer"),
        ({"folds": ROWS / 2}, "integers or text"),
        ({"folds": iter([])}, "gave no split"),
        ({"folds": [(ROWS, ROWS[4:])]}, "both trains and tests on row 4"),
        ({"folds": [(ROWS[:9], [30])]}, "test rows in split 0 of folds must be integers from 0"),
        ({"folds": [(ROWS[:9], [])]}, "non-empty"),
        ({"folds": [(ROWS[:9], ROWS[9:], ROWS)]}, r"a \(train, test\) pair"),
        ({"folds": [(CASE.weights == 0, CASE.weights > 0)]}, "no training row with weight"),
        ({"folds": [(CASE.weights > 0, CASE.weights == 0)]}, "no row that has weight"),
        ({"folds": 3, "need": "estimates", "scaling": "standard"}, "leave need out"),
        ({"folds": 3, "need": "scores", "class_weight": "balanced"}, "leave need out"),
        ({"folds": sk.TimeSeriesSplit(), "need": "scores"}, "train on all other rows"),
        ({"metric": "log_loss", "loss": jaxmc.MaxHinge()}, "needs probabilities.*max_hinge"),
        ({"metric": "log_loss", "cost": 2 * CASE.cost}, "needs probabilities.*costs"),
        ({"checkpoints": "progress.db"}, "mutable mapping"),
    ],
)
def test_bad_input_is_refused_before_any_fit(options, cause, monkeypatch):
    monkeypatch.delattr(_loop, "solve_to")
    with pytest.raises(ValueError, match=cause):
        choose(**options)
