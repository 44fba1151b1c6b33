import dataclasses

import jax
import numpy as np
import pytest
from reference import exact, make_case

import jaxmc
from jaxmc.solvers import Newton, _default
from jaxmc.solvers._mixed_lbfgs import MixedLBFGS, _Preconditioner

SOLVER = MixedLBFGS()


@pytest.mark.parametrize("C", [0.01, 1.0, 1000.0])
def test_float32_steps_reach_a_float64_gap(C):
    case = make_case("large_margin", C)
    solution = jaxmc.solve(case.problem(), SOLVER, tol=1e-13)
    assert solution.converged
    assert solution.primal_value == pytest.approx(case.primal(exact(case)), rel=1e-8)
    assert case.gap(solution.params, solution.dual) <= solution.gap + 1e-14


def test_newton_takes_over_what_float32_cannot_hold(monkeypatch):
    monkeypatch.setattr(_default, "_LEAST_RELAY_WORK", 0)
    case = make_case("large_margin")
    assert _default.default_method(case.problem()) == _default.Relay(SOLVER, Newton())
    huge = case.but(x=case.x * 2.0**130, C=2.0**-260)
    solution = jaxmc.solve(huge.problem())
    assert solution.converged
    assert solution.primal_value == pytest.approx(case.primal(exact(case)), rel=1e-6)
    for steps in (0, 2):
        short = jaxmc.solve(case.problem(), max_steps=steps)
        assert (short.status, short.steps) == (jaxmc.Status.STEP_CAP, steps)


def test_lanes_solve_their_own_problems():
    cases = [make_case("large_margin", C) for C in (0.1, 10.0)]
    problem = cases[0].problem()
    solutions = jax.vmap(lambda lam: jaxmc.solve(dataclasses.replace(problem, lam=lam), SOLVER))(
        np.array([case.problem().lam for case in cases])
    )
    assert solutions.converged.all()
    best = [case.primal(exact(case)) for case in cases]
    np.testing.assert_allclose(solutions.primal_value, best, rtol=1e-6)


def test_the_preconditioner_is_compiled_right_for_a_pair_of_vectors():
    rng = np.random.default_rng(0)
    pair, inverse, corrections = (
        rng.normal(size=shape).astype(np.float32) for shape in ((2, 77, 384), (384, 384), (77, 384))
    )
    images = jax.jit(jax.vmap(_Preconditioner.__call__, (None, 0)))(
        _Preconditioner(inverse, corrections, None), pair
    )
    along = (corrections * pair).sum(-1, keepdims=True) * corrections
    np.testing.assert_allclose(images, pair @ inverse - along + along.mean(1)[:, None], atol=1e-2)
