"""Derivatives of a maximum-entropy solution, as in `solvers/_implicit.py`.

The Hessian's products come from differentiating the forward recursion twice.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg

from jaxmc.problems._objectives import primal_objective
from jaxmc.problems.chain._gradient import evaluate
from jaxmc.solvers._chain._quasi_newton import Axes

_MAX_STEPS = 10_000


@jax.jit
def changes(problem: Any, params: Array, tangent: Any) -> tuple[Array, Array, Array]:
    """Those of the parameters, of the dual, which is the same array, and of the objective."""
    push = jax.jvp(lambda problem: _gradient(problem, params), (problem,), (tangent,))[1]
    change = jax.lax.custom_linear_solve(
        lambda change: jax.jvp(functools.partial(_gradient, problem), (params,), (change,))[1],
        -push,
        functools.partial(_solve, *jax.lax.stop_gradient((problem, params))),
        symmetric=True,
    )
    return change, change, jax.jvp(primal_objective, (problem, params), (tangent, change))[1]


def _gradient(problem: Any, params: Array) -> Array:
    return jax.grad(primal_objective, 1)(problem, params) / problem.lam


def _solve(problem: Any, params: Array, times: Callable[[Array], Array], right: Array) -> Array:
    """The Hessian's inverse times a vector; NaN if it cannot be found to a few digits."""
    info = jnp.finfo(problem.dtype)
    # The tolerances must not underflow, whatever the scale of the right side.
    unit = jnp.maximum(abs(right).max(), info.tiny / info.eps)
    right /= unit
    point = evaluate(problem, params, jnp.array(jnp.inf, problem.dtype))
    precondition = functools.partial(Axes.of(problem).solve, point)
    found, _ = cg(times, right, tol=info.eps**0.6, maxiter=_MAX_STEPS, M=precondition)
    solved = jnp.linalg.norm(right - times(found)) <= info.eps**0.25 * jnp.linalg.norm(right)
    return jnp.where(solved, unit * found, jnp.nan)
