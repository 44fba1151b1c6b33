"""Sound parts, written as a user would write them."""

import dataclasses
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

import jaxmc
from jaxmc.losses import Loss

EXAMPLES = Path(__file__).parents[1] / "examples"
OWN_LOSS = runpy.run_path(str(EXAMPLES / "own_loss.py"))
OWN_SOLVER = runpy.run_path(str(EXAMPLES / "own_solver.py"))
part = dataclasses.dataclass(frozen=True)


@part
class TopK(OWN_LOSS["TopKHinge"]):
    name = "top_k"


@part
class BareTopK(TopK):
    name = "top_k"
    curvature = Loss.curvature


@part
class SquaredHinges(Loss):
    """Smooth, with a dual and nothing else."""

    weight: float = 1.0
    name = "composite"
    smooth = True

    def value(self, violations):
        return self.weight * (jnp.maximum(violations, 0) ** 2).sum(-1)

    def maximizer(self, violations):
        return 2 * self.weight * jnp.maximum(violations, 0)

    def potential(self, dual):
        return (dual**2).sum(-1) / (4 * self.weight)

    def project(self, point):
        return jnp.maximum(point, 0)

    def prox(self, point, step):
        return self.project(point) / (1 + step[..., None] / (2 * self.weight))


@part
class Softmax(Loss):
    """Smooth, with no dual. Its value is only good to a rounding of 1."""

    name = "max_ent"
    smooth = True

    def value(self, violations):
        return jax.nn.logsumexp(self.with_label(violations), -1)

    def maximizer(self, violations):
        return jax.nn.softmax(self.with_label(violations))[..., 1:]

    def maximizer_error(self, violations, dual, error):
        return 2 * error

    def with_label(self, violations):
        return jnp.concatenate([0 * jnp.isnan(violations[..., :1]), violations], -1)


@part
class Entropic(jaxmc.MaxEnt):
    """A subclass whose potential is the textbook formula, under the default allowances."""

    input_roundings, potential_size = Loss.input_roundings, Loss.potential_size

    def potential(self, dual):
        rest = jnp.maximum(1 - dual.sum(-1), 0)
        return (xlogy(dual, dual).sum(-1) + xlogy(rest, rest)) / self.scale


@part
class Laplacian(jaxmc.kernels.Kernel):
    gamma: float = 0.5

    def matrix(self, x, z):
        return jnp.exp(-self.gamma * abs(x[:, None] - z).sum(-1))

    def errors(self, z):
        return jnp.full(len(z), (z.shape[1] + 8) * jnp.finfo(z.dtype).eps, z.dtype)
