"""Sums of products at the sizes where XLA's library fusions go wrong: see docs/architecture.md."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxmc
from jaxmc._numerics.rounding import sum_products
from jaxmc.losses._base import Curvature, pairing

LANES, ROWS, CLASSES = 3, 40_000, 6


@pytest.mark.rounding
def test_lanes_that_share_a_factor_get_their_own_sums():
    rng = np.random.default_rng(0)
    shared = rng.random((ROWS, CLASSES), np.float32) + 0.5
    lanes = rng.random((LANES, ROWS, CLASSES), np.float32) / CLASSES
    sums = (shared.astype(float) * lanes).sum(-1)

    def each_lane(function, common, own=lanes):
        return jax.jit(jax.vmap(function, (None, 0)))(common, own)

    def assert_close(computed, expected):
        np.testing.assert_allclose(computed, expected, rtol=1e-4, atol=1e-5)

    columns = each_lane(lambda a, b: sum_products(a, b, 0), shared.T, lanes.swapaxes(1, 2))
    assert_close(columns, sums)
    assert_close(each_lane(lambda a, v: pairing(a, v) * a[:, 0], shared), sums * shared[:, 0])
    assert_close(
        each_lane(lambda curvature, v: curvature.apply(v), Curvature(2 * shared, shared)),
        shared * (lanes * (2 + shared.sum(1, keepdims=True)) - sums[..., None]),
    )

    labels = np.arange(ROWS) % 3
    x, params = (rng.normal(size=shape).astype(np.float32) for shape in ((ROWS, 3), (2, 3, 3)))
    dual = rng.random((ROWS, 3), np.float32) / 3 * (labels[:, None] != np.arange(3))
    problem = jaxmc.make_problem(x, labels, loss=jaxmc.MaxEnt(), lam=0.1)
    gaps = each_lane(
        lambda given, w: jaxmc.duality_gap(given[0], w, given[1]), (problem, dual), params
    )
    shares = dual + np.eye(3)[labels] * (1 - dual.sum(1, keepdims=True))
    scores = x.astype(float) @ params
    divergences = (shares * (np.log(shares) - log_softmax(scores, -1))).sum(-1).mean(-1)
    residuals = params - x.T @ (np.eye(3)[labels] - shares) / (0.1 * ROWS)
    exact = divergences + 0.1 / 2 * (residuals**2).sum((1, 2))
    # The allowance for a float32 sum of this many rows is 0.24%.
    assert ((exact <= gaps) & (gaps <= 1.005 * exact)).all()
