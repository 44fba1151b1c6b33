"""The check of a solver. No certificate depends on it."""

import jax
import numpy as np

from jaxmc.checks._trial import Trial, fail, require, require_whole, traced
from jaxmc.losses import MaxEnt, MaxHinge
from jaxmc.problems import Problem, make_problem
from jaxmc.solvers._base import Solver
from jaxmc.solvers._loop import starting_point
from jaxmc.solvers._solve import solve

_TOL = 1e-3


def check_solver(solver: Solver, num_classes: int, dtype: np.dtype) -> None:
    """Solves a small problem with a smooth loss and one with a hinge, unless it refuses them."""
    require_whole(solver, Solver)
    rng, labels = np.random.default_rng(0), np.arange(30) % num_classes
    x = (rng.normal(size=(num_classes, 4))[labels] + rng.normal(size=(30, 4))).astype(dtype) / 2
    refusals = []
    for loss in (MaxEnt(), MaxHinge()):
        problem = make_problem(x, labels, loss=loss, C=1.0, num_classes=num_classes)
        try:
            solver.require(problem)
        except ValueError as refusal:
            refusals.append(str(refusal))
            continue
        jax.eval_shape(_require_shapes, solver, problem)
        solution = solve(problem, solver, tol=_TOL)
        claim = (
            f"must reach a relative gap of {_TOL} on 30 rows with {type(loss).__name__}, unless "
            "require refuses them"
        )
        shown = {name: getattr(solution, name) for name in ("steps", "primal_value", "gap")}
        require(solver, Trial("step", claim, solution.converged, shown))
    if len(refusals) == 2:
        raise fail(solver, "require", f"refuses both problems of the check: {'; '.join(refusals)}")


def _require_shapes(solver: Solver, problem: Problem) -> None:
    start = jax.device_put(starting_point(problem, None))
    state = traced(solver, "init", None, lambda: jax.device_put(solver.init(problem, *start)))
    if not solver.estimates:
        traced(solver, "step", state, lambda: jax.device_put(solver.step(problem, state)))
    traced(solver, "propose", start, lambda: tuple(solver.propose(problem, state)))
