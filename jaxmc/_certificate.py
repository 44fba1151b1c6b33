"""The duality gap, and the ball around the exact solution that it proves.

Every iterate of every solver is judged here, on the whole problem. Each bound includes the
rounding of its own computation; docs/certificates.md has the derivation. Inside this file gaps
are in units of P/lam.
"""

from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._rounding import gamma, is_double, norm, underflow
from jaxmc.losses._base import pairing
from jaxmc.problem import Problem


class Certificate(NamedTuple):
    """What is proved about parameters W and a feasible dual a."""

    params: Array
    dual: Array
    primal_value: Array
    residual: Array
    """W - V(a). For a smooth loss, the gradient of P/lam."""
    residual_error: Array
    """A bound on the norm of the rounding error in `residual`."""
    loss_gap: Array
    """A bound on Σ_i C s_i [L_i - a_i·v_i + Ω(a_i)]."""
    loss_noise: Array
    """Roughly the part of `loss_gap` that allows for rounding. It only decides when to stop."""

    @property
    def scaled_gap(self) -> Array:
        """A bound on (P(W) - D(a))/lam."""
        return self.loss_gap + (self.offset(2) + self.residual_error) ** 2 / 2

    @property
    def noise(self) -> Array:
        """Roughly the least `scaled_gap` that this precision can prove."""
        return self.loss_noise + self.residual_error**2 / 2

    @property
    def center(self) -> Array:
        """(W + V)/2."""
        return self.params - self.residual / 2

    def offset(self, times: float = 1) -> Array:
        """A multiple of the distance from W to `center`."""
        widen = 1 + gamma(self.residual.size + 8, self.residual.dtype)
        return times / 2 * widen * norm(self.residual)

    def radius(self, removed: ArrayLike = 0.0) -> Array:
        """A bound on the distance from `center` to the exact solution.

        With `removed` = ‖φ(x_k) ⊗ α_k‖ it bounds the distance from `center` - φ(x_k) ⊗ α_k/2 to
        the solution without row k.
        """
        half = self.offset() + (self.residual_error + removed) / 2
        return jnp.sqrt(self.loss_gap + half**2) + self.residual_error / 2

    def gap(self, problem: Problem) -> Array:
        """A bound on P(W) - D(a), wide enough to show in the rounded value of P."""
        resolution = gamma(32, problem.dtype) * self.primal_value
        return problem.lam * self.scaled_gap + resolution + underflow(2, problem.dtype)


def certify(problem: Problem, params: Array, dual: Array) -> Certificate:
    """The certificate of any parameters and any dual, which is first made feasible.

    A smooth loss uses its own maximiser as the dual. The loss terms of the gap are then exactly
    zero, and the radius is half the norm of the gradient.
    """
    if not problem.loss.smooth:
        return _certify_pair(problem, params, dual)
    violations, error = bounded_violations(problem, params)
    dual = problem.loss.maximizer(violations)
    zero = jnp.zeros((), problem.dtype)
    return Certificate(
        params,
        dual,
        problem._objective(problem.loss.value(violations), params),
        *_residual(problem, params, dual, maximizer_error(problem, dual, error)),
        loss_gap=zero,
        loss_noise=zero,
    )


def amend(
    problem: Problem, full: Certificate, rows: Array, dual: Array, removed: Array
) -> Certificate:
    """From a hinge's certificate, one for the problem without the row `removed`, at the same
    parameters and with a new dual on some distinct rows. The other rows' terms are unchanged.

    Only the ball of the result is meaningful: its `dual` and `primal_value` are those of `full`.
    """
    part, lone = problem._take(rows), problem._take(removed[None])
    kept = jnp.where((rows == removed)[:, None], full.dual[rows], dual)
    new = _certify_pair(part, full.params, kept)
    old = _certify_pair(part, full.params, full.dual[rows])
    own = _certify_pair(lone, full.params, full.dual[removed][None])
    error = full.residual_error + new.residual_error + old.residual_error + own.residual_error
    # Each error includes four roundings of its residual, so doubling covers the sum's own.
    return full._replace(
        residual=(full.residual + (new.residual - old.residual)) + (full.params - own.residual),
        residual_error=2 * error,
        loss_gap=full.loss_gap + new.loss_gap,
    )


