"""The duality gap, and the ball around the exact solution that it proves.

Every iterate is judged on the whole problem: here, or in `chains/_certificate.py`. Each bound
includes the rounding of its own computation; docs/certificates.md has the derivation. Inside this
file gaps are in units of P/lam, and distances are in the norm ‖·‖_{2,p}.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc._numerics.rounding import Product, gamma, is_double, row_roundings, underflow
from jaxmc._numerics.serial import when
from jaxmc.losses._base import pairing
from jaxmc.problems.flat._problem import Problem, less_mean


class Imbalance(NamedTuple):
    """What a norm order below 2 adds to a certificate."""

    gap: Array
    """A bound on R(W) - ½Σ‖W_j‖²/β_j + R*(V) - ½Σβ_j‖V_j‖²."""
    modulus: Array


class Certificate(NamedTuple):
    """What is proved about parameters W and a feasible dual a. At p = 2, β is 1."""

    params: Array
    dual: Array
    primal_value: Array
    residual: Array
    """The parameters of W/β - V(a), for the β of W. For a smooth loss, the gradient of P/lam."""
    residual_norm: Array
    """A bound on √(Σβ_j‖residual_j‖²)."""
    residual_error: Array
    """A bound on that norm of the rounding error in `residual`."""
    loss_gap: Array
    """A bound on Σ_i C s_i [L_i - a_i·v_i + Ω(a_i)]."""
    imbalance: Imbalance | None
    allowance: Array
    """Roughly the part of the last two that allows for rounding. It only decides when to stop."""
    convex: Array
    """False if the loss or the kernel showed itself not to be. Nothing is proved then."""

    @classmethod
    def blank(cls, problem: Problem) -> Self:
        """A placeholder of the right shapes, which proves nothing."""
        params, dual, zero = (
            jnp.zeros(shape, problem.dtype)
            for shape in (problem.params_shape, problem.dual_shape, ())
        )
        imbalance = None if problem.euclidean else Imbalance(zero, zero)
        return cls(params, dual, zero, params, zero, zero, zero, imbalance, zero, jnp.array(False))

    @classmethod
    def estimate(cls, problem: Problem, params: Array, value: Array, gap: Array) -> Self:
        """A solver's guess at its next certificate, to try a goal on. It proves nothing."""
        found = cls.blank(problem)._replace(
            params=params, primal_value=value, loss_gap=gap, convex=jnp.array(True)
        )
        if found.imbalance is None:
            return found
        modulus = jnp.asarray(problem.regularizer.modulus)
        return found._replace(imbalance=found.imbalance._replace(modulus=modulus))

    @property
    def norm_gap(self) -> Array:
        """A bound on R(W) + R*(V) - ⟨W, V⟩."""
        gap = (self.residual_norm + self.residual_error) ** 2 / 2
        return gap if self.imbalance is None else gap + self.imbalance.gap

    @property
    def scaled_gap(self) -> Array:
        """A bound on (P(W) - D(a))/lam."""
        return self.loss_gap + self.norm_gap

    @property
    def noise(self) -> Array:
        """Roughly the least `scaled_gap` that this precision can prove."""
        return self.allowance + self.residual_error**2 / 2

    @property
    def center(self) -> Array:
        """(W + V)/2 at p = 2, and otherwise W."""
        return self.params - self.residual / 2 if self.imbalance is None else self.params

    def offset(self) -> Array:
        """A bound on the distance from W to `center`."""
        return self.residual_norm / 2 if self.imbalance is None else jnp.zeros_like(self.loss_gap)

    def radius(self, removed: ArrayLike = 0.0) -> Array:
        """A bound on the distance from `center` to the exact solution; infinite at p = 1.

        With `removed` = ‖φ(x_k) ⊗ α_k‖_{2,p*} it bounds the distance to the solution without row
        k: from `center` - φ(x_k) ⊗ α_k/2 at p = 2, and otherwise from `center`.
        """
        if self.imbalance is None:
            half = (self.residual_norm + self.residual_error + removed) / 2
            return jnp.sqrt(self.loss_gap + half**2) + self.residual_error / 2
        modulus = self.imbalance.modulus
        half = (jnp.sqrt(2 * self.norm_gap / modulus) + removed / modulus) / 2
        return jnp.where(modulus == 0, jnp.inf, half + jnp.sqrt(half**2 + self.loss_gap / modulus))

    def params_radius(self) -> Array:
        """A bound on the distance from W itself to the exact solution."""
        return self.radius() + self.offset()

    def gap(self, problem: Problem) -> Array:
        """A bound on P(W) - D(a), wide enough to show in the rounded value of P."""
        resolution = gamma(32, problem.dtype) * abs(self.primal_value)
        gap = problem.lam * self.scaled_gap + resolution + underflow(2, problem.dtype)
        return jnp.where(self.convex, gap, jnp.inf)


class _LossTerms(NamedTuple):
    """The loss's side of a certificate."""

    dual: Array
    dual_error: Array
    """For each row, a bound on the ℓ1 distance from `dual` to the one that `gap` is about."""
    gap: Array
    allowance: Array
    convex: Array


