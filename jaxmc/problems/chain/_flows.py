"""The max hinge's dual: the edge marginals of a distribution over labellings, stored sparsely.

`dual[t, k]` is (label of token t - 1, label of token t, probability). A token without any
probability stands for its true edge, so zeros are feasible. Probabilities are multiples of the
precision's epsilon. Their sums are then exact, and so are the solver's steps and the test of
feasibility.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxmc._numerics.indices import same_index
from jaxmc.problems.chain._recursions import Marginals

if TYPE_CHECKING:
    from jaxmc.problems.chain._problem import ChainProblem


class Flows(NamedTuple):
    """Each field is (N, slots). The edges into a first token come from label 0."""

    sources: Array
    targets: Array
    masses: Array

    @classmethod
    def of(cls, dual: Array) -> Self:
        return cls(dual[..., 0].astype(jnp.int32), dual[..., 1].astype(jnp.int32), dual[..., 2])

    def as_dual(self) -> Array:
        return jnp.stack([field.astype(self.masses.dtype) for field in self], -1)


def sources_along(problem: ChainProblem, labels: Array) -> Array:
    """The source of each edge of a labelling."""
    return jnp.where(problem.layout.first, 0, jnp.roll(labels, 1))


def repair(problem: ChainProblem, dual: Array) -> tuple[Array, Array]:
    """A feasible dual, and which sequences were feasible. The others get their true labelling."""
    layout, labels, classes = problem.layout, problem.token_labels, problem.num_classes
    edge = jnp.stack([sources_along(problem, labels), labels, jnp.ones_like(labels)], -1)
    truth = jnp.zeros_like(dual).at[:, 0].set(edge.astype(dual.dtype))
    dual = jnp.where(dual[..., 2:] == 0, 0, dual)
    dual = jnp.where((dual.any((1, 2)) & layout.real)[:, None, None], dual, truth)

    flows = Flows.of(dual)
    units = flows.masses / jnp.finfo(dual.dtype).eps
    good = (dual >= 0) & (dual < classes) & (dual == flows.as_dual())
    good = good.all((1, 2)) & (units == jnp.round(units)).all(1) & (flows.masses.sum(1) == 1)
    arriving = _by_label(flows.targets, flows.masses, classes)
    start = jnp.arange(classes) == 0
    supply = jnp.where(layout.first[:, None], start, jnp.roll(arriving, 1, 0))
    good &= (_by_label(flows.sources, flows.masses, classes) == supply).all(1)
    feasible = layout.total((~good).astype(jnp.int32)) == 0
    return jnp.where(feasible[layout.owners, None, None], dual, truth), feasible


def marginals(problem: ChainProblem, flows: Flows) -> Marginals:
    """Those of feasible flows. Only `rivals` is rounded."""
    layout, labels, classes = problem.layout, problem.token_labels, problem.num_classes
    true = same_index(jnp.roll(labels, 1)[:, None], flows.sources)
    true &= same_index(labels[:, None], flows.targets)
    strays = jnp.where(true | layout.first[:, None], 0, flows.masses)
    num_lanes = layout.grid.shape[1]
    places = flows.sources, flows.targets, (layout.cells % num_lanes)[:, None]
    rivals = jnp.zeros((classes, classes, num_lanes), problem.dtype)
    rivals = rivals.at[places].add(problem.token_costs[:, None] * strays)
    return Marginals(_by_label(flows.targets, flows.masses, classes), strays.sum(1), rivals)


def expected_costs(problem: ChainProblem, flows: Flows) -> Array:
    """Each token's probability of a wrong label."""
    right = same_index(problem.token_labels[:, None], flows.targets)
    return jnp.where(right, 0, flows.masses).sum(1)


def _by_label(labels: Array, masses: Array, classes: int) -> Array:
    tokens = jnp.arange(len(labels))[:, None]
    return jnp.zeros((len(labels), classes), masses.dtype).at[tokens, labels].add(masses)