def duality_gap(problem: Problem, params: ArrayLike, dual: ArrayLike) -> Array:
    """A bound on P(params) - D(dual), and so on P(params) - min P; +inf for an infeasible dual.

    It is a sum of non-negative terms plus an allowance for rounding, so it stays true where the
    difference of the two objectives has cancelled.
    """
    params, dual = jnp.asarray(params, problem.dtype), jnp.asarray(dual, problem.dtype)
    chex.assert_shape(params, problem._params_shape)
    chex.assert_shape(dual, problem._dual_shape)
    gap = _certify_pair(problem, params, dual).gap(problem)
    return jnp.where(jnp.isfinite(problem._conjugates(dual)).all(), gap, jnp.inf)


def bounded_violations(problem: Problem, params: Array) -> tuple[Array, Array]:
    """The violations, and for each row a bound on their error, with one rounding to spare."""
    scores = problem.features.bounded_scores(params)
    return problem._violations(scores.value), 2 * scores.error + violation_rounding(
        problem, scores.size
    )


def violation_rounding(problem: Problem, size: Array) -> Array:
    """For each row, the error of three roundings in violations, from scores of at most `size`."""
    cost = jnp.ones((), problem.dtype)
    if problem.cost is not None:
        cost = problem._on_rivals(problem.cost).max(-1)
    return gamma(3, problem.dtype) * (2 * size + jnp.abs(problem.loss._required_margin(cost)))


def maximizer_error(problem: Problem, dual: Array, violation_error: Array) -> Array:
    """For each row, a bound on the ℓ1 distance from a computed maximiser to the exact one."""
    # The violations' error enters the numerator and the normaliser, and the rounding of the
    # exponent as much again.
    relative = jnp.expm1(4 * violation_error * problem.loss._sensitivity())
    relative += (1 + relative) * gamma(problem.num_classes + 16, problem.dtype)
    flushed = underflow(problem.num_classes, problem.dtype)
    return jnp.minimum((dual.sum(-1) + flushed) * relative + flushed, 2)


def _certify_pair(problem: Problem, params: Array, dual: Array) -> Certificate:
    loss, dtype = problem.loss, problem.dtype
    dual = loss._clip(problem._on_rivals(dual))
    violations, error = bounded_violations(problem, params)
    raised = violations + error[:, None]
    total = dual.sum(-1)
    # Adding a zero is exact, which matters where roundings are not negligible anyway.
    terms: Array | int = problem.num_classes
    if not (is_double(dtype) or loss.smooth):
        terms = ((dual > 0) | (raised > 0)).sum(-1)

    losses = loss.value(raised)
    gaps = jnp.maximum(losses - pairing(dual, raised) + loss._potential(dual), 0)
    size = losses + gaps + loss._potential_size(dual)
    allowance = 2 * total * error + gamma(3 * terms + 3 + 16 * loss.smooth, dtype) * size
    costs = problem._row_costs
    return Certificate(
        params,
        dual,
        problem._objective(loss.value(violations), params),
        *_residual(problem, params, dual, gamma(terms + 1, dtype) * total),
        loss_gap=(1 + gamma(problem.num_rows + 16, dtype)) * (costs * (gaps + allowance)).sum(),
        loss_noise=(costs * (allowance + error * (total > 0))).sum(),
    )


def _residual(
    problem: Problem, params: Array, dual: Array, dual_error: Array
) -> tuple[Array, Array]:
    """W - V(a) and its error, when row i of the dual is off by `dual_error[i]` in ℓ1."""
    dtype = problem.dtype
    dual_params, error = problem.features.bounded_adjoint(problem._coefficients(dual))
    dual_error += gamma(problem.num_classes + 4, dtype) * dual.sum(-1)
    error += (problem._row_costs * problem._reach * dual_error).sum()
    # This covers the subtraction, and that of `Certificate.center`.
    error += gamma(4, dtype) * (norm(params) + norm(dual_params))
    error += 4 * underflow(params.size + problem.num_rows, dtype) ** 0.5
    return params - dual_params, (1 + gamma(problem.num_rows + params.size, dtype)) * error
