"""Values against scikit-learn, and certified ends against brute-force refits."""

import dataclasses
import json

import numpy as np
import pytest
from reference import ACCURACY, brute_force, make_case
from scipy.special import softmax
from sklearn import calibration
from sklearn import metrics as sk

import jaxmc
from jaxmc.metrics import evaluate


def draw(seed, rows=30, classes=4):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(rows) % classes)
    return rng.normal(size=(rows, classes)) + 1.5 * np.eye(classes)[y], y, rng


def by_sklearn(scores, y, weights, probabilities=None):
    """Masked scores are -inf."""
    classes, predicted = np.arange(scores.shape[1]), scores.argmax(1)
    given = {"sample_weight": weights, "labels": classes}
    each = given | {"average": None, "zero_division": np.nan}
    scores = np.maximum(scores, -1e9)
    values = {
        "error": sk.zero_one_loss(y, predicted, sample_weight=weights),
        "precision": sk.precision_score(y, predicted, **each),
        "recall": sk.recall_score(y, predicted, **each),
        "confusion": sk.confusion_matrix(y, predicted, **given),
    }
    if len(classes) > 2:
        values["top_k_error"] = 1 - sk.top_k_accuracy_score(y, scores, k=2, **given)
    if probabilities is None:
        leads = scores - np.stack([np.delete(scores, j, 1).max(1) for j in classes], 1)
        ranks = np.clip(leads, -1e8, 1e8)
    else:
        ranks = probabilities
        values["log_loss"] = sk.log_loss(y, probabilities, **given)
        values["brier"] = sk.brier_score_loss(y, probabilities, **given)
    areas = [sk.roc_auc_score(y == j, ranks[:, j], sample_weight=weights) for j in classes]
    return values | {"class_auc": np.array(areas), "auc": np.mean(areas)}


def assert_within(evaluation, values, slack=1e-15):
    for name, value in values.items():
        low, high = evaluation[name].certified_ends
        assert np.all(np.isnan(value) | ((low - slack <= value) & (value <= high + slack))), name


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("loss", [jaxmc.MaxEnt(2.0), jaxmc.MaxHinge()])
def test_values_are_those_of_scikit_learn(held_out, classes, loss):
    scores, y, rng = draw(classes, classes=classes)
    scores[:8], weights = scores[8:16], rng.choice([0, 0.3, 1, 2.5], 30)
    evaluation = evaluate(*held_out(scores, y, loss=loss, weights=weights))
    probabilities = softmax(2 * scores, 1) if loss.smooth else None
    expected = by_sklearn(scores, y, weights, probabilities)
    if classes == 4 and loss.smooth:
        expected["auc"] = sk.roc_auc_score(
            y, probabilities, multi_class="ovr", sample_weight=weights
        )
    for name, value in expected.items():
        np.testing.assert_allclose(getattr(evaluation, name).value, value, 1e-12, err_msg=name)
    assert_within(evaluation, expected)
    assert evaluation.num_rows == np.count_nonzero(weights)
    assert evaluation.auc_score == ("probability" if loss.smooth else "lead")


def test_the_reliability_is_that_of_scikit_learn(held_out):
    scores, y, _ = draw(0, classes=2)
    reliability = evaluate(*held_out(scores, y), bins=7).reliability
    expected = calibration.calibration_curve(y, softmax(scores, 1)[:, 1], n_bins=7)
    np.testing.assert_allclose((reliability.frequency, reliability.probability), expected)
    assert reliability.rows.sum() == 30


@pytest.mark.parametrize("loss", [jaxmc.MaxEnt(2.0), jaxmc.MaxHinge()])
def test_the_ends_hold_for_any_scores_within_the_bounds(held_out, loss):
    scores, y, rng = draw(1)
    mask = (rng.random(scores.shape) < 0.8) | np.eye(4, dtype=bool)[y]
    error, weights = rng.choice([0, 0.1, 0.5, 2], 30), rng.choice([0.3, 1, 2.5], 30)
    evaluation = evaluate(*held_out(scores, y, error, loss, weights=weights, mask=mask))
    own = np.eye(4)[y]
    moves = [own, 1 - own, *np.eye(4), *(rng.random((6, 30, 4)) < 0.5)]
    cases = [np.where(mask, scores + error[:, None] * move, -np.inf) for move in moves]
    values = [by_sklearn(f, y, weights, softmax(2 * f, 1) if loss.smooth else None) for f in cases]
    for each in values:
        assert_within(evaluation, each)
    # Raising every label, or every rival, attains these ends.
    for name in {"error", "top_k_error", "log_loss"} & set(values[0]):
        extremes = values[0][name], values[1][name]
        assert evaluation[name].certified_ends == pytest.approx(extremes, rel=1e-9)


