"""Zhang's leave-one-out inequalities, for any weights and for inexact solutions.

W is the exact solution and W^k the one without row k. H is the largest hinge of a row, and L its
loss. M_k² = 2‖x_k‖² and κ = max_k C s_k M_k². Means over rows are weighted, with S = Σ_k s_k.
Every right side grows with P, so `primal_value` may stand in for the exact optimum.
"""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc import _inputs
from jaxmc._certificate import bounded_violations
from jaxmc._rounding import norm
from jaxmc.bounds._bound import Bound
from jaxmc.loo import LeaveOneOut
from jaxmc.losses import MaxEnt, MaxHinge, SumHinge
from jaxmc.problem import Problem
from jaxmc.solvers import Solution
from jaxmc.solvers._loop import solve

_KIND = "loo_estimate"
_HINGE = "mean held-out hinge"


class _NotApplicableError(ValueError):
    """A theorem's condition does not hold."""


def _need(condition: Any, reason: str) -> None:
    if not _inputs.is_traced(condition) and not condition:
        raise _NotApplicableError(reason)


def _need_hinge(problem: Problem, source: str) -> None:
    _need(isinstance(problem.loss, SumHinge | MaxHinge), f"{source} is for the sum and max hinges")
    _need(problem.cost is None, f"{source} is for unit costs")


class _Facts(NamedTuple):
    """What the theorems need of a problem and parameters."""

    total: Any
    """S."""
    objective: Any
    """n·P/S."""
    kappa: Any
    factor: Any
    """max(1 + κ, 2κ)."""
    removed: Any
    """‖x_k‖·‖α_k‖."""
    radius: Any
    """A bound on the distance of the parameters, and of V(a), from W."""
    hinge: Any
    """A bound on the mean of H(W)."""
    log_candidates: Any
    """The mean of ln|GEN|."""
    squared_reach: Any
    """M²."""
    separator: Any
    """‖U‖² for the parameters rescaled to a least margin of 1; inf if they do not separate."""
    hard_margin: Any
    """Whether the weights are all 1 and lam·n <= M²."""


@jax.jit
def _compute_facts(
    problem: Problem, params: Array, dual: Array, value: Array, gap: Array
) -> _Facts:
    weights, reach = problem.weights, problem._reach
    total = weights.sum()
    kappa = (problem._row_costs * reach**2).max()
    radius = jnp.sqrt(2 * gap / problem.lam)
    violations, error = bounded_violations(problem, problem.features.bounded_scores(params))
    worst = violations.max(-1) + error
    margin = jnp.minimum(1 - worst.max(), jnp.finfo(problem.dtype).max)
    candidates = (violations > -jnp.inf).sum(-1, dtype=problem.dtype) + 1
    return _Facts(
        total=total,
        objective=problem.num_rows * value / total,
        kappa=kappa,
        factor=jnp.maximum(1 + kappa, 2 * kappa),
        removed=problem._dual_lengths(dual),
        radius=radius,
        hinge=(weights * jnp.maximum(worst + reach * radius, 0)).sum() / total,
        log_candidates=(weights * jnp.log(candidates)).sum() / total,
        squared_reach=reach.max() ** 2,
        separator=jnp.where(margin > 0, (norm(params) / margin) ** 2, jnp.inf),
        hard_margin=(weights == 1).all() & (kappa >= 1),
    )


def _on_host(values: Any) -> Any:
    """NumPy's arithmetic needs no compilation. Tracers stay as they are."""
    return jax.tree.map(lambda v: v if _inputs.is_traced(v) else np.asarray(v)[()], values)


def _facts(problem: Problem, solution: Solution) -> _Facts:
    # The solution may be that of another lam or other weights, so it is certified afresh.
    fresh = solve(problem, init=solution, max_steps=0)
    return _on_host(
        _compute_facts(problem, fresh.params, fresh.dual, fresh.primal_value, fresh.gap)
    )


