"""Derivatives of a solution, by the implicit function theorem.

A smooth problem's solution is the zero of the residual W/β(W) - V(a(W)), where a is the loss's
maximiser. Without a kernel that is the gradient of P/lam, and its Jacobian J is the Hessian.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._dispatch import generic
from jaxmc._inputs import is_traced
from jaxmc._numerics.rounding import root
from jaxmc.hessians._conjugate_gradients import hessian_times
from jaxmc.hessians._quadratic import Quadratic
from jaxmc.problems import FlatProblem
from jaxmc.problems._objectives import primal_objective
from jaxmc.solvers._base import Solution
from jaxmc.solvers._newton import solve_system

_MAX_RESTARTS = 20


def with_derivatives(problem: Any, solution: Solution) -> Solution:
    """The solution of `stop_gradient(problem)`, as a function of `problem`."""
    return _attach(_obstacle(problem), jax.tree.map(jnp.copy, problem), solution)


def _obstacle(problem: FlatProblem) -> str | None:
    if not problem.loss.smooth:
        return (
            f"{type(problem.loss).__name__} is not smooth, so its solution has kinks and no "
            "Hessian. Use MaxEnt, which tends to the max hinge at margin 1 and a large scale"
        )
    if not is_traced(problem.norm_order) and np.asarray(problem.norm_order) == 1:
        return "at norm_order 1 the solution need not be unique. Use norm_order 1.01"
    return None


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach(obstacle: str | None, problem: FlatProblem, solution: Solution) -> Solution:
    del obstacle, problem
    return solution


@_attach.defjvp
def _attach_jvp(obstacle: str | None, primals: Any, tangents: Any) -> tuple[Solution, Solution]:
    if obstacle is not None:
        raise ValueError(f"solve cannot be differentiated: {obstacle}.")
    # Attaching again gives the higher derivatives.
    problem, solution = primals[0], _attach(obstacle, *primals)
    params, dual, value = changes(problem, solution.params, tangents[0])
    fields = {"params": params, "dual": dual, "primal_value": value, "dual_value": value}
    return solution, dataclasses.replace(tangents[1], **fields)


@generic
@jax.jit
def changes(
    problem: FlatProblem, params: Array, tangent: FlatProblem
) -> tuple[Array, Array, Array]:
    """Those of the parameters, the dual and the objective."""
    push = jax.jvp(lambda problem: _residual(problem, params), (problem,), (tangent,))[1]
    change = jax.lax.custom_linear_solve(
        lambda change: jax.jvp(functools.partial(_residual, problem), (params,), (change,))[1],
        -push,
        *_inverses(*jax.lax.stop_gradient((problem, params))),
    )

    def outputs(problem: FlatProblem, params: Array) -> tuple[Array, Array]:
        scores = problem.features.scores(problem.features.lift(params))
        return _dual(problem, scores), primal_objective(problem, params)

    return change, *jax.jvp(outputs, (problem, params), (tangent, change))[1]


def _dual(problem: FlatProblem, scores: Array) -> Array:
    return problem.row_loss.maximizer(problem.violations(scores))


def _residual(problem: FlatProblem, params: Array) -> Array:
    features = problem.features
    vector = features.lift(params)
    return _balance(problem, params, features.inner(vector, vector), features.scores(vector))


def _balance(problem: FlatProblem, params: Array, squares: Array, scores: Array) -> Array:
    pull = problem.features.combine(problem.coefficients(_dual(problem, scores)))
    return params / problem.regularizer.beta(root(squares)) - pull


def _inverses(problem: FlatProblem, params: Array) -> tuple[Callable, Callable]:
    """The solvers of J and of its transpose, as `custom_linear_solve` takes them."""
    features = problem.features

    def solve(_: Any, right: Array) -> Array:
        return features.lower(_solve(problem, features.lift(params), features.lift(right)))

    if not features.implicit:
        return solve, solve

    # With a kernel J = I/β + N·K for a symmetric N. Conjugate gradients see only K times their
    # solution, which both formulas read; they are exact where K is singular too.
    def gram_times(coefficients: Array) -> Array:
        return features.scores(features.lift(coefficients))

    scores = gram_times(params)
    squares = (params * scores).sum(0)
    beta = problem.regularizer.beta(root(squares))

    def couple(change: Array) -> Array:
        moves = 2 * (params * change).sum(0), change
        return jax.jvp(functools.partial(_balance, problem, params), (squares, scores), moves)[1]

    return (
        lambda _, right: beta * (right - couple(gram_times(solve(None, right)))),
        lambda _, right: beta * right - gram_times(solve(None, couple(beta * right))),
    )


def _solve(problem: FlatProblem, vector: Array, right: Array) -> Array:
    """The Hessian's inverse times a vector; NaN if it cannot be found to a few digits."""
    features, one = problem.features, jnp.ones((), problem.dtype)
    violations = problem.violations(features.scores(vector))
    curvature = problem.row_loss.curvature(problem.row_loss.maximizer(violations), violations, 1)
    quadratic = Quadratic.exact(problem, vector)
    eps = jnp.finfo(problem.dtype).eps
    # The tolerances must not underflow, whatever the scale of the right side.
    unit = jnp.maximum(abs(right).max(), jnp.finfo(problem.dtype).tiny / eps)
    right /= unit

    def size(residual: Array) -> Array:
        return root((quadratic.beta * features.inner(residual, residual)).sum())

    def restart(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        found, residual, count = state
        found += solve_system(problem, quadratic, curvature, one, residual, one * eps**0.6)
        return found, right - hessian_times(problem, quadratic, curvature, one, found), count + 1

    found, residual, _ = jax.lax.while_loop(
        lambda state: (size(state[1]) > eps**0.55 * size(right)) & (state[2] < _MAX_RESTARTS),
        restart,
        (jnp.zeros_like(right), right, jnp.int32(0)),
    )
    solved = (size(residual) <= eps**0.25 * size(right)) & (problem.regularizer.modulus > 0)
    return jnp.where(solved, unit * found, jnp.nan)
