"""A regulariser of your own: the group lasso with a ridge, which drops whole features.

python examples/own_regularizer.py
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special
from sklearn.datasets import load_wine

import jaxmc


@dataclasses.dataclass(frozen=True)
class GroupLasso(jaxmc.regularizers.Regularizer):
    """R(W) = ½‖W‖² + strength·Σ_k ‖W[k]‖, where W[k] holds feature k's weight in each class."""

    strength: float

    @property
    def modulus(self):
        return 1.0

    def value(self, params):
        return (params**2).sum() / 2 + self.strength * jnp.linalg.norm(params, axis=1).sum()

    def conjugate(self, vector):
        return (self.primal(vector) ** 2).sum() / 2

    def primal(self, vector):
        return shorten(vector, self.strength)

    def prox(self, point, step):
        return shorten(point, step * self.strength) / (1 + step)


def shorten(rows, amount):
    lengths = jnp.linalg.norm(rows, axis=1, keepdims=True)
    return jnp.where(lengths > amount, rows * (1 - amount / lengths), 0)


def scipy_optimum(x, y, strength):
    """‖w‖ is the least (t² + ‖u‖²)/2 with w = t·u, and in t and u the objective is smooth."""

    def objective(flat):
        factors = flat.reshape(x.shape[1], -1)
        params = factors[:, :1] * factors[:, 1:]
        scores = x @ params
        losses = scipy.special.logsumexp(scores, axis=1) - scores[np.arange(len(y)), y]
        return losses.mean() + ((params**2).sum() + strength * (flat**2).sum()) / (2 * len(y))

    start = np.full(x.shape[1] * (y.max() + 2), 0.3)
    return scipy.optimize.minimize(objective, start, tol=1e-8).fun


def main():
    jax.config.update("jax_enable_x64", True)
    x, y = load_wine(return_X_y=True)
    x = (x - x.mean(0)) / x.std(0)

    # make_problem runs jaxmc.check on the regulariser.
    problem = jaxmc.make_problem(x, y, loss=jaxmc.MaxEnt(), C=1.0, regularizer=GroupLasso(10.0))
    solution = jaxmc.solve(problem, tol=1e-9)
    kept, optimum = np.asarray(solution.params).any(1), scipy_optimum(x, y, 10.0)
    print(f"{kept.sum()} of {len(kept)} features are kept, with a gap of {solution.gap:.1e}")
    print(f"objective: {solution.primal_value:.9f}, and by SciPy {optimum:.9f}")
    print(f"leave-one-out error: {jaxmc.leave_one_out(problem, solution).error:.3f}")
    assert solution.converged
    assert not kept.all()
    assert solution.dual_value <= optimum <= solution.primal_value + 1e-8


if __name__ == "__main__":
    main()
