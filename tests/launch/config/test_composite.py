import itertools

import jax
import numpy as np
import pytest

from jaxmc.launch.config.composite import PHI, PSI, make_composite

NUMPY_PSI = {"identity": lambda s: s, "log1p": np.log1p, "sqrt1p": lambda s: np.sqrt(1 + s) - 1}
NUMPY_PHI = {
    "exp": lambda t: np.exp(-t),
    "logistic": lambda t: np.logaddexp(0, -t),
    "squared_hinge": lambda t: np.maximum(1 - t, 0) ** 2,
}


@pytest.mark.parametrize(("psi", "phi"), list(itertools.product(PSI, PHI)))
def test_exactly_the_convex_pairs_are_accepted(psi, phi):
    def value(margins):
        return NUMPY_PSI[psi](NUMPY_PHI[phi](margins).sum(-1))

    first, second = np.random.default_rng(0).normal(size=(2, 5000, 2)) * 4
    if (value((first + second) / 2) <= (value(first) + value(second)) / 2 + 1e-9).all():
        loss = make_composite(psi, phi)
        found = jax.jit(lambda margins: loss.psi(loss.phi(margins).sum(-1)))(first)
        np.testing.assert_allclose(found, value(first), atol=1e-12)
    else:
        with pytest.raises(ValueError, match="is not convex"):
            make_composite(psi, phi)