def test_the_ends_of_a_binary_auc_are_attained(held_out):
    scores, y, _ = draw(2, classes=2)
    lead, sign = scores[:, 1] - scores[:, 0], 2 * y - 1
    expected = [sk.roc_auc_score(y, lead + move * sign) for move in (-0.4, 0.4)]
    assert evaluate(*held_out(scores, y, 0.4)).auc.certified_ends == pytest.approx(expected)


@pytest.mark.parametrize(
    ("loss", "C", "dtype", "need"),
    [
        ("max_ent", 1.0, np.float64, "scores"),
        ("max_ent", 1.0, np.float64, "estimates"),
        ("max_ent", 300.0, np.float64, "predictions"),
        ("max_ent", 300.0, np.float32, "scores"),
        ("max_hinge", 1.0, np.float64, "predictions"),
    ],
)
def test_the_ends_hold_the_metrics_of_refits(loss, C, dtype, need):
    case = make_case(loss, C)
    case.x[5], case.y[5], case.mask[5] = case.x[6], case.y[6], case.mask[6]
    problem, rows = case.problem(dtype), np.arange(1, 30)[::-1]
    loo = jaxmc.leave_one_out(problem, rows=rows, need=need)
    scores = np.where(case.mask[rows], brute_force(case, rows)[2], -np.inf)
    probabilities = softmax(scores, 1) if loss == "max_ent" else None
    expected = by_sklearn(scores, case.y[rows], case.weights[rows], probabilities)
    evaluation = evaluate(problem, loo)
    assert_within(evaluation, expected, ACCURACY)
    assert evaluation.error.value == pytest.approx(loo.error)
    low, high = evaluation.error.certified_ends
    assert loo.error_interval[0] - 1e-12 <= low <= high <= loo.error_interval[1] + 1e-12
    if need == "scores":
        assert np.ptp(evaluation.log_loss.certified_ends) < 0.02


def test_a_certified_prediction_counts_although_its_rounded_score_ties(held_out):
    """Work in float64 can prove a lead that the float32 results cannot hold."""
    problem, loo = held_out(np.ones((4, 2), np.float32), np.array([1, 1, 1, 0]), 1e-7)
    loo = dataclasses.replace(loo, prediction=np.ones(4, int), certified=np.ones(4, bool))
    evaluation = evaluate(problem, loo)
    assert evaluation["error"][:2] == (0.25, (0.25, 0.25))
    np.testing.assert_array_equal(evaluation["confusion"].value, [[0, 1], [0, 3]])


def test_ties_go_to_the_first_class_and_stay_open(held_out):
    evaluation = evaluate(*held_out(np.zeros((30, 4)), np.arange(30) % 3))
    assert evaluation.error[:2] == (2 / 3, (0, 1))
    assert evaluation.top_k_error[:2] == (1 / 3, (0, 1))
    assert evaluation.auc.value == pytest.approx(0.5)
    assert evaluation.open_rows == 30


@pytest.mark.parametrize("loss", [jaxmc.MaxEnt(), jaxmc.MaxHinge()])
def test_without_bounds_the_ends_say_nothing(held_out, loss):
    scores, y, _ = draw(3)
    scores[0] = np.nan
    evaluation = evaluate(*held_out(scores, y, np.inf, loss))
    widest = {"log_loss": np.inf, "brier": 2, "confusion": np.bincount(y)[:, None]}
    for name, metric in evaluation.metrics.items():
        assert np.all(metric.certified_ends[0] == 0), name
        assert np.all(metric.certified_ends[1] == widest.get(name, 1)), name
        assert np.isfinite(metric.value).all()
    assert json.loads(json.dumps(evaluation.to_dict(), allow_nan=False))["open_rows"] == 30


