"""What the shared loop asks of a problem before it starts."""

from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmc import _inputs
from jaxmc.problems.chain import _flows
from jaxmc.problems.chain._problem import ChainProblem
from jaxmc.solvers import Primal, Solution, Solver
from jaxmc.solvers._chain._frank_wolfe import FrankWolfe
from jaxmc.solvers._chain._quasi_newton import QuasiNewton


def default_solver(problem: ChainProblem) -> Solver:
    """The one method for the problem's loss."""
    return QuasiNewton() if problem.loss.smooth else FrankWolfe()


def resolve(
    problem: ChainProblem, solver: Solver | None, max_steps: ArrayLike | None
) -> tuple[Solver, Array]:
    """The solver and its step cap, checked and with the defaults filled in."""
    if solver is None:
        solver = default_solver(problem)
    elif isinstance(solver, Primal):
        solver.require(problem)
    else:
        raise ValueError(
            "label sequences take the default solver or jaxmc.solvers.Primal(optimizer), but got a "
            f"{type(solver).__name__}: the other solvers hold a number for each candidate, and "
            "labellings are never listed"
        )
    cap = solver.default_max_steps if max_steps is None else max_steps
    return solver, _inputs.as_count(cap, "max_steps")


def starting_point(problem: ChainProblem, init: Solution | None) -> tuple[Any, Any]:
    """The parameters and dual of `init`, or zeros. A dual of the other loss is of no use."""
    dtype, shape = problem.dtype, problem.params_shape
    if init is not None and not isinstance(init, Solution):
        raise ValueError(f"the starting point must be a Solution, but got a {type(init).__name__}")
    if init is not None and init.params.shape != shape:
        raise ValueError(
            f"the solution is of another problem: its params have shape {init.params.shape}, and "
            f"this problem needs {shape}"
        )
    params = np.zeros(shape, dtype) if init is None else init.params.astype(dtype)
    if init is None or init.dual.shape != problem.dual_shape:
        return params, np.zeros(problem.dual_shape, dtype)
    return params, init.dual.astype(dtype)


def feasible(problem: ChainProblem, dual: Array) -> Array:
    """A feasible dual, which is this one if it was."""
    return dual if problem.loss.smooth else _flows.repair(problem, dual)[0]
