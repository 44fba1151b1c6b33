import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from sklearn.metrics import pairwise

import jaxmc
from jaxmc import kernels
from jaxmc.models import Model, Scaling, Support

PARAMS = np.array([[1.0, 0.0, -1.0], [0.0, 2.0, 1.0]])
HINGE = Model(PARAMS, jaxmc.MaxHinge())
MAX_ENT = Model(PARAMS, jaxmc.MaxEnt(scale=2.0, margin=1.0))
X = np.array([[3.0, 1.0], [0.0, 0.0], [-2.0, 1.0]])
SCORES = [[3, 2, -2], [0, 0, 0], [-2, 2, 3]]
MASK = np.array([[False, True, True], [False, False, True], [True, True, False]])


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        jnp.asarray,
        np.ndarray.tolist,
        np.int32,
        np.float32,
        scipy.sparse.csr_matrix,
        scipy.sparse.coo_array,
        scipy.sparse.lil_array,
    ],
)
def test_scores_and_predictions_by_hand(form):
    assert jaxmc.scores(HINGE, form(X)).tolist() == SCORES
    assert jaxmc.predict(HINGE, form(X)).tolist() == [0, 0, 2]
    assert jaxmc.predict(HINGE, form(X), MASK).tolist() == [1, 2, 1]
    assert jaxmc.predict(HINGE, form(X), [False, True, True]).tolist() == [1, 1, 2]


def test_sparse_rows_are_scored_in_blocks(monkeypatch):
    monkeypatch.setattr("jaxmc.models._flat._BLOCK_ENTRIES", 4)
    assert jaxmc.scores(HINGE, scipy.sparse.csr_array(X)).tolist() == SCORES


def test_scores_have_the_precision_of_the_model():
    assert jaxmc.scores(Model(np.float32(PARAMS), jaxmc.MaxHinge()), X).dtype == np.float32
    assert jaxmc.scores(HINGE, np.float32(X)).dtype == np.float64


@pytest.mark.parametrize("function", [jaxmc.predict, jaxmc.probabilities])
def test_jit_and_vmap(function):
    scaling = Scaling(np.array([1.0, 0.0]), np.array([2.0, 3.0]), unit_norm=True)
    model = dataclasses.replace(MAX_ENT, scaling=scaling, labels=("a", "b", "c"))
    expected = function(model, X, MASK)
    batch = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), model)
    for result in [
        jax.jit(function)(model, X, MASK),
        jax.jit(jax.vmap(function, in_axes=(None, 0, 0)))(model, X, MASK),
        jax.jit(jax.vmap(lambda model: function(model, X, MASK)))(batch)[1],
    ]:
        np.testing.assert_allclose(result, expected, rtol=1e-12)


def test_a_large_shift_is_removed_in_float64_even_with_x64_off():
    model = dataclasses.replace(HINGE, scaling=Scaling(np.full(2, 1e12), np.ones(2)))
    with jax.enable_x64(False):
        assert jaxmc.scores(model, X + 1e12).tolist() == SCORES


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csc_array])
def test_bad_features_are_refused(form):
    with pytest.raises(ValueError, match="x has 3 features, but the model was fitted on 2"):
        jaxmc.predict(HINGE, form(np.ones((2, 3))))
    for bad in (np.nan, np.inf):
        with pytest.raises(ValueError, match=r"x .*row 2"):
            jaxmc.predict(HINGE, form(np.array([[1, 1], [0, 0], [0, bad]])))


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ([True, False], "does not broadcast"),
        ([0, 1, 2], "true or false"),
        (MASK & [True, True, False], "no class in row 1"),
    ],
)
def test_bad_masks_are_refused(mask, cause):
    with pytest.raises(ValueError, match=cause):
        jaxmc.predict(HINGE, X, mask)


def population_model(truth, loss, **options):
    """One input, seen with each label in the proportions `truth`, and almost no penalty."""
    size = len(truth)
    problem = jaxmc.make_problem(
        np.ones((size, 1)), np.arange(size), loss=loss, lam=1e-9, weights=truth, **options
    )
    return jaxmc.make_model(problem, jaxmc.solve(problem))


