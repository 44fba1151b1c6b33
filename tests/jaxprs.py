"""What a traced program is made of."""

import jax

# JAX's inexact primitives that have no stated error. Its log1p is good only inside jaxmc's
# accurate one and inside softplus, which are measured whole. The theorems write
# softplus(x) as logaddexp(0, x).
UNMEASURED = frozenset(
    """acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cos cosh cumlogsumexp
    digamma erf erf_inv erfc exp2 fft igamma igammac lgamma log1p logistic polygamma
    regularized_incomplete_beta sin sinh tan tanh zeta""".split()  # noqa: SIM905
)
MEASURED_WHOLE = ("accurate_log1p", "softplus", "logaddexp")


def equations(tree, skipped=()):
    """Those of some jaxprs, and of all within them but the functions of these names."""
    for leaf in jax.tree.leaves(tree):
        jaxpr = getattr(leaf, "jaxpr", leaf)
        if hasattr(jaxpr, "eqns") and jaxpr.debug_info.func_name not in skipped:
            for equation in jaxpr.eqns:
                yield equation
                yield from equations(list(equation.params.values()), skipped)


def unmeasured(jaxpr):
    """The functions in it whose error no allowance knows."""
    return {equation.primitive.name for equation in equations(jaxpr, MEASURED_WHOLE)} & UNMEASURED