def test_a_class_without_rows_has_no_recall_and_no_part_in_the_auc(held_out):
    scores, y, _ = draw(4)
    scores[:, 2] = -9
    evaluation = evaluate(*held_out(scores, y), weights=y != 2)
    for metric in (evaluation.recall, evaluation.precision, evaluation.class_auc):
        fields = np.vstack(metric)
        assert (np.isnan(fields) == [0, 0, 1, 0]).all()
    assert evaluation.auc.value == pytest.approx(np.nanmean(evaluation.class_auc.value))
    assert evaluation.to_dict()["metrics"]["recall"]["value"][2] is None
    one_row = evaluate(*held_out(scores, y), weights=np.arange(30) == 0)
    assert np.isnan(np.hstack(one_row.auc)).all()
    assert one_row.log_loss.sampling_interval == (0, np.inf)
    assert str(one_row).startswith("1 held-out row\n")


def test_candidate_lists_have_no_classes(held_out):
    scores, y, _ = draw(5)
    lengths = np.maximum(y + 1, np.arange(30) % 4 + 1)
    mask = np.arange(4) < lengths[:, None]
    lists = jaxmc.Candidates(scores[mask][:, None], mask)
    problem = jaxmc.make_problem(lists, y, loss=jaxmc.MaxEnt(), C=1.0)
    evaluation = evaluate(problem, held_out(scores, y)[1])
    scores = np.where(mask, scores, -np.inf)
    expected = by_sklearn(scores, y, np.ones(30), softmax(scores, 1))
    assert list(evaluation.metrics) == ["error", "top_k_error", "log_loss", "brier"]
    for name, metric in evaluation.metrics.items():
        assert metric.value == pytest.approx(expected[name])
    with pytest.raises(ValueError, match="no confusion: a position in a candidate list"):
        evaluation["confusion"]
    assert "recall" not in str(evaluation)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": jaxmc.SumHinge()}, "sum_hinge fit do not determine probabilities"),
        (
            {"loss": jaxmc.MaxEnt(margin=1.0), "cost": np.full((30, 4), 2.0)},
            "costs and a margin",
        ),
    ],
)
def test_a_loss_without_probabilities(held_out, options, message):
    evaluation = evaluate(*held_out(*draw(0)[:2], **options))
    for name in ("log_loss", "brier", "reliability"):
        with pytest.raises(ValueError, match=message):
            getattr(evaluation, name)
    assert "log loss" not in str(evaluation)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [0, 1]}, "for each of the 30 rows"),
        ({"groups": ["a"] * 30}, "one group only"),
        ({"groups": [0, np.nan] * 15}, "missing value in row 1"),
        ({"weights": np.zeros(30)}, "no held-out row has any weight"),
        ({"weights": -np.ones(30)}, "weights must be non-negative"),
        ({"top_k": 5}, "top_k must be an integer from 1 to 4"),
        ({"top_k": 1.5}, "top_k must be an integer"),
        ({"confidence": 95}, "confidence must be between 0 and 1"),
        ({"bins": 0}, "bins must be an integer from 1"),
        ({"seed": None}, "seed must be an integer"),
    ],
)
def test_bad_arguments(held_out, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(*held_out(*draw(0)[:2]), **options)


def test_other_things_than_a_problem_and_its_result(held_out):
    problem, loo = held_out(*draw(0)[:2])
    with pytest.raises(ValueError, match="got LeaveOneOut and FlatProblem"):
        evaluate(loo, problem)
    with pytest.raises(ValueError, match="of another problem"):
        evaluate(held_out(*draw(0, classes=2)[:2])[0], loo)
    chain = jaxmc.Chain(np.ones((4, 1)), [2, 2])
    sequences = jaxmc.make_problem(chain, [0, 1, 0, 1], loss=jaxmc.MaxEnt(), C=1.0)
    with pytest.raises(ValueError, match="token_error"):
        evaluate(sequences, loo)


def test_the_table_rounds_ends_outward_and_keeps_labels_on_one_line(held_out):
    y = np.array(["a\nb", "$c$", "d"])[np.arange(30) % 3]
    problem, loo = held_out(np.tile([1.0, 0, 0], (30, 1)), y)
    evaluation = evaluate(problem, dataclasses.replace(loo, certified=np.ones(30, bool)))
    lines = [" ".join(line.split()) for line in str(evaluation).splitlines()]
    assert "error 0.6667 [0.6666, 0.6667] [0.4718, 0.8272]" in lines
    assert "'a\\nb' - - - 0.000 [0.000, 0.000] [0.000, 0.309]" in lines
    assert evaluation.to_dict()["classes"] == ["$c$", "a\nb", "d"]
