"""Influence against brute-force refits."""

import dataclasses
import types

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from new_rows_reference import SLACK, as_lists, make_study
from reference import RBF

import jaxmc
from jaxmc._new_rows import _fits, _response, _screens

STUDIES = {
    "newton": ("large_margin", {}),
    "hinge": ("max_hinge", {}),
    "sparse": ("max_ent", {"sparse": True}),
    "kernel": ("max_ent", {"kernel": RBF}),
}


def run(study, problem=None, **options):
    new, problem = study.new, problem or study.train.problem()
    options = {"mask": new.mask, "cost": new.cost} | options
    return jaxmc.influence(problem, None, study.x_new, new.y, **options)


def assert_bounded(result, study):
    assert np.all(abs(result.loss_change - study.changes) <= result.error + SLACK)


def correlation(result, study):
    return np.corrcoef(result.loss_change.ravel(), study.changes.ravel())[0, 1]


@pytest.mark.parametrize("C", [0.125, 64.0])
@pytest.mark.parametrize("name", STUDIES)
def test_bounds_hold_and_meet_the_tolerance(name, C):
    study = make_study(STUDIES[name][0], C, **STUDIES[name][1])
    assert_bounded(run(study), study)
    result = run(study, tol=1e-4)
    assert_bounded(result, study)
    assert result.error.max() <= 1e-4 < abs(study.changes).max() / 100


@pytest.mark.parametrize("name", STUDIES)
def test_estimates_follow_refits_and_make_none(name, monkeypatch):
    monkeypatch.setattr(_fits, "solve_removals", None)
    study = make_study(STUDIES[name][0], 0.125, **STUDIES[name][1])
    assert correlation(run(study), study) > (0.8 if name == "hinge" else 0.995)


def test_dense_rows_whose_hessian_is_too_large_to_store(monkeypatch):
    # The solvers keep theirs, since other tests share their traces.
    too_large = types.SimpleNamespace(can_store=lambda _: False)
    monkeypatch.setattr(_screens, "_dense", too_large)
    monkeypatch.setattr(_response, "hessians", too_large)
    monkeypatch.setattr(_response, "_COUPLED_ROWS", 1)
    study = make_study("max_ent", 4.0, sparse=True)
    study = type(study)(study.both.but(sparse=False))
    result = run(study)
    assert_bounded(result, study)
    assert correlation(result, study) > 0.98


def test_estimates_allow_for_leverage():
    study = make_study("max_ent", 64.0, kernel=RBF)
    result = run(study)
    assert 0.8 < (result.loss_change * study.changes).sum() / (study.changes**2).sum() < 1.25


@pytest.mark.parametrize(("loss", "C"), [("large_margin", 2.0**-7), ("max_ent", 2.0**-5)])
def test_newton_steps_give_tight_bounds(loss, C):
    study = make_study(loss, C)
    result = run(study)
    assert_bounded(result, study)
    assert np.median(result.error) < np.median(abs(study.changes))


def test_rows_beyond_their_margins_have_no_influence_at_all():
    study = make_study("max_hinge", 64.0)
    case, result = study.both, run(study)
    idle = ((case.violations(study.scores[-1]).max(1) < -0.01) | (case.weights == 0))[:30]
    assert 10 < idle.sum() < 30
    assert not result.loss_change[:, idle].any()
    assert not result.error[:, idle].any()


def test_candidate_lists():
    study = make_study("large_margin", 0.125)
    problem, new = as_lists(study)
    for tol in (None, 1e-4):
        result = jaxmc.influence(problem, None, new, study.new.y, cost=study.new.cost, tol=tol)
        assert_bounded(result, study)
        assert correlation(result, study) > 0.995
    with pytest.raises(ValueError, match=r"must be a jaxmc\.Candidates"):
        jaxmc.influence(problem, None, study.x_new, study.new.y)


def test_float32_is_worked_on_in_float64():
    study = make_study("large_margin", 64.0)
    # The problem as it is stored has a rounded lam and margin.
    problem = study.train.problem(np.float32)
    loss = jaxmc.MaxEnt(3.0, float(problem.loss.margin))
    study = type(study)(study.both.but(loss=loss, C=1 / (30 * float(problem.lam))))
    result = run(study, problem, tol=1e-4)
    assert result.loss_change.dtype == result.error.dtype == np.float32
    assert_bounded(result, study)
    assert result.error.max() <= 1e-4