@jax.jit
def _held_out_means(problem: Problem, loo: LeaveOneOut) -> dict[str, tuple[Array, ...]]:
    """The estimate, and the least and greatest possible value, of the means of H and of L."""
    order = jnp.argsort(loo.rows)
    worst = problem._violations(loo.scores[order]).max(-1)
    error, loss, loss_error = loo.score_error[order], loo.loss[order], loo.loss_error[order]

    def means(values: Array, error: Array) -> tuple[Array, ...]:
        error = jnp.where((problem.weights > 0) & (values > -jnp.inf), error, 0)
        cases = jnp.maximum(jnp.stack([values, values - error, values + error]), 0)
        return tuple(jnp.average(cases, 1, problem.weights))

    return {"hinge": means(worst, error), "loss": means(loss, loss_error)}


def _measured(problem: Problem, loo: LeaveOneOut | None, name: str) -> dict[str, Any]:
    """A mean's fields of `Bound`. It can only be measured from each row exactly once."""
    if loo is None or len(loo.rows) != problem.num_rows:
        return {}
    if not _inputs.is_traced(loo.rows) and len(np.unique(loo.rows)) != problem.num_rows:
        return {}
    estimate, low, high = _on_host(_held_out_means(problem, loo)[name])
    return {"measured": estimate, "measured_interval": (low, high)}


def _hinge_bound(
    problem: Problem, loo: LeaveOneOut | None, source: str, value: Any, **terms: Any
) -> Bound:
    """With unit costs H >= 1 at an error, so the value bounds the error rate too."""
    error_bound = value if problem.cost is None else None
    measured = _measured(problem, loo, "hinge")
    return Bound(source, _HINGE, _KIND, value, terms, error_bound=error_bound, **measured)


def loo_distance(problem: Problem, solution: Solution, loo: LeaveOneOut | None = None) -> Bound:
    """‖W^k - W‖ <= ‖x_k‖·‖α_k‖: Zhang (2004), Lemma A.1, with the dual as the subgradient.

    The fields are arrays over `loo.rows`, or over all rows. The value is the sum of the terms
    `subgradient` and `inexactness`, which allows for the solution's gap.
    """
    facts = _facts(problem, solution)
    lemma = facts.removed if loo is None else facts.removed[loo.rows]
    terms = {"subgradient": lemma, "inexactness": 2 * facts.radius}
    bound = Bound("Zhang (2004), Lemma A.1", "‖W^k − W‖", _KIND, lemma + 2 * facts.radius, terms)
    if loo is None:
        return bound
    interval = (loo.distance - loo.distance_error).clip(0), loo.distance + loo.distance_error
    return dataclasses.replace(bound, measured=loo.distance, measured_interval=interval)


def loo_hinge_loss(problem: Problem, solution: Solution, loo: LeaveOneOut | None = None) -> Bound:
    """Mean H_k(W^k) <= max(1 + κ, 2κ)·n·P/S: Zhang (2004), Theorem 2.1.

    For the sum hinge and the max hinge with unit costs.
    """
    _need_hinge(problem, "Theorem 2.1")
    f = _facts(problem, solution)
    terms = {"factor": f.factor, "objective": f.objective, "kappa": f.kappa}
    return _hinge_bound(problem, loo, "Zhang (2004), Theorem 2.1", f.factor * f.objective, **terms)


def loo_max_hinge_loss(
    problem: Problem, solution: Solution, loo: LeaveOneOut | None = None
) -> Bound:
    """Mean H_k(W^k) <= mean H_k(W) + κ: the form of Theorem 2.1 for the max hinge alone."""
    _need(isinstance(problem.loss, MaxHinge), "this form of Theorem 2.1 is for the max hinge")
    _need_hinge(problem, "Theorem 2.1")
    f = _facts(problem, solution)
    source = "Zhang (2004), Theorem 2.1, max hinge"
    return _hinge_bound(problem, loo, source, f.hinge + f.kappa, training=f.hinge, kappa=f.kappa)