def certify(problem: Problem, params: Array, dual: Array) -> Certificate:
    """The certificate of any parameters and any dual, which is first made feasible.

    A smooth loss uses its own maximiser as the dual. The loss terms of the gap are then exactly
    zero, and what is left is a function of the gradient.
    """
    params = less_mean(params) if problem.loss.centered else params
    return _certify(problem, params, None if problem.loss.smooth else dual)


def certify_ascent(problem: Problem, params: Array, dual: Array) -> Certificate:
    """`certify` for the parameters of this very dual, which a smooth loss then keeps too.

    Its gap is several times smaller than the gradient's, but has a higher rounding floor.
    """
    if not (problem.loss.smooth and is_double(problem.dtype)):
        return certify(problem, params, dual)
    return _certify(problem, params, dual, near_floor=_at_maximizer)


def amend(
    problem: Problem, full: Certificate, rows: Array, dual: Array, removed: Array
) -> Certificate:
    """From a hinge's certificate at p = 2 with explicit features, one for the problem without the
    row `removed`, at the same parameters and with a new dual on some distinct rows. The other
    rows' terms are unchanged.

    Only the ball of the result is meaningful: its `dual` and `primal_value` are those of `full`.
    """
    part, lone = problem.take(rows), problem.take(removed[None])
    kept = jnp.where((rows == removed)[:, None], full.dual[rows], dual)
    new = _certify(part, full.params, kept)
    old = _certify(part, full.params, full.dual[rows])
    own = _certify(lone, full.params, full.dual[removed][None])
    residual = (full.residual + (new.residual - old.residual)) + (full.params - own.residual)
    error = full.residual_error + new.residual_error + old.residual_error + own.residual_error
    # Each error includes four roundings of its residual, so doubling covers the sum's own.
    return full._replace(
        residual=residual,
        residual_norm=_weighted_norm(*problem.features.bounded_lengths(residual), 1.0),
        residual_error=2 * error,
        loss_gap=full.loss_gap + new.loss_gap,
    )


def amend_support(part: Problem, full: Certificate, dual: Array, removed: Array) -> Certificate:
    """The same for a kernel. `part` has all rows where the parameters or either dual are not zero,
    and `full` has its parameters on those rows. The other rows add at most their old terms."""
    found = _certify(part.without(removed), full.params, dual)
    return found._replace(loss_gap=found.loss_gap + full.loss_gap)


def duality_gap(problem: Problem, params: ArrayLike, dual: ArrayLike) -> Array:
    """A bound on P(params) - D(dual), and so on P(params) - min P; +inf for an infeasible dual.

    It is a sum of non-negative terms plus an allowance for rounding, so it stays true where the
    difference of the two objectives has cancelled.
    """
    params, dual = problem.as_params(params), problem.as_dual(dual)
    feasible = jnp.isfinite(problem.conjugates(dual)).all()
    return jnp.where(feasible, _certify(problem, params, dual).gap(problem), jnp.inf)


def bounded_violations(problem: Problem, scores: Product) -> tuple[Array, Array]:
    """The violations, and for each row a bound on their error, with one rounding to spare."""
    error = 2 * scores.error + violation_rounding(problem, scores.size)
    return problem.violations(scores.value), error


def violation_rounding(problem: Problem, size: Array) -> Array:
    """For each row, the error of the roundings in violations, from scores of at most `size`."""
    cost = jnp.ones((), problem.dtype)
    if problem.cost is not None:
        cost = problem.on_rivals(problem.cost).max(-1)
    extra = problem.loss.input_roundings(problem.num_classes)
    constants = jnp.abs(problem.loss.required_margin(cost)) + (extra > 0)
    return gamma(3 + extra, problem.dtype) * (2 * size + constants)


def _certify(
    problem: Problem,
    params: Array,
    dual: Array | None,
    near_floor: Callable[[Problem, Array, Array], _LossTerms] | None = None,
) -> Certificate:
    features, regularizer, dtype = problem.features, problem.regularizer, problem.dtype
    scores = features.bounded_scores(params)
    violations, error = bounded_violations(problem, scores)
    if dual is None:
        terms = _at_maximizer(problem, violations, error)
    else:
        terms = _at_dual(problem, violations, error, dual)
    if near_floor is not None:
        near = terms.gap <= 1000 * terms.allowance
        terms = when(near, lambda _: near_floor(problem, violations, error), terms)
    lengths, length_errors = features.bounded_lengths(params, scores)
    beta = regularizer.beta(lengths)

    dual_params, dual_error = _dual_params(problem, terms)
    residual = params / beta - dual_params
    # This covers the division, the subtraction, and that of `Certificate.center`.
    sizes = features.magnitude(params / jnp.sqrt(beta)) + features.magnitude(dual_params)
    widen = 1 + gamma(problem.num_rows + params.size, dtype)
    residual_error = widen * (dual_error + gamma(4, dtype) * sizes)
    residual_lengths = features.rough_lengths(residual, residual_error / 8)

    convex = terms.convex & _is_real(lengths, length_errors) & _is_real(*residual_lengths)
    imbalance, allowance = None, terms.allowance
    if not problem.euclidean:
        dual_lengths = features.bounded_lengths(dual_params)
        gap, noise = _imbalance(problem, beta, lengths + length_errors, *dual_lengths, dual_error)
        imbalance, allowance = Imbalance(gap, jnp.asarray(regularizer.modulus)), allowance + noise
        convex &= _is_real(*dual_lengths)
    losses = problem.row_loss.value(violations)
    return Certificate(
        params=params,
        dual=terms.dual,
        primal_value=problem.objective(losses, regularizer.value(lengths**2)),
        residual=residual,
        residual_norm=_weighted_norm(*residual_lengths, beta),
        residual_error=residual_error,
        loss_gap=terms.gap,
        imbalance=imbalance,
        allowance=allowance,
        convex=convex,
    )