@pytest.mark.usefixtures("x64_off")
@pytest.mark.parametrize("C", [0.125, 64.0])
def test_float32_alone_keeps_true_bounds_and_says_why_they_are_wide(C):
    study = make_study("large_margin", C)
    problem = study.train.problem(np.float32)
    assert_bounded(run(study, problem), study)
    with pytest.warns(UserWarning, match="above tol.*jax_enable_x64"):
        assert_bounded(run(study, problem, tol=1e-8), study)


def test_a_time_limit_leaves_true_bounds():
    study = make_study("large_margin", 64.0)
    with pytest.warns(UserWarning, match="max_seconds ran out"):
        assert_bounded(run(study, tol=1e-4, max_seconds=0), study)


def test_new_rows_come_in_the_forms_that_scores_takes():
    study, names = make_study("large_margin", 0.125), np.array(list("abcd"))
    train, new = study.train, study.new
    options = {"loss": train.loss, "C": train.C, "weights": train.weights, "mask": train.mask}
    frame = pd.DataFrame(train.x, columns=list("wxyz"))
    problem = jaxmc.make_problem(frame, names[train.y], cost=train.cost, **options)
    shuffled = pd.DataFrame(new.x, columns=list("wxyz"))[list("zxwy")].assign(other=1.0)
    for x in (shuffled, scipy.sparse.csr_array(new.x), new.x.tolist()):
        result = jaxmc.influence(problem, None, x, names[new.y], mask=new.mask, cost=new.cost)
        np.testing.assert_allclose(result.loss_change, run(study).loss_change, atol=1e-12)
    with pytest.raises(ValueError, match="among the labels"):
        jaxmc.influence(problem, None, new.x, ["e"] * 12)


def test_new_rows_take_the_costs_of_their_class():
    study = make_study("large_margin", 0.125)
    table = np.arange(16.0).reshape(4, 4) / 8
    study = type(study)(study.both.but(cost=table[study.both.y]))
    assert_bounded(run(study, cost=None, tol=1e-4), study)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x_new": np.ones((12, 5))}, "x_new has 5 features, but the training rows have 4"),
        ({"x_new": np.ones((0, 4))}, "x_new has no rows"),
        ({"x_new": np.full((12, 4), np.nan)}, "x_new must be finite"),
        ({"x_new": jaxmc.Candidates(np.ones((12, 4, 4)))}, "not Candidates"),
        ({"y_new": [0, 1]}, "y_new must have one entry for each of the 12"),
        ({"y_new": [4] * 12}, "y_new must be integers from 0 to 3"),
        ({"mask": np.eye(4)[0]}, "y_new must be among the candidates"),
        ({"mask": np.zeros(4)}, "mask allows no class in row 0"),
        ({"cost": None}, "pass cost="),
        ({"cost": -1}, "cost must be non-negative"),
        ({"tol": 0}, "tol must be positive"),
        ({"max_seconds": 1}, "without tol there are none"),
        ({"tol": 1, "max_seconds": -1}, "max_seconds must be"),
        ({"solution": "fit"}, "solution must come from solve"),
    ],
)
def test_bad_arguments_are_refused(change, cause):
    study = make_study("large_margin", 0.125)
    arguments = {"solution": None, "x_new": study.x_new, "y_new": study.new.y, "cost": 1}
    with pytest.raises(ValueError, match=cause):
        jaxmc.influence(study.train.problem(), **arguments | change)


def test_problems_without_bounds_on_new_rows_are_refused():
    case, loss = make_study("large_margin", 0.125).train, jaxmc.MaxEnt()
    precomputed = case.but(x=case.x @ case.x.T, kernel=jaxmc.kernels.Precomputed())
    tokens = jaxmc.Chain(np.ones((2, 2, 1)), [2, 2])
    chain = jaxmc.make_problem(tokens, [[0, 1], [1, 0]], loss=loss, C=1)
    problems = {
        "no precomputed kernel": precomputed.problem(),
        "norm_order > 1": case.but(norm_order=1.0).problem(),
        "sequences are not supported": chain,
    }
    for cause, problem in problems.items():
        with pytest.raises(ValueError, match=cause):
            jaxmc.influence(problem, None, case.x, case.y)

    def traced(lam):
        return jaxmc.influence(dataclasses.replace(case.problem(), lam=lam), None, case.x, case.y)

    with pytest.raises(ValueError, match="cannot be traced"):
        jax.jit(traced)(1.0)