def loo_separable_hinge_loss(
    problem: Problem,
    solution: Solution,
    loo: LeaveOneOut | None = None,
    *,
    separator: ArrayLike | None = None,
) -> Bound:
    """Mean H_k(W^k) <= M²‖U‖²/n if U has all margins >= 1: Zhang (2004), Corollary 2.1.

    For hinges with unit costs and weights, and lam·n <= M². U is `separator`, by default the
    solution's parameters, rescaled to a least margin of 1. Under tracing, where conditions on
    values cannot raise an error, the value is +inf if they fail.
    """
    _need_hinge(problem, "Corollary 2.1")
    if separator is not None:
        params = _inputs.as_matrix(separator, "separator", problem.dtype)
        solution = dataclasses.replace(solution, params=params)
    f = _facts(problem, solution)
    _need(f.hard_margin, "Corollary 2.1 needs unit weights and lam·n <= M²")
    _need(f.separator < np.inf, "Corollary 2.1 needs a separator with only positive margins")
    value = f.squared_reach * f.separator / problem.num_rows
    if _inputs.is_traced(value):
        value = jnp.where(f.hard_margin, value, jnp.inf)
    terms = {"squared_reach": f.squared_reach, "squared_norm": f.separator}
    return _hinge_bound(problem, loo, "Zhang (2004), Corollary 2.1", value, **terms)


def _max_ent(problem: Problem, source: str) -> tuple[Any, Any]:
    """The scale and the margin."""
    if not isinstance(problem.loss, MaxEnt):
        raise _NotApplicableError(f"{source} is for the maximum entropy loss")
    return _on_host((problem.loss.scale, problem.loss.margin))


def loo_max_ent_loss(problem: Problem, solution: Solution, loo: LeaveOneOut | None = None) -> Bound:
    """Mean L_k(W^k) <= Q + κ·(1 - exp(-τQ)) with Q = n·P/S: Zhang (2004), Theorem 3.1.

    With unit costs an error has a loss of at least ln(1 + exp(τγ))/τ, which gives `error_bound`.
    """
    scale, margin = _max_ent(problem, "Theorem 3.1")
    f = _facts(problem, solution)
    xp = jnp if _inputs.is_traced(f.objective) else np
    penalty = -f.kappa * xp.expm1(-scale * f.objective)
    value = f.objective + penalty
    return Bound(
        "Zhang (2004), Theorem 3.1",
        "mean held-out loss",
        _KIND,
        value,
        {"objective": f.objective, "penalty": penalty, "kappa": f.kappa},
        error_bound=value * scale / xp.logaddexp(0, scale * margin)
        if problem.cost is None
        else None,
        **_measured(problem, loo, "loss"),
    )


def loo_large_scale_hinge_loss(
    problem: Problem, solution: Solution, loo: LeaveOneOut | None = None
) -> Bound:
    """Mean H_k(W^k) <= n·P_H/S + κ + mean ln|GEN|/τ: Zhang (2004), after Theorem 3.1.

    For maximum entropy with margin 1. P_H is the max hinge's optimum, which this function solves
    for. Under tracing the value is +inf for any other margin.
    """
    scale, margin = _max_ent(problem, "the large-scale bound")
    _need(margin == 1, "the large-scale bound is for a margin of 1")
    hinge_problem = dataclasses.replace(problem, loss=MaxHinge())
    f = _facts(hinge_problem, solve(hinge_problem, init=solution))
    terms = {"hinge_objective": f.objective, "kappa": f.kappa, "excess": f.log_candidates / scale}
    value = sum(terms.values())
    if _inputs.is_traced(margin):
        value = jnp.where(margin == 1, value, jnp.inf)
    return _hinge_bound(problem, loo, "Zhang (2004), large scale", value, **terms)


def applicable(
    problem: Problem, solution: Solution, loo: LeaveOneOut | None = None
) -> dict[str, Bound]:
    """Each bound on a mean whose conditions hold, under the name of its function."""
    found = {}
    for theorem in (
        loo_hinge_loss,
        loo_max_hinge_loss,
        loo_separable_hinge_loss,
        loo_max_ent_loss,
        loo_large_scale_hinge_loss,
    ):
        with contextlib.suppress(_NotApplicableError):
            found[theorem.__name__] = theorem(problem, solution, loo)
    return found
