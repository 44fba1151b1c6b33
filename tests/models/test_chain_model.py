import dataclasses
import json

import jax
import numpy as np
import pytest
import scipy.sparse
from chain_reference import CLASSES, make_words
from scipy.special import softmax

import jaxmc
from jaxmc.models import ChainModel, Model, Scaling

WORDS = make_words()
PARAMS = np.random.default_rng(1).normal(size=(4 + CLASSES, CLASSES))
MODEL = ChainModel(PARAMS, jaxmc.MaxEnt(scale=2.0))
MASK = np.random.default_rng(2).integers(1, 8, (*WORDS.y.shape, 1)) & [1, 2, 4] > 0


def by_listing(params, mask):
    """The best labellings, and the marginals at scale 2."""
    labels, marginals = np.full(WORDS.y.shape, -1), np.zeros((*WORDS.y.shape, CLASSES))
    for row, (paths, features, _, _) in enumerate(WORDS.lists):
        length = paths.shape[1]
        allowed = np.broadcast_to(mask, marginals.shape)[row, np.arange(length), paths].all(1)
        scores = np.where(allowed, features @ params.ravel(), -np.inf)
        labels[row, :length] = paths[scores.argmax()]
        marginals[row, :length] = np.tensordot(softmax(2 * scores), np.eye(CLASSES)[paths], 1)
    return labels, marginals


@pytest.mark.parametrize("size", [1, 1e4])
@pytest.mark.parametrize("mask", [None, MASK & WORDS.occupied[..., None], [True, False, True]])
def test_decoding_and_marginals_equal_listing(size, mask):
    model = dataclasses.replace(MODEL, params=size * PARAMS)
    labels, marginals = by_listing(model.params, True if mask is None else mask)
    rows = scipy.sparse.csr_array(WORDS.tokens[WORDS.occupied])
    for chain in (WORDS.chain, jaxmc.Chain(rows, WORDS.lengths)):
        np.testing.assert_array_equal(jaxmc.predict(model, chain, mask), labels)
        np.testing.assert_allclose(jaxmc.probabilities(model, chain, mask), marginals, atol=1e-12)


def test_prediction_can_be_traced_and_ignores_padding():
    occupied = WORDS.occupied[..., None]
    chain = jaxmc.Chain(np.where(occupied, WORDS.tokens, np.nan), WORDS.lengths)

    @jax.jit
    def apply(model, chain, mask):
        found = jaxmc.predict(model, chain, mask), jaxmc.probabilities(model, chain, mask)
        return *found, jaxmc.scores(model, chain)

    expected = *by_listing(PARAMS, MASK), occupied * (WORDS.tokens @ PARAMS[:4])
    for found, wanted in zip(apply(MODEL, chain, MASK), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-12)
    with_margin = dataclasses.replace(MODEL, loss=jaxmc.MaxEnt(2.0, 1.0))
    assert np.isnan(apply(with_margin, chain, MASK)[1][WORDS.occupied]).all()


def test_a_fitted_model_survives_its_file(tmp_path):
    problem = WORDS.problem()
    fitted = jaxmc.make_model(problem, jaxmc.solve(problem))
    scaling = Scaling(np.ones(3), np.full(3, 2.0), intercept=True)
    model = dataclasses.replace(fitted, scaling=scaling, labels=tuple("abc"))
    jaxmc.save(dataclasses.replace(model, feature_names=tuple("xyz")), tmp_path / "model.npz")
    loaded = jaxmc.load(tmp_path / "model.npz")
    assert (loaded.labels, loaded.feature_names) == (tuple("abc"), tuple("xyz"))

    raw = WORDS.tokens[..., :3]
    scaled = np.concatenate([(raw - 1) / 2, np.ones((*WORDS.y.shape, 1))], -1)
    np.testing.assert_allclose(
        jaxmc.probabilities(loaded, jaxmc.Chain(raw, WORDS.lengths)),
        jaxmc.probabilities(fitted, jaxmc.Chain(scaled, WORDS.lengths)),
        atol=1e-12,
    )
    arrays = dict(np.load(tmp_path / "model.npz"))
    assert json.loads(bytes(arrays["header"]))["kind"] == "chain"
    np.savez(tmp_path / "cut.npz", **arrays | {"params": np.eye(3)})
    with pytest.raises(ValueError, match=r"damaged.*\(d \+ c, c\)"):
        jaxmc.load(tmp_path / "cut.npz")


@pytest.mark.parametrize(
    ("model", "x", "mask", "cause"),
    [
        (MODEL, WORDS.tokens[0], None, "must be a jaxmc.Chain"),
        (Model(PARAMS, jaxmc.MaxEnt()), WORDS.chain, None, "cannot be a Chain"),
        (MODEL, jaxmc.Chain(np.ones((2, 5)), [2]), None, "5 features, but .* on 4"),
        (MODEL, WORDS.chain, np.ones(2), "does not broadcast"),
        (MODEL, WORDS.chain, [2, 1, 1], "true or false"),
        (MODEL, WORDS.chain, np.arange(4)[:, None] != 2, "no label in sequence 0, position 2"),
        (ChainModel(PARAMS, jaxmc.MaxHinge()), WORDS.chain, None, "max_hinge model"),
        (ChainModel(PARAMS, jaxmc.MaxEnt(margin=1.0)), WORDS.chain, None, "only at margin 0"),
    ],
)
def test_refusals(model, x, mask, cause):
    with pytest.raises(ValueError, match=cause):
        jaxmc.probabilities(model, x, mask)
