import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import COMPOSITE, exact, make_case

import jaxmc
from jaxmc import Composite, Status

SOFTMAX = Composite(jnp.log1p, lambda t: jnp.exp(-t))


def test_it_holds_maximum_entropy():
    case = make_case("max_ent", 10.0).but(cost=np.ones((30, 4)))
    solution = jaxmc.solve(case.but(loss=SOFTMAX).problem(), tol=1e-14)
    assert np.linalg.norm(solution.params - exact(case)) ** 2 <= 2 * solution.gap / case.lam < 1e-11


@pytest.mark.parametrize("loss", [COMPOSITE, SOFTMAX, Composite(jnp.square, lambda t: jnp.exp(-t))])
def test_curvature_is_the_derivative_of_the_gradient(loss):
    v, tangent = np.random.default_rng(0).normal(size=(2, 9, 4))
    v[0], v[1:, 2] = -np.inf, -np.inf

    @jax.jit
    def both(v):
        dual, expected = jax.jvp(loss.maximizer, (v,), (tangent,))
        return loss.value(v)[0], loss.curvature(dual, v, 1.0).apply(tangent), expected

    alone, found, expected = both(v)
    assert alone == 0
    np.testing.assert_allclose(found, expected, atol=1e-10)


def test_a_loss_that_is_not_convex_proves_nothing():
    problem = make_case(Composite(lambda total: total, lambda t: jax.nn.sigmoid(-t))).problem()
    solution = jaxmc.solve(problem)
    assert (solution.status, solution.gap) == (Status.NOT_CONVEX, np.inf)
    with pytest.raises(ValueError, match="not convex"):
        jaxmc.leave_one_out(problem)


def test_a_solution_that_met_non_convexity_supports_nothing():
    """Its parameters are an earlier iterate, at which nothing need show."""
    problem = make_case("max_hinge").but(weights=np.ones(30)).problem()
    solution = dataclasses.replace(jaxmc.solve(problem), status=np.int32(Status.NOT_CONVEX))
    assert np.all(jaxmc.bounds.loo_distance(problem, solution).value == np.inf)
    assert jaxmc.bounds.risk_by_block_norm(problem, solution).value == np.inf
    with pytest.raises(ValueError, match="not convex"):
        jaxmc.leave_one_out(problem, solution)


def test_refusals():
    problem = make_case("composite").problem()
    with pytest.raises(ValueError, match="Newton"):
        jaxmc.solve(problem, jaxmc.solvers.DualAscent())
    with pytest.raises(ValueError, match="no dual objective"):
        jaxmc.dual_objective(problem, np.zeros((30, 4)))
    with pytest.raises(ValueError, match="phi must be a function of one number"):
        make_case(Composite(jnp.log1p, np.exp)).problem()
    with pytest.raises(ValueError, match="psi must return one number"):
        make_case(Composite(jnp.atleast_1d, jnp.exp)).problem()
