"""Label sequences through the launcher, against sums over every labelling."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import scipy.special
from launch.runs import OUT, column, results, write_table

import jaxmc

pytestmark = pytest.mark.usefixtures("no_plots")

RNG = np.random.default_rng(0)
# The two folds have the same lengths, and so share compilations.
LENGTHS = np.repeat(RNG.integers(1, 4, 12), 2)
OFFSETS, FOLD = np.concatenate([[0], np.cumsum(LENGTHS)]), np.arange(24) % 2
Y = np.concatenate([(RNG.integers(3) + np.arange(length)) % 3 for length in LENGTHS])
X = np.eye(3)[Y, :2] + RNG.normal(size=(len(Y), 2))
LETTERS = np.array(list("abc"))
WORDS = "--config.data.train=words.npz --config.data.train_folds=0 --config.data.scale=none"
TRAIN, TEST = np.flatnonzero(FOLD == 0), np.flatnonzero(FOLD == 1)


@pytest.fixture(autouse=True)
def words(launch):
    np.savez("words.npz", X=X, y=LETTERS[Y], offsets=OFFSETS, fold=FOLD)


def enumerated(word):
    """Every labelling, its joint features with the intercept, and the index of the true one."""
    lines = slice(*OFFSETS[word : word + 2])
    tokens = np.column_stack([X[lines], np.ones(LENGTHS[word])])
    paths = list(itertools.product(range(3), repeat=LENGTHS[word]))
    hot = np.eye(3)[np.array(paths)]
    joint = [tokens.T @ hot, hot[:, :-1].transpose(0, 2, 1) @ hot[:, 1:]]
    return np.array(paths), np.hstack(joint).reshape(len(paths), -1), paths.index(tuple(Y[lines]))


ALL = [enumerated(word) for word in range(24)]


def crf(words):
    def objective(w):
        value, gradient = w @ w / 2, w.copy()
        for _, joint, true in (ALL[word] for word in words):
            value += scipy.special.logsumexp(joint @ w) - joint[true] @ w
            gradient += scipy.special.softmax(joint @ w) @ joint - joint[true]
        return value, gradient

    return scipy.optimize.minimize(objective, np.zeros(18), jac=True, tol=1e-9).x


def decoded(word, w):
    paths, joint, _ = ALL[word]
    return paths[np.argmax(joint @ w)]


def margin(word, w):
    _, joint, true = ALL[word]
    return joint[true] @ w - np.delete(joint @ w, true).max()


def test_a_fit_on_one_fold_is_tested_on_the_others_and_predicts_a_table(launch):
    launch(f"{WORDS} --config.solver.tol=1e-12")
    w = crf(TRAIN)
    np.testing.assert_allclose(jaxmc.load(OUT / "model.npz").params.ravel(), w, atol=1e-5)
    assert column("row").tolist() == TRAIN.tolist()
    assert column("prediction", str).tolist() == [" ".join(LETTERS[decoded(i, w)]) for i in TRAIN]
    np.testing.assert_allclose(column("margin"), [margin(i, w) for i in TRAIN], atol=1e-4)
    assert set(column("certified", str)) == {"true"}
    wrong = [decoded(i, w) != Y[OFFSETS[i] : OFFSETS[i + 1]] for i in TEST]
    assert results()["test_error"] == pytest.approx(np.mean([row.any() for row in wrong]))
    assert results()["test_token_error"] == pytest.approx(np.concatenate(wrong).mean())

    owners = np.repeat(np.arange(24), LENGTHS)
    lines = FOLD[owners] == 1
    write_table("new.csv", {"word": owners[lines], "u": X[lines, 0], "v": X[lines, 1]})
    new = "--config.predict.model=out --config.data.test=new.csv --config.data.sequence=word"
    launch(f"--config.experiment=predict {new} --workdir new")
    expected = [scipy.special.softmax(ALL[i][1] @ w) @ (ALL[i][0] == 1) for i in TEST]
    found = column("probability_b", table="tokens.csv", folder=Path("new"))
    np.testing.assert_allclose(found, np.concatenate(expected), atol=1e-5)
    found = column("prediction", str, "tokens.csv", Path("new"))
    assert found.tolist() == [letter for i in TEST for letter in LETTERS[decoded(i, w)]]


def test_leave_one_out_agrees_with_refits(launch):
    launch(f"{WORDS} --config.experiment=leave_one_out --config.loo.rows=2,10,22")
    for at, word in enumerate([2, 10, 22]):
        w = crf(TRAIN[word != TRAIN])
        assert abs(column("margin")[at] - margin(word, w)) <= column("score_error")[at] + 1e-6
        assert column("prediction", str)[at] == " ".join(LETTERS[decoded(word, w)])
        assert np.linalg.norm(w - crf(TRAIN)) <= column("distance_bound")[at]
    share = column("wrong_tokens").sum() / column("length").sum()
    assert results()["loo_token_error_interval"] == pytest.approx([share, share])
    assert results()["loo_token_error"] == pytest.approx(share)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.model.loss=sum_hinge", 'take "max_ent" or "max_hinge"'),
        ("--config.model.kernel=rbf", "model.kernel is for rows"),
        ("--config.solver.method=newton", 'default solver or "primal"'),
        ("--config.experiment=audit", "is for rows and lists"),
    ],
)
def test_what_sequences_cannot_take_is_refused(launch, flags, message):
    (line,) = launch(f"{WORDS} {flags}", status=2).err.splitlines()
    assert message in line
