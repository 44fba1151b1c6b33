"""The objectives of any problem, as functions that check their arguments."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmc.problems._base import Problem
from jaxmc.problems.flat._problem import FlatProblem
from jaxmc.problems.intercept._problem import FreeProblem


def primal_objective(problem: Problem, params: ArrayLike) -> Array:
    """P(W): Zhang (2004), eq. 3, and Lei et al. (2015), Problem (P)."""
    return problem.primal_value(problem.as_params(params))


def dual_objective(problem: Problem, dual: ArrayLike) -> Array:
    """D(a) for an (n, c) dual that is zero off the rivals; -inf if it is infeasible.

    This is lam times the complete dual of Lei et al. (2015), Problem 11.
    """
    return problem.dual_value(problem.as_dual(dual))


def duality_gap(problem: Problem, params: ArrayLike, dual: ArrayLike) -> Array:
    """A bound on P(params) - D(dual), and so on P(params) - min P; +inf for an infeasible dual.

    It is a sum of non-negative terms plus an allowance for rounding, so it stays true where the
    difference of the two objectives has cancelled.
    """
    return problem.duality_gap(problem.as_params(params), problem.as_dual(dual))


def project_dual(problem: Problem, dual: ArrayLike) -> Array:
    """The feasible dual that is nearest to an (n, c) array."""
    if not isinstance(problem, FlatProblem):
        raise ValueError(
            "the dual of label sequences has no projection: it is a distribution over all "
            "labellings, which is stored by its parameters or by a few of its edges"
        )
    if isinstance(problem, FreeProblem):
        problem.refuse_dual("project_dual")
    return problem.row_loss.project(problem.on_rivals(problem.as_dual(dual), -jnp.inf))
