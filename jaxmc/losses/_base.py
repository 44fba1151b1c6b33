"""What every loss offers, and the violations that all of them are functions of."""

import abc
from typing import ClassVar, NamedTuple, Self

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc.losses._simplex import project_on_simplex


class Curvature(NamedTuple):
    """A loss's Hessian in the scores, as the Laplacian of a weighted graph on the classes.

    Rival j is joined to the label with weight `star[j]`, and to rival l with weight
    `clique[j] * clique[l]`.
    """

    star: Array
    clique: Array

    def apply(self, change: Array) -> Array:
        """The change of the dual for a finite change of the violations."""
        total = self.clique.sum(-1, keepdims=True)
        mean = (self.clique * change).sum(-1, keepdims=True)
        return self.star * change + self.clique * (total * change - mean)

    def trace(self) -> Array:
        """The Laplacian's trace: twice the weight of all edges."""
        total = self.clique.sum(-1, keepdims=True)
        return (2 * self.star + self.clique * (total - self.clique)).sum(-1)


def is_label(labels: Array, num_classes: int) -> Array:
    """The boolean one-hot form of `labels`."""
    return labels[..., None] == jnp.arange(num_classes, dtype=jnp.int32)


def relative_scores(scores: Array, labels: Array) -> Array:
    """f_j - f_y."""
    return scores - jnp.take_along_axis(scores, labels[..., None], -1, wrap_negative_indices=False)


def among_rivals(values: Array, labels: Array, mask: Array | None, fill: float) -> Array:
    """`values` with `fill` at the label and at the classes that are not candidates."""
    rivals = ~is_label(labels, values.shape[-1])
    return jnp.where(rivals if mask is None else rivals & mask, values, fill)


def pairing(dual: Array, violations: Array) -> Array:
    """a·v, where a is 0 wherever v is -inf."""
    return (dual * jnp.where(dual == 0, 0, violations)).sum(-1)


class Loss(abc.ABC):
    """A loss L(v) = max over a in A of a·v - Ω(a), with one a_j >= 0 for each rival class.

    The violations are v_j = b_j + f_j - f_y for scores f, label y and required margins b. The
    methods act on the last axis, where -inf marks a class that is not a rival.
    """

    name: ClassVar[str]
    smooth: ClassVar[bool]
    """Whether the loss is twice differentiable in the scores."""
    _shares_budget: ClassVar[bool]
    """Whether A is {Σ a_j <= 1} rather than {a_j <= 1}."""

    def __call__(
        self,
        scores: ArrayLike,
        labels: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        cost: ArrayLike | None = None,
    ) -> Array:
        """The loss of each example, from (..., c) scores and (...) integer labels."""
        return self.value(self.violations(scores, labels, mask=mask, cost=cost))

    def violations(
        self,
        scores: ArrayLike,
        labels: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        cost: ArrayLike | None = None,
    ) -> Array:
        """The (..., c) violations. `mask` and `cost` broadcast against the scores."""
        scores, labels = jnp.asarray(scores), jnp.asarray(labels)
        chex.assert_type(labels, int)
        chex.assert_shape(labels, scores.shape[:-1])
        scores = scores.astype(jnp.result_type(scores, float))
        cost = jnp.asarray(1 if cost is None else cost, scores.dtype)
        chex.assert_is_broadcastable(cost.shape, scores.shape)
        if mask is not None:
            mask = jnp.asarray(mask, bool)
            chex.assert_is_broadcastable(mask.shape, scores.shape)
            cost = jnp.where(mask, cost, 0)
        violations = self._required_margin(cost) + relative_scores(scores, labels)
        return among_rivals(violations, labels, mask, -jnp.inf)

    @abc.abstractmethod
    def value(self, violations: Array) -> Array:
        """L(v)."""

    @abc.abstractmethod
    def maximizer(self, violations: Array) -> Array:
        """An a that attains L(v), and so a subgradient of L."""

    def conjugate(self, dual: Array) -> Array:
        """The Fenchel conjugate of L: Ω(a) on A, and +inf outside it, up to rounding."""
        slack = (dual.shape[-1] + 2) * jnp.finfo(dual.dtype).eps
        used = dual.sum(-1) if self._shares_budget else dual.max(-1)
        feasible = (dual >= 0).all(-1) & (used <= 1 + slack)
        return jnp.where(feasible, self._potential(dual), jnp.inf)

    def prox(self, point: Array, step: ArrayLike) -> Array:
        """The a in A that minimises ½‖a - point‖² + step·Ω(a), for one step > 0 per example."""
        del step
        return self._project(point)

    def _project(self, point: Array) -> Array:
        """The nearest point of A."""
        return self._clip(project_on_simplex(point) if self._shares_budget else point)

    def _clip(self, dual: Array) -> Array:
        """A cheap map into A that fixes A, up to one rounding for each positive entry."""
        dual = jnp.clip(dual, 0, 1)
        return dual / jnp.maximum(dual.sum(-1, keepdims=True), 1) if self._shares_budget else dual

    def _required_margin(self, cost: Array) -> Array:
        """b, for the costs Δ."""
        return cost

    def _potential(self, dual: Array) -> Array:
        """Ω on A."""
        return jnp.zeros(dual.shape[:-1], dual.dtype)

    def _potential_size(self, dual: Array) -> Array:
        """A bound on |Ω|, and on its change per unit of relative error in the dual."""
        return jnp.zeros(dual.shape[:-1], dual.dtype)

    def _sensitivity(self) -> ArrayLike:
        """For smooth losses, a bound on the change of ln a_j per unit of change in the range of
        the scores. The third derivative is at most this many times the second."""
        return jnp.inf

    @abc.abstractmethod
    def _curvature(self, dual: Array, point: Array) -> Curvature:
        """The derivative at `point` of `maximizer` for a smooth loss, and otherwise of `prox`.
        `dual` is the value of that map."""

    def _checked(self, dtype: DTypeLike) -> Self:
        """This loss with its parameters validated and cast."""
        del dtype
        return self
