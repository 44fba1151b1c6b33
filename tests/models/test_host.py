"""Concrete arrays are scored in NumPy, which must agree with the traced code."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxmc
from jaxmc import kernels
from jaxmc.models import ChainModel, Model, Scaling, Support
from jaxmc.sklearn import Classifier

RANDOM = np.random.default_rng(0)
X, VECTORS = RANDOM.normal(size=(300, 4)), RANDOM.normal(size=(600, 4))
PARAMS = RANDOM.normal(size=(600, 3)) / 10
LOSS = jaxmc.MaxEnt(2.0, 0.5)
SCALING = Scaling(np.full(4, 0.1), np.full(4, 2.0), intercept=True)
CHAIN = ChainModel(10 * PARAMS[:7], jaxmc.MaxEnt(2.0))
FUNCTIONS = jaxmc.scores, jaxmc.predict, jaxmc.probabilities


def kernel_model(kernel):
    return Model(PARAMS, LOSS, support=Support(kernel, np.arange(600), VECTORS, 4))


def laplace(x, z, gamma=1.0):
    return jnp.exp(-gamma * abs(x - z).sum())


def sequences(x):
    return jaxmc.Chain(x, np.bincount(np.sqrt(np.arange(len(x))).astype(int)))


MODELS = {
    "linear": (Model(PARAMS[:4], jaxmc.MaxEnt(), offset=PARAMS[4]), np.asarray),
    "scaled": (Model(PARAMS[:5], LOSS, scaling=SCALING), np.asarray),
    "lists": (Model(PARAMS[:2, 0], LOSS), lambda x: jaxmc.Candidates(x.reshape(-1, 2, 2))),
    "rbf": (kernel_model(kernels.WithIntercept(kernels.RBF(0.3))), np.asarray),
    "polynomial": (kernel_model(kernels.Polynomial(5, 0.1, 0.5)), np.asarray),
    "linear kernel": (kernel_model(kernels.Linear()), np.asarray),
    "precomputed": (
        Model(PARAMS[:2], LOSS, support=Support(kernels.Precomputed(), np.array([3, 1]), None, 4)),
        np.asarray,
    ),
    "chain": (CHAIN, sequences),
}


@pytest.mark.parametrize("name", MODELS)
def test_any_batch_compiles_nothing_and_agrees_with_jit(name, compilations):
    model, form = MODELS[name]
    on_device = jax.device_put(model)
    found = {size: [f(on_device, form(X[:size])) for f in FUNCTIONS] for size in (1, 9, 300)}
    assert not compilations
    whole = form(X)
    expected = jax.jit(lambda model: [f(model, whole) for f in FUNCTIONS])(model)
    for size, results in found.items():
        for result, wanted in zip(results, expected, strict=True):
            assert isinstance(result, jax.Array)
            assert result.dtype == wanted.dtype
            part = np.asarray(wanted)[tuple(map(slice, result.shape))]
            np.testing.assert_allclose(result, part, atol=1e-11, err_msg=str(size))


def test_handing_the_result_to_jax_is_no_implicit_transfer():
    with jax.transfer_guard("disallow"):
        found = jaxmc.scores(MODELS["linear"][0], X[:2])
    np.testing.assert_array_equal(found, jaxmc.scores(MODELS["linear"][0], X[:2]))


@pytest.mark.parametrize("name", ["linear", "scaled", "rbf"])
def test_sparse_rows_and_masks_compile_nothing(name, compilations):
    model, mask = MODELS[name][0], [True, False, True]
    found = jaxmc.probabilities(model, scipy.sparse.csr_array(X[:7]), mask)
    np.testing.assert_allclose(found, jaxmc.probabilities(model, X[:7], mask), atol=1e-12)
    assert not compilations


@pytest.mark.parametrize("kernel", [None, "rbf"])
def test_the_estimator_compiles_nothing_to_predict(kernel, compilations):
    estimator = Classifier("max_ent", kernel=kernel).fit(X[:40], np.arange(40) % 3)
    compilations.clear()
    for size in (1, 2, 300):
        expected = jaxmc.probabilities(estimator.model_, X[:size])
        np.testing.assert_allclose(estimator.predict_proba(X[:size]), expected, atol=1e-12)
        np.testing.assert_array_equal(estimator.predict(X[:size]), np.argmax(np.array(expected), 1))
    assert not compilations


def test_a_users_kernel_has_two_programs_for_all_batches(compilations):
    model = kernel_model(kernels.FromFunction(laplace))
    expected = np.exp(-abs(X[:, None] - VECTORS).sum(2)) @ PARAMS
    for size in (1, 5, 33, 256, 300):
        np.testing.assert_allclose(jaxmc.scores(model, X[:size]), expected[:size], atol=1e-12)
    assert len(compilations) == 2


def test_a_kernel_may_close_over_a_tracer():
    def total(gamma):
        kernel = kernels.FromFunction(lambda x, z: laplace(x, z, gamma))
        return jaxmc.scores(kernel_model(kernel), X[:2]).sum()

    distances = abs(X[:2, None] - VECTORS).sum(2)
    expected = (-distances * np.exp(-distances) @ PARAMS).sum()
    np.testing.assert_allclose(jax.grad(total)(1.0), expected, rtol=1e-10)


@pytest.mark.parametrize("name", ["linear", "rbf", "chain"])
def test_gradients_agree_with_differences_on_the_host(name):
    model, form = MODELS[name]
    change = np.random.default_rng(1).normal(size=model.params.shape)

    def first(step):
        moved = dataclasses.replace(model, params=model.params + step * change)
        return jaxmc.probabilities(moved, form(X[:9]))

    slope = jax.jit(jax.grad(lambda step: first(step)[..., 0].sum()))(0.0)
    rise = np.asarray(first(1e-6)) - np.asarray(first(-1e-6))
    np.testing.assert_allclose(slope, rise[..., 0].sum() / 2e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("rbf", "_support._COMPILED_WORK", 0),
        ("chain", "_chain._HOST_LENGTH", 0),
        ("chain", "_host_chains._PAIRS", 20),
        ("chain", "_host_chains._SAFE_RANGE", 0),
    ],
)
def test_the_ways_for_large_jobs_give_the_same(name, setting, value, monkeypatch):
    model, form = MODELS[name]
    expected = [function(model, form(X)) for function in FUNCTIONS]
    monkeypatch.setattr(f"jaxmc.models.{setting}", value)
    for function, wanted in zip(FUNCTIONS, expected, strict=True):
        np.testing.assert_allclose(function(model, form(X)), wanted, atol=1e-12)