@pytest.mark.parametrize(("scale", "margin"), [(1.0, 0.0), (2.0, 1.0), (0.5, 3.0), (4.0, 1.0)])
def test_probabilities_recover_the_population(scale, margin):
    truth = np.array([0.6, 0.3, 0.1])
    model = population_model(truth, jaxmc.MaxEnt(scale, margin))
    np.testing.assert_allclose(jaxmc.probabilities(model, [[1.0]])[0], truth, atol=1e-3)
    softmax = jax.nn.softmax(scale * jaxmc.scores(model, [1.0]))
    assert (abs(softmax[0] - truth[0]) > 0.1) == (margin != 0)


def test_probabilities_where_one_minus_pi_cancels():
    # With two classes, the odds are (1 + exp(z − scale·margin)) / (1 + exp(−z − scale·margin)).
    model = Model(np.array([[1.0, 0.0]]), jaxmc.MaxEnt(scale=100.0, margin=1.0))
    result = jaxmc.probabilities(model, [[0.5], [1.0], [-1e8]])
    np.testing.assert_allclose(result, [[1 / 2, 1 / 2], [2 / 3, 1 / 3], [0, 1]], atol=1e-12)


def test_masked_probabilities_are_those_of_the_remaining_classes():
    result = jaxmc.probabilities(MAX_ENT, X, MASK)
    without_first = jaxmc.probabilities(dataclasses.replace(MAX_ENT, params=PARAMS[:, 1:]), X)
    np.testing.assert_allclose(result[0], [0, *without_first[0]])
    assert result[1].tolist() == [0, 0, 1]
    gradient = jax.jit(jax.grad(lambda x: jaxmc.probabilities(MAX_ENT, x, MASK)[:, 1].sum()))(X)
    assert np.isfinite(gradient).all()


def test_probabilities_are_refused_for_a_hinge():
    with pytest.raises(ValueError, match="max_hinge model do not determine class probabilities"):
        jaxmc.probabilities(HINGE, X)


def test_probabilities_are_refused_only_where_costs_matter():
    truth, unit = np.array([0.6, 0.3, 0.1]), 1 - np.eye(3)
    uneven = unit * [1, 2, 3]
    for margin, class_cost in [(1.0, unit), (0.0, uneven)]:
        model = population_model(truth, jaxmc.MaxEnt(margin=margin), class_cost=class_cost)
        np.testing.assert_allclose(jaxmc.probabilities(model, [1.0]), truth, atol=1e-3)
    model = population_model(truth, jaxmc.MaxEnt(margin=1.0), class_cost=uneven)
    with pytest.raises(ValueError, match="unit costs or margin 0"):
        jax.jit(jaxmc.probabilities)(model, np.ones(1))


def test_make_model_traces_and_refuses_an_unusable_solution():
    problem = jaxmc.make_problem(np.ones((3, 1)), np.arange(3), loss=jaxmc.MaxEnt(), C=1.0)
    solution = jaxmc.solve(problem)
    np.testing.assert_array_equal(
        jax.jit(jaxmc.make_model)(problem, solution).params, solution.params
    )
    with pytest.raises(ValueError, match=r"shape \(1, 3\), but .* \(2, 3\)"):
        jaxmc.make_model(jaxmc.make_problem(X, np.arange(3), loss=jaxmc.MaxEnt(), C=1.0), solution)
    with pytest.raises(ValueError, match="not finite"):
        jaxmc.make_model(problem, dataclasses.replace(solution, params=solution.params * np.nan))


def laplacian(x, z):
    return jnp.exp(-0.3 * jnp.abs(x - z).sum())


