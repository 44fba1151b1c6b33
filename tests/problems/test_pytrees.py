import dataclasses
import itertools

import jax
import numpy as np
from reference import COMPOSITE

from jaxmc import kernels, losses, solvers
from jaxmc._numerics.pytree import register_variant

VARIANTS = [
    *(loss() for loss in losses.BY_NAME.values()),
    COMPOSITE,
    kernels.Linear(),
    kernels.RBF(1.0),
    kernels.Polynomial(2),
    kernels.Polynomial(3),
    kernels.Precomputed(),
    kernels.WithIntercept(kernels.Linear()),
    solvers.Newton(),
    solvers.DualAscent(),
    solvers.Alternating(),
    solvers.Decomposition(),
]


def test_no_two_variants_can_share_a_compilation():
    for first, second in itertools.combinations(VARIANTS, 2):
        assert jax.tree.structure(first) != jax.tree.structure(second)
    for variant in VARIANTS:
        assert jax.tree.map(lambda leaf: leaf, variant) == variant


def test_jit_tells_many_like_classes_apart():
    def variant(number):
        return register_variant(dataclasses.make_dataclass("Empty", [], namespace={"n": number}))()

    read = jax.jit(lambda node: node.n)
    np.testing.assert_array_equal([read(variant(n)) for n in range(60)], np.arange(60))
