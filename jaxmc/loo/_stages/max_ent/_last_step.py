"""One more step from a certified change, bounded in the Hessian's metric with no further pass.

docs/certificates.md has the proof, in the letters used here.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.indices import same_index
from jaxmc._numerics.rounding import gamma, matmul, norm, underflow
from jaxmc.loo._ball import Ball
from jaxmc.loo._stages.max_ent._changes import Change, Origin, scale_of
from jaxmc.loo._stages.max_ent._newton_screen import Metric, ball_after
from jaxmc.problems import Certificate, FlatProblem


class Trial(NamedTuple):
    """A (c, d) change Δ of the full solution, in the precision of the products."""

    change: Array
    largest: Array
    """The largest computed change of a score of another row."""

    @classmethod
    def of(cls, origin: Origin, row: Array, change: Array) -> Self:
        """Beside `certify_change`, the compiler shares the product with it."""
        own = same_index(row, jnp.arange(len(origin.norms)))
        return cls(change, abs(jnp.where(own, 0, origin.data.scores(change))).max())


def last_step(
    problem: FlatProblem,
    full: Certificate,
    metric: Metric,
    origin: Origin,
    row: Array,
    leverage: Array,
    trial: Trial,
    certified: Change,
) -> Ball:
    """The ball around W + Δ - H⁻¹g, given the certificate of Δ on all classes and rows, with its
    gradient g. Its radius is not finite where the proof fails."""
    change, largest = trial
    dtype, precision, tau, theta = problem.dtype, change.dtype, scale_of(problem), metric.error
    solved = matmul(certified.gradient.ravel(), metric.inverse.astype(precision))
    solved = solved.reshape(change.shape).astype(dtype)
    change, gradient = change.astype(dtype), certified.gradient.astype(dtype)
    size, floor = norm(gradient), underflow(16, precision) ** 0.25

    # A logit of row i is off by at most slip·‖x_i‖.
    slip = tau * gamma(change.shape[1] + 4, precision) * (norm(change, 1).max() + floor)
    growth = jnp.exp(2 * tau * largest.astype(dtype) + 4 * slip * origin.norms.max())
    xi = certified.gradient_error * jnp.sqrt(metric.softness)
    xi += growth * slip * jnp.sqrt(2 * origin.doubts.sum() / tau)

    omega = theta + 1.01 * metric.softness * gamma(change.size + 4, precision) * change.size**0.5
    missed = omega * (size + floor)
    nu = jnp.sqrt((gradient * solved).sum() + missed * size) + xi
    softening = growth / (1 - leverage)
    kappa = tau * metric.reach.max() * softening * nu
    radius = 1.001 * ((softening / (1 - kappa) - 1) * nu + xi)
    valid = (theta < 0.01) & (leverage < 0.99) & (kappa < 0.99)
    step = (change - solved).T
    missed += gamma(2, dtype) * norm(step)
    radius = jnp.where(valid, radius, jnp.inf)
    return ball_after(problem, full, row, step, radius, metric.reach[row], missed)
