"""A solver of your own: gradient descent with the steps of Malitsky and Mishchenko (2020).

Run it with `python examples/own_solver.py`. docs/extending.md explains each method.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

import jaxmc


class State(NamedTuple):
    params: jax.Array
    gradient: jax.Array
    rate: jax.Array
    growth: jax.Array


def gradient(problem, params):
    return jax.grad(jaxmc.primal_objective, argnums=1)(problem, params)


@dataclasses.dataclass(frozen=True)
class AdaptiveDescent(jaxmc.solvers.Solver):
    """Each rate is set by the curvature that the last step met, so there is nothing to tune."""

    first_rate: float = 1e-3

    def require(self, problem):
        if not problem.loss.smooth:
            raise ValueError("AdaptiveDescent needs a smooth loss, such as MaxEnt()")

    def init(self, problem, params, dual):
        rate = jnp.asarray(self.first_rate, problem.dtype)
        return State(params, gradient(problem, params), rate, jnp.ones_like(rate))

    def step(self, problem, state):
        params = state.params - state.rate * state.gradient
        slope = gradient(problem, params)
        safe = jnp.linalg.norm(params - state.params) / jnp.linalg.norm(slope - state.gradient) / 2
        # fmin passes over the 0/0 of a step that went nowhere.
        rate = jnp.fmin(jnp.sqrt(1 + state.growth) * state.rate, safe)
        return State(params, slope, rate, rate / state.rate)

    def propose(self, problem, state):
        # A smooth loss is certified by its gradient, so any dual will do.
        return state.params, jnp.zeros(problem.dual_shape, problem.dtype)


def scipy_optimum(x, y, lam):
    def objective(flat):
        log_shares = special.log_softmax(x @ flat.reshape(x.shape[1], -1), axis=1)
        return lam / 2 * flat @ flat - log_shares[np.arange(len(y)), y].mean()

    return optimize.minimize(objective, np.zeros(x.shape[1] * (y.max() + 1)), tol=1e-7).fun


def main():
    jax.config.update("jax_enable_x64", True)
    rng, y = np.random.default_rng(0), np.arange(30) % 4
    x = rng.normal(size=(4, 4))[y] + rng.normal(size=(30, 4))

    jaxmc.check(AdaptiveDescent(), num_classes=4)
    problem = jaxmc.make_problem(x, y, loss=jaxmc.MaxEnt(), lam=0.1)
    solution, optimum = jaxmc.solve(problem, AdaptiveDescent()), scipy_optimum(x, y, lam=0.1)
    print(f"jaxmc {solution.primal_value:.8f} in {solution.steps} steps; SciPy {optimum:.8f}")
    assert solution.converged
    assert solution.dual_value - 1e-9 <= optimum <= solution.primal_value + 1e-9


if __name__ == "__main__":
    main()
