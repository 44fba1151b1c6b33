"""The Hessian of label sequences, whose products come from differentiating the recursions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.rounding import matmul
from jaxmc.features._dense import Dense
from jaxmc.hessians._base import Hessian
from jaxmc.problems import ChainProblem
from jaxmc.problems.chain._gradient import Evaluation, evaluate
from jaxmc.problems.chain._recursions import split

_MAX_ROTATED_WIDTH = 1024


class Axes(NamedTuple):
    """The tokens' mean squares along their principal axes, or else along each feature."""

    sizes: Array
    rotation: Array | None

    @classmethod
    def of(cls, problem: ChainProblem) -> Self:
        features, costs = problem.features, problem.token_costs
        shares = costs / jnp.where(costs.any(), costs.sum(), 1)
        if not isinstance(features, Dense) or features.width > min(_MAX_ROTATED_WIDTH, len(costs)):
            return cls(features.column_squares(shares), None)
        sizes, rotation = jnp.linalg.eigh(features.combine(shares[:, None] * features.x))
        return cls(jnp.maximum(sizes, 0), rotation)

    def solve(self, point: Evaluation, vector: Array) -> Array:
        """Solves with a Hessian in which features and labels are independent."""
        emissions, transitions = split(vector)
        if self.rotation is not None:
            emissions = matmul(self.rotation.T, emissions)
        emissions = _centred_solve(self.sizes[:, None] * point.label_curvature, emissions, 1)
        if self.rotation is not None:
            emissions = matmul(self.rotation, emissions)
        return jnp.concatenate([emissions, _centred_solve(point.edge_curvature, transitions, None)])


def _centred_solve(curvature: Array, vector: Array, axis: int | None) -> Array:
    """Solves with 1 + a diagonal curvature, except that a constant along `axis` changes no loss."""
    mean = vector.mean(axis, keepdims=True)
    damped = (vector - mean) / (1 + curvature)
    return damped - damped.mean(axis, keepdims=True) + mean


@dataclasses.dataclass(frozen=True)
class ChainHessian(Hessian):
    """That of maximum entropy at these parameters."""

    problem: ChainProblem
    params: Array

    max_steps: ClassVar[int] = 10_000

    def times(self, vector: Array) -> Array:
        return jax.jvp(self.problem.stationarity, (self.params,), (vector,))[1]

    def preconditioner(self) -> Callable[[Array], Array]:
        point = evaluate(self.problem, self.params, jnp.array(jnp.inf, self.problem.dtype))
        return functools.partial(Axes.of(self.problem).solve, point)

    def inner(self, first: Array, second: Array) -> Array:
        return (first * second).sum()
