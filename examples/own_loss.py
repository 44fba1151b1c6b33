"""A loss of your own: the top-k hinge of Lapin, Hein and Schiele (2015).

Run it with `python examples/own_loss.py`. docs/extending.md explains each method.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import jaxmc


@dataclasses.dataclass(frozen=True)
class TopKHinge(jaxmc.losses.Loss):
    """The mean of the k largest hinges. A = {0 <= a_j <= 1/k, Σ a_j <= 1}, and Ω = 0."""

    k: int = 2

    def value(self, violations):
        return jax.lax.top_k(jnp.maximum(violations, 0), self.k)[0].mean(-1)

    def maximizer(self, violations):
        worst = jax.lax.top_k(violations, self.k)[1]
        chosen = jax.nn.one_hot(worst, violations.shape[-1], dtype=violations.dtype).sum(-2)
        return jnp.where(violations > 0, chosen / self.k, 0)

    def potential(self, dual):
        return jnp.zeros_like(dual[..., 0])

    def project(self, point):
        """Lowers the point by the least shift that brings its clipped sum down to 1."""

        def lowered(shift):
            return jnp.clip(point - shift, 0, 1 / self.k)

        def bisect(_, ends):
            middle = (ends[0] + ends[1]) / 2
            over = lowered(middle).sum(-1, keepdims=True) > 1
            return jnp.where(over, middle, ends[0]), jnp.where(over, ends[1], middle)

        high = jnp.maximum(point.max(-1, keepdims=True), 0)
        digits = jnp.finfo(point.dtype).nmant + 2
        return lowered(jax.lax.fori_loop(0, digits, bisect, (0 * high, high))[1])

    def prox(self, point, step):
        return self.project(point)

    def curvature(self, dual, point, step):
        """Optional. It lets Newton's method run, which needs far fewer steps."""
        free = ((dual > 0) & (dual < 1 / self.k)).astype(dual.dtype)
        full = jnp.clip(point, 0, 1 / self.k).sum(-1, keepdims=True) > 1
        count = jnp.maximum(free.sum(-1, keepdims=True), 1)
        return jaxmc.losses.Curvature.of(free, jnp.where(full, free / jnp.sqrt(count), 0))


def scipy_optimum(x, y, k, lam):
    """The same problem as a quadratic programme: a row's loss is the least t + Σ_j s_j/k with
    t >= 0, s >= 0 and t + s_j >= v_j."""
    (n, d), c = x.shape, y.max() + 1
    rows, rivals = np.nonzero(np.arange(c) != y[:, None])
    moves = np.einsum("rd,rc->rdc", x[rows], np.eye(c)[rivals] - np.eye(c)[y[rows]])
    matrix = np.hstack([-moves.reshape(len(rows), -1), np.eye(n)[rows], np.eye(len(rows))])
    sizes = d * c, n, len(rows)
    square, linear = np.repeat([lam, 0, 0], sizes), np.repeat([0, 1 / n, 1 / (n * k)], sizes)
    return optimize.minimize(
        lambda u: (square @ u**2 / 2 + linear @ u, square * u + linear),
        np.repeat([0.0, 1.0, 0.0], sizes),
        jac=True,
        method="SLSQP",
        bounds=optimize.Bounds(np.repeat([-np.inf, 0, 0], sizes), np.inf),
        constraints=optimize.LinearConstraint(matrix, lb=1),
        options={"ftol": 1e-12, "maxiter": 1000},
    ).fun


def main():
    jax.config.update("jax_enable_x64", True)
    rng, y = np.random.default_rng(0), np.arange(30) % 4
    x = rng.normal(size=(4, 4))[y] + rng.normal(size=(30, 4))

    # make_problem checks the loss, as jaxmc.check(TopKHinge(2), num_classes=4) would.
    problem = jaxmc.make_problem(x, y, loss=TopKHinge(2), lam=0.1)
    solution, optimum = jaxmc.solve(problem), scipy_optimum(x, y, k=2, lam=0.1)
    print(f"jaxmc {solution.primal_value:.8f}, gap {solution.gap:.1e}; SciPy {optimum:.8f}")
    assert solution.converged
    assert solution.dual_value - 1e-9 <= optimum <= solution.primal_value + 1e-9

    loo = jaxmc.leave_one_out(problem, solution)
    print(f"leave-one-out error {loo.error:.3f}")
    assert loo.certified.all()


if __name__ == "__main__":
    main()
