"""Bounds on the Gaussian complexity of the ball ‖W‖_{2,p} <= Λ, after Lei et al. (2015).

G = (1/N)·E sup_W Σ_ij g_ij f_j(x_i) = (Λ/N)·E‖(√(g_jᵀKg_j))_j‖_{p*}, for standard normal g_ij. The
closed forms are factors Γ with G <= Γ·Λ·√(tr K)/N. They hold for every t from 2 to p*.
"""

from typing import Any

import jax.scipy.special
import numpy as np
import scipy.special
from jax import Array
from jax.typing import ArrayLike

from jaxmc import _inputs
from jaxmc._inputs import namespace
from jaxmc.bounds import _sample
from jaxmc.bounds._bound import Bound
from jaxmc.bounds._conditions import or_infinite
from jaxmc.problems import FlatProblem

_TRIED_ORDERS = 512


def gaussian_complexity(
    problem: FlatProblem,
    key: Array,
    *,
    radius: ArrayLike = 1.0,
    delta: ArrayLike = 0.05,
    draws: int = 64,
) -> Bound:
    """G of the ball ‖W‖_{2,p} <= `radius` on the problem's rows, by Monte Carlo.

    The value is the sum of the terms `estimate`, which is unbiased, `confidence` and `rounding`.
    It is at least G with probability 1 - `delta` over `key`. All weights must be 1.
    """
    radius, delta = _inputs.as_scalar(radius, "radius", float), as_probability(delta)
    params = np.zeros(problem.params_shape, problem.dtype)
    sample = _sample.read(problem, params, _sample.as_key(key), draws)
    terms = {name: radius * term for name, term in monte_carlo(sample, delta).items()}
    value = or_infinite(sum(terms.values()), sample.unweighted & (radius > 0))
    terms |= {"largest_eigenvalue": sample.draws.largest_eigenvalue, "delta": delta}
    return Bound("Monte Carlo", "Gaussian complexity", "monte_carlo", value, terms)


def as_probability(delta: ArrayLike) -> Any:
    """A valid δ. A bad one that is traced becomes NaN."""
    checked = _inputs.as_scalar(delta, "delta", float, positive=False)
    valid = (checked > 0) & (checked < 1)
    _inputs.require(valid, "delta", "above 0 and below 1", checked)
    return namespace(checked).where(valid, checked, np.nan)[()]


def monte_carlo(sample: _sample.Sample, delta: Any) -> dict[str, Any]:
    """Terms whose sum is at least G/Λ, with probability 1 - δ.

    A draw is a √λ_max-Lipschitz function of its Gaussians, so the mean of T is sub-Gaussian with
    variance λ_max/T.
    """
    xp, draws = namespace(sample, delta), sample.draws
    confidence = xp.sqrt(-2 * draws.largest_eigenvalue * xp.log(delta) / draws.number)
    terms = {"estimate": draws.mean, "confidence": confidence, "rounding": draws.rounding}
    return {name: term / sample.num_rows for name, term in terms.items()}


def _norm_moment(num_classes: int, order: Any) -> Any:
    """(E‖g‖_t^t)^(1/t) = c^(1/t)·m_t, which for t >= 2 is at least √(E‖g‖_t²)."""
    special = jax.scipy.special if _inputs.is_traced(order) else scipy.special
    logarithm = np.log(num_classes / np.pi**0.5) + special.gammaln((order + 1) / 2)
    return 2**0.5 * namespace(order).exp(logarithm / order)


def _corollary_order(num_classes: int, dual_order: Any) -> Any:
    """The paper's t = 2 ln c, kept from 2 to p*: below 2 there is no strong convexity."""
    return namespace(dual_order).minimum(dual_order, max(2.0, 2 * np.log(num_classes)))


def _tried_orders(num_classes: int, dual_order: Any) -> Any:
    """Values of t from 2 to p*, or to beyond the best one."""
    grid = np.linspace(2, 2 * np.log(num_classes) + 4, _TRIED_ORDERS)
    return namespace(dual_order).minimum(dual_order, grid)


def strongly_convex(num_classes: int, dual_order: Any) -> Any:
    """Theorem 7 for ½‖W‖²_{2,t*}, with its true modulus 1/(t - 1), at the best t."""
    orders = _tried_orders(num_classes, dual_order)
    return ((orders - 1) ** 0.5 * _norm_moment(num_classes, orders)).min()


def as_proved(num_classes: int, dual_order: Any) -> Any:
    """Corollary 8 as its proof leaves it, with the modulus 1/t."""
    order = _corollary_order(num_classes, dual_order)
    return order**0.5 * _norm_moment(num_classes, order)


def lemma_b3(num_classes: int, dual_order: Any) -> Any:
    """Corollary 8 with m_t <= (2t)^(1/2 + 1/t): Lemma B.3, which is true for t >= 2."""
    order = _corollary_order(num_classes, dual_order)
    return order**0.5 * num_classes ** (1 / order) * (2 * order) ** (0.5 + 1 / order)


def direct(num_classes: int, dual_order: Any) -> Any:
    """Jensen's inequality on the formula for G, at the best t."""
    return _norm_moment(num_classes, _tried_orders(num_classes, dual_order)).min()
