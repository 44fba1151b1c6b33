"""Jackknife+ sets against those of brute-force refits."""

import jax
import numpy as np
import pytest
from new_rows_reference import SLACK, as_lists, make_study, strangeness
from reference import RBF

import jaxmc
from jaxmc._new_rows import _jackknife
from jaxmc._new_rows._screens import Scores
from jaxmc._new_rows._strangeness import Rule
from jaxmc.conformal import jackknife_plus

STUDIES = {
    "probabilities": ("max_ent", {}),
    "hinge": ("max_hinge", {}),
    "kernel": ("max_ent", {"kernel": RBF}),
}


def unweighted(loss, C, **fields):
    return make_study(loss, C, weighted=False, **fields)


def run(study, dtype=np.float64, **options):
    problem = study.train.problem(dtype)
    return jackknife_plus(problem, None, study.x_new, mask=study.new.mask, **options)


def assert_right(result, study, alpha):
    """The reference cannot tell a tie from a near one."""
    least, most = study.sets(alpha, -SLACK), study.sets(alpha, SLACK)
    assert np.all(result.sets >= most)
    assert np.all((result.sets <= most)[result.certified])
    return (least == most).all(1)


@pytest.mark.parametrize("C", [0.125, 64.0])
@pytest.mark.parametrize("name", STUDIES)
def test_sets_are_exact_and_certified_unless_they_hang_on_a_tie(name, C):
    study = unweighted(STUDIES[name][0], C, **STUDIES[name][1])
    for alpha in (0.05, 0.2, 0.5, 0.9):
        result = run(study, alpha=alpha)
        clear = assert_right(result, study, alpha)
        assert clear.sum() >= 9
        assert result.certified[clear].all()


def test_a_tie_counts_for_the_class():
    """Each training row is asked about again, at the α that makes its own vote decide."""
    study = unweighted("max_ent", 0.125)
    voters = np.count_nonzero(study.train.weights)
    alphas = [round((k + 0.5) / (voters + 1), 4) for k in range(1, voters)]
    tied = [a for a in alphas if (study.sets(a, -SLACK) != study.sets(a, SLACK)).any()]
    assert tied
    for alpha in tied:
        result = run(study, alpha=alpha)
        np.testing.assert_array_equal(result.sets, study.sets(alpha, SLACK))
        assert not result.certified[0]


def test_sets_that_are_cut_short_contain_the_exact_ones():
    study = unweighted("max_ent", 64.0)
    result = run(study, alpha=0.2, max_seconds=0)
    assert_right(result, study, 0.2)
    assert (result.sets > study.sets(0.2)).any()


def test_pairs_take_turns_when_their_votes_do_not_fit(monkeypatch):
    monkeypatch.setattr(_jackknife, "_MAX_DOUBTS", 30 * 11)
    study = unweighted("max_ent", 64.0)
    result = run(study, alpha=0.2)
    assert result.certified[assert_right(result, study, 0.2)].all()


def test_candidate_lists():
    study = unweighted("large_margin", 64.0)
    problem, new = as_lists(study)
    result = jackknife_plus(problem, None, new, alpha=0.2)
    assert result.certified[assert_right(result, study, 0.2)].all()


@pytest.mark.usefixtures("x64_off")
@pytest.mark.filterwarnings("ignore:.*classes too many")
@pytest.mark.parametrize("C", [0.125, 64.0])
def test_float32_alone(C):
    study = unweighted("max_ent", C)
    result = run(study, np.float32, alpha=0.2)
    assert_right(result, study, 0.2)
    assert result.certified.any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "loss", [None, jaxmc.MaxEnt(2.0), jaxmc.MaxEnt(2.0, 1.5), jaxmc.MaxEnt(2.0, -20.0)]
)
def test_strangeness_holds_for_all_scores_within_the_error(loss, dtype):
    rng, shape = np.random.default_rng(0), (2000, 4)
    scores = (rng.integers(-2, 3, shape) * 10.0 ** rng.uniform(-3, 1.5, (2000, 1))).astype(dtype)
    mask, errors = rng.random(shape) < 0.7, rng.choice([0, 0.125, 2], 2000).astype(dtype)
    mask[:, 0] = True
    rule = Rule(None, None)
    if loss is not None:
        rule = Rule(dtype(loss.scale), dtype(loss.margin) if loss.margin else None)
    found = jax.jit(Rule.strangeness)(rule, Scores(scores, errors), mask)
    moved = scores.astype(np.longdouble) + errors[:, None] * rng.integers(2, size=shape)
    exact = strangeness(np.where(mask, moved, -np.inf), loss)
    assert np.all((np.asarray(found.low) <= exact) & (exact <= np.asarray(found.high)))
    close = (errors == 0)[:, None] & np.isfinite(exact)
    assert np.max(np.asarray(found.high)[close] - np.asarray(found.low)[close]) < 0.01


@pytest.mark.parametrize(
    ("alpha", "rows", "quorum"),
    [(0.1, 9, 9), (0.3, 9, 7), (0.1, 10, 10), (1 / 3, 29, 20), (np.float32(0.7), 29, 9)],
)
def test_alpha_is_taken_as_it_was_meant(alpha, rows, quorum):
    case = unweighted("max_ent", 0.125).train.but(weights=2.0 * (np.arange(30) < rows))
    assert _jackknife.count_quorum(case.problem(), alpha) == quorum


@pytest.mark.parametrize(
    ("weights", "alpha", "cause"),
    [
        (np.ones(30), 0.03, "too small for 30 training rows.*at least 1/31, or at least 33 rows"),
        (np.arange(30) < 8, 0.1, "too small for 8 training rows"),
        (np.ones(30), 0, "between 0 and 1"),
        (np.ones(30), 1, "between 0 and 1"),
        (np.ones(30), np.nan, "alpha must be finite"),
        (np.ones(30), [0.1, 0.2], "one number"),
        (np.arange(30), 0.1, "equal weight, but the weights run from 1 to 29"),
        (np.zeros(30), 0.1, "weights are all 0"),
    ],
)
def test_bad_levels_and_weights_are_refused(weights, alpha, cause):
    case = unweighted("max_ent", 0.125).train.but(weights=weights)
    with pytest.raises(ValueError, match=cause):
        jackknife_plus(case.problem(), None, case.x, alpha=alpha)