def _at_maximizer(problem: Problem, violations: Array, error: Array) -> _LossTerms:
    loss, zero = problem.row_loss, jnp.zeros((), problem.dtype)
    dual = loss.maximizer(violations)
    convex = (loss.looks_convex(violations, dual) | (problem.weights == 0)).all()
    return _LossTerms(dual, loss.maximizer_error(violations, dual, error), zero, zero, convex)


def _at_dual(problem: Problem, violations: Array, error: Array, dual: Array) -> _LossTerms:
    loss, dtype, costs = problem.row_loss, problem.dtype, problem.row_costs
    dual = loss.clip(problem.on_rivals(dual))
    if loss.smooth:
        # Scaling a violation is a fourth rounding, which the exponential magnifies.
        error *= 4 / 3
    raised = violations + error[:, None]
    total = dual.sum(-1)
    terms: Array | int = problem.num_classes
    if not loss._piecewise_linear:
        terms = row_roundings(problem.num_classes)
    elif not is_double(dtype):
        # Adding a zero is exact, which matters where roundings are not negligible anyway.
        terms = ((dual > 0) | (raised > 0)).sum(-1)

    losses = loss.value(raised)
    gaps = jnp.maximum(losses - pairing(dual, raised) + loss.potential(dual), 0)
    size = losses + gaps + loss.potential_size(dual)
    allowance = 2 * total * error + gamma(3 * terms + 3, dtype) * size
    return _LossTerms(
        dual,
        dual_error=gamma(terms + 1, dtype) * total,
        gap=(1 + gamma(problem.num_rows + 16, dtype)) * (costs * (gaps + allowance)).sum(),
        allowance=(costs * (allowance + error * (total > 0))).sum(),
        convex=jnp.array(True),
    )


def _dual_params(problem: Problem, terms: _LossTerms) -> tuple[Array, Array]:
    """The parameters of V(a), and a bound on the Euclidean norm of their error."""
    features, dtype = problem.features, problem.dtype
    params, error = features.bounded_combine(problem.coefficients(terms.dual))
    rounding = gamma(problem.num_classes + 4, dtype) * abs(terms.dual).sum(-1)
    rows = features.norms * terms.dual_error + features.extents * rounding
    error += 2**0.5 * (problem.row_costs * rows).sum()
    error += 16 * underflow(params.size + problem.num_rows, dtype) ** 0.5
    return params, (1 + features.norm_error + gamma(problem.num_rows + 8, dtype)) * error


def _weighted_norm(lengths: Array, errors: Array, beta: Array | float) -> Array:
    """A bound on √(Σβ_j·length_j²)."""
    squares = (beta * (lengths + errors) ** 2).sum() + underflow(2 * len(lengths), lengths.dtype)
    return (1 + gamma(len(lengths) + 8, lengths.dtype)) * jnp.sqrt(squares)


def _is_real(lengths: Array, errors: Array) -> Array:
    """Whether no squared length was clearly negative."""
    return ~(jnp.isfinite(lengths) & jnp.isnan(errors)).any()


def _imbalance(
    problem: Problem, beta: Array, lengths: Array, dual_lengths: Array, errors: Array, error: Array
) -> tuple[Array, Array]:
    """`Imbalance.gap` and its part that allows for rounding. `lengths` bounds those of W; those
    of V are off by `errors` each, and by a vector of norm `error`."""
    regularizer = problem.regularizer
    slack = gamma(row_roundings(problem.num_classes), problem.dtype)
    conjugate = regularizer.conjugate(dual_lengths**2)
    shift = _weighted_norm(errors, jnp.zeros_like(errors), 1.0) + error

    def bound(excess: Array) -> Array:
        excess += 6 * slack * conjugate + underflow(4 * problem.num_classes, problem.dtype)
        # A smooth function that is never negative has a small slope where it is small.
        smooth = (jnp.sqrt(excess) + shift / jnp.sqrt(2 * regularizer.modulus)) ** 2
        plain = excess + 2 * jnp.sqrt(2 * conjugate) * shift + shift**2 / 2
        return (1 + slack) * (jnp.minimum(smooth, plain) + slack * (lengths**2 / beta).sum())

    excess = jnp.maximum(conjugate - (beta * dual_lengths**2).sum() / 2, 0)
    return bound(excess), bound(0 * excess)