RANDOM = np.random.default_rng(0)
TRAIN, NEW = RANDOM.normal(size=(12, 4)), RANDOM.normal(size=(7, 4))
SUPPORT = [1, 4, 5, 11]
COEFFICIENTS = RANDOM.normal(size=(12, 3)) * np.isin(np.arange(12), SUPPORT)[:, None]
KERNELS = {
    "linear": (kernels.Linear(), pairwise.linear_kernel),
    "rbf": (kernels.RBF(0.3), functools.partial(pairwise.rbf_kernel, gamma=0.3)),
    "polynomial": (
        kernels.Polynomial(3, 0.5, 2.0),
        functools.partial(pairwise.polynomial_kernel, degree=3, gamma=0.5, coef0=2),
    ),
    "function": (laplacian, functools.partial(pairwise.laplacian_kernel, gamma=0.3)),
    "precomputed": (kernels.WithIntercept(kernels.Precomputed()), lambda x, z: x @ z.T + 1),
}


def kernel_problem(kernel, x=TRAIN):
    return jaxmc.make_problem(x, np.arange(12) % 3, loss=jaxmc.MaxEnt(), C=1.0, kernel=kernel)


def with_params(problem, params):
    return jaxmc.make_model(problem, jaxmc.Solution(params, *[None] * 6))


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_model_keeps_its_support_and_agrees_with_scikit_learn(name):
    kernel, peer = KERNELS[name]
    train, new = (x @ TRAIN.T if name == "precomputed" else x for x in (TRAIN, NEW))
    problem, expected = kernel_problem(kernel, train), peer(NEW, TRAIN) @ COEFFICIENTS
    model = with_params(problem, COEFFICIENTS)
    assert model.support.indices.tolist() == SUPPORT
    assert all(np.shape(leaf)[:1] in [(), (4,)] for leaf in jax.tree.leaves(model))
    for form in (np.asarray, scipy.sparse.csr_array):
        np.testing.assert_allclose(jaxmc.scores(model, form(new)), expected, atol=1e-12)
    by_row = jax.jit(jax.vmap(jaxmc.probabilities, (None, 0)))(model, new)
    np.testing.assert_allclose(by_row, scipy.special.softmax(expected, axis=1), atol=1e-12)
    assert jaxmc.scores(model, new[:0]).shape == (0, 3)
    empty = with_params(problem, 0 * COEFFICIENTS)
    np.testing.assert_array_equal(jaxmc.scores(empty, new), np.zeros((7, 3)), strict=True)
    with pytest.raises(ValueError, match=r"all 12 training rows|fitted on 4"):
        jaxmc.scores(model, new[:, :3])


def test_traced_kernel_models_keep_every_row():
    kernel, peer = KERNELS["rbf"]
    problem, batch = kernel_problem(kernel), np.stack([COEFFICIENTS, COEFFICIENTS[::-1]])
    models = jax.jit(jax.vmap(with_params, (None, 0)))(problem, batch)
    assert models.params.shape == (2, 12, 3)
    found = jax.jit(jax.vmap(jaxmc.scores, (0, None)))(models, NEW)
    np.testing.assert_allclose(found, peer(NEW, TRAIN) @ batch, atol=1e-12)


def test_the_kernel_of_new_rows_is_never_held_whole():
    vectors, new = RANDOM.normal(size=(3000, 2)), RANDOM.normal(size=(9001, 2))
    support = Support(kernels.RBF(0.3), np.arange(3000), vectors, 2)
    model = Model(RANDOM.normal(size=(3000, 3)), jaxmc.MaxHinge(), support=support)
    compiled = jax.jit(jaxmc.scores).lower(model, new).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 3000 * 9001 / 4
    expected = pairwise.rbf_kernel(new[::100], vectors, gamma=0.3) @ model.params
    np.testing.assert_allclose(np.asarray(compiled(model, new))[::100], expected, atol=1e-10)


def test_an_rbf_far_from_the_origin_keeps_its_digits_in_float32():
    kernel, peer = KERNELS["rbf"]
    model = with_params(kernel_problem(kernel, np.float32(TRAIN + 1000)), np.float32(COEFFICIENTS))
    found = jaxmc.scores(model, NEW + 1000)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, peer(NEW, TRAIN) @ COEFFICIENTS, atol=2e-4)
